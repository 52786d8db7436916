"""The ops that only the fused backend uses. They are laid out as those of `mid_fast.ops` are."""
