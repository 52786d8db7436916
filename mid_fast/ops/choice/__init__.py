"""Whether an op runs its Triton kernel or the library: dispatch, checking, timing and the cache of choices."""
