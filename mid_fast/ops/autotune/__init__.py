"""Checks each Triton kernel against its reference implementation, times the two, and dispatches to the faster."""
