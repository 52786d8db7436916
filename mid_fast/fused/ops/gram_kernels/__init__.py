"""The launchers of the ops in `gram.py`."""

from mid_fast.fused.ops.gram_kernels.centring import centre, centre_with_moments
from mid_fast.fused.ops.gram_kernels.join import gram_correction, gram_input_grad, gram_join
from mid_fast.fused.ops.gram_kernels.norm import gram_norm, gram_norm_grad
from mid_fast.ops.kernel_lib.pixel_gemm import pixel_moments

__all__ = [
    "centre",
    "centre_with_moments",
    "gram_correction",
    "gram_input_grad",
    "gram_join",
    "gram_norm",
    "gram_norm_grad",
    "pixel_moments",
]
