"""The two early passes' outputs are joined without a copy, and several ops' sums share a launch."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mid_fast import ops
from mid_fast.fused.ops.stem import norm_pool
from mid_fast.fused.passes import Passes
from mid_fast.ops.bundles import Bypass, ReluBackward, Window
from mid_fast.ops.conv import conv_filter_grad, conv_forward, conv_input_grad
from mid_fast.ops.kernel_lib import hints
from mid_fast.ops.norm import norm_stats
from support.launches import OneTiling, kernel_name
from tests.helpers import assert_close


@pytest.mark.parametrize("on_triton", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_two_passes_give_what_one_would_whichever_kernels_each_takes(on_triton, triton_device):
    x, affine = torch.randn(6, 8, 5, 4).to(triton_device), torch.randn(3, 2, 8).to(triton_device)
    filters, passes, firsts = torch.randn(3, 8, 1, 1, 8).to(triton_device), Passes(), []

    def stem(run, groups):
        y = run(conv_forward, x[2 * groups.start : 2 * groups.stop], filters[groups], affine[groups], Window(1))
        return tree_leaves((y, run(norm_pool, y)))

    with ops.common.exact_float32(triton_device):
        for run, groups, custom in zip(
            (passes.first, passes.second), (slice(0, 2), slice(2, 3)), on_triton, strict=True
        ):
            with ops.use_kernels(OneTiling(0) if custom else "library"):
                firsts.append(stem(run, groups))
        joined = stem(passes.replay(), slice(0, 3))
        assert_close(joined, stem(lambda op, *args: op(*args), slice(0, 3)), 1e-5)
    in_place = [whole.data_ptr() == first.data_ptr() for whole, first in zip(joined, firsts[0], strict=True)]
    assert in_place == [all(on_triton)] * 5


def test_merged_sums_take_one_launch_and_give_the_same_bits(triton_device):
    x, grad = torch.randn(2, 4, 16, 24, 12).to(triton_device)
    filters = torch.randn(1, 16, 1, 1, 16).to(triton_device)
    relu_bwd, names = ReluBackward(None, x, norm_stats(x, torch.randn(2, 2, 16).to(x))), []

    def both_gradients():
        relu_grad = conv_input_grad(grad, filters, Window(1), [24, 12], Bypass(), relu_bwd)
        return relu_grad.grad, relu_grad.d_affine, conv_filter_grad(grad, x, Window(1), 1)

    def note_and_run(launch):
        names.append(kernel_name(launch))
        launch.run()

    with ops.use_kernels(OneTiling(0)), pytest.importorskip("mid_fast.ops.kernel_lib.launching").diverted(note_and_run):
        apart = both_gradients()
        with hints.merged_sums():
            merged = both_gradients()
    assert names[4:] == ["conv_input_grad", "conv_filter_grad", "add_parts"] and names[:4].count("add_parts") == 2
    assert all(map(torch.equal, apart, merged))
