"""The ways to compute the network's one wiring: `Eager`, `Fused` for training on a GPU, and `Folded` for inference."""
