"""Training on the fused ops, whose products have plain main loops and whose norms live in epilogues and weights.

A bottleneck block, with `|` between the launches that pass over maps. W is the block's wide input or output, and
everything between is a quarter as wide:

    forward    W → 1×1, sums | norm, ReLU | 3×3, sums | norm, ReLU | XᵀX | 1×1 with its norm folded in, + W, ReLU → W
    backward   W → DᵀX | 1×1ᵀ, gate | norm | dW | 3×3ᵀ, gate | norm | dW | 1×1ᵀ, + W, gate → W

Each layer computes its output and records its backward step on a tape. A step finds its output's gradient in the
output's node, and leaves its input's in the input's.
"""

from mid_fast.model.backends.fused.backend import Fused

__all__ = ["Fused"]
