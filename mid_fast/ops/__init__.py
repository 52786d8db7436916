"""The custom ops, registered as `torch.ops.mid_fast.*`.

`<name>.py` has the ops' reference implementations, their autograd rules, and the checks that judge a kernel.
`<name>_kernels.py` has their Triton kernels, each with a launcher that takes the op's arguments.
"""

from mid_fast.ops.autotune.dispatch import use_kernels
from mid_fast.ops.gem import gem_pool
from mid_fast.ops.images import augment, regional_mix
from mid_fast.ops.macd import macd_conv2d, macd_conv2d_reference
from mid_fast.ops.norm import batch_norm_act
from mid_fast.ops.ranking import RankMetrics, rank_metrics, rank_metrics_reference
from mid_fast.ops.reward import mixup_reward, mixup_reward_reference

__all__ = [
    "RankMetrics",
    "augment",
    "batch_norm_act",
    "gem_pool",
    "macd_conv2d",
    "macd_conv2d_reference",
    "mixup_reward",
    "mixup_reward_reference",
    "rank_metrics",
    "rank_metrics_reference",
    "regional_mix",
    "use_kernels",
]
