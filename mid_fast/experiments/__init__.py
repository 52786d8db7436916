"""Sweeps over the paper's tables or the user's own, and scoring the user's own model."""
