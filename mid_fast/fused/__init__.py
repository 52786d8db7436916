"""Training on the fused ops, whose GEMMs have plain main loops and whose norms live in epilogues and weights.

docs/ops.md has a diagram of a bottleneck block, forward and backward.

Each layer computes its output and records its backward step on a tape. A step finds its output's gradient in the
output's node, and leaves its input's in the input's.
"""

from mid_fast.fused.backend import Fused

__all__ = ["Fused"]
