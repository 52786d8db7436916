"""The public norm, pooling and image ops, against float64 transcriptions of their definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mid_fast import ops
from mid_fast.fused.ops import gram
from mid_fast.ops.bundles import Normed, ReluBackward, Term, Window
from mid_fast.ops.conv import conv_forward
from mid_fast.ops.norm import norm_act
from tests.helpers import (
    DTYPES,
    TOLERANCE,
    assert_close,
    image_inputs,
    in_float64,
    skip_interpreted_bfloat16,
    with_gradients,
)


def norm(x, affine):
    """From the definition, since on a CPU the op itself calls torch's batch norm."""
    groups, (gamma, beta) = x.unflatten(0, (len(affine), -1)), affine[:, :, None, :, None, None].unbind(1)
    deviations = groups - groups.mean((1, 3, 4), keepdim=True)
    return (deviations / (deviations.square().mean((1, 3, 4), keepdim=True) + 1e-5).sqrt() * gamma + beta).flatten(0, 1)


def gem(x, stripes, p):
    parts = [F.adaptive_avg_pool2d(x.clamp(min=1e-6) ** p, (n, 1))[..., 0] for n in (stripes, 1) if n]
    return torch.cat(parts, 2).mT ** (1 / p)


def augmented(*inputs):
    pixels, rows, geometry, colour, (mean, std) = (x.cpu().numpy() for x in inputs)
    expected = []
    for row, (down, across, flip, top, bottom, left, right), matrix in zip(rows, geometry, colour, strict=True):
        image = np.pad((pixels[row] / 255 @ matrix[:, :3].T + matrix[:, 3]).clip(0, 1), [(3, 3), (3, 3), (0, 0)])
        image = image[3 + down :, 3 + across :][:11, :7]
        image = ((image[:, ::-1] if flip else image) - mean) / std
        image[top:bottom, left:right] = 0
        expected.append(image.transpose(2, 0, 1))
    return np.stack(expected)


def conv(x, filters, stride):
    groups = zip(x.chunk(len(filters)), filters.permute(0, 1, 4, 2, 3), strict=True)
    return torch.cat([F.conv2d(group, weight, None, stride, weight.shape[-1] // 2) for group, weight in groups])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("groups", "shape", "residual"), [(3, (6, 13, 9, 9), True), (1, (2, 72, 5, 3), False)])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_batch_norm_act(groups, shape, residual, dtype, as_on_a_gpu, kernel_device, monkeypatch):
    if as_on_a_gpu:  # whose library path is the primitives' references, which a CPU would pass by
        monkeypatch.setattr("mid_fast.ops.norm.uses_triton", lambda device: True)
    skip_interpreted_bfloat16(kernel_device, dtype)
    maps = [torch.randn(shape).to(kernel_device, dtype) for _ in range(1 + residual)]
    inputs = [maps[0], torch.randn(groups, 2, shape[1]).to(kernel_device), *maps[1:]]
    actual = with_gradients(lambda *x: ops.batch_norm_act(*x)[0], inputs)
    expected = with_gradients(lambda x, affine, extra=0: (norm(x, affine) + extra).relu(), in_float64(inputs))
    assert_close(actual, expected, TOLERANCE[dtype])
    variance, mean = torch.var_mean(maps[0].double().unflatten(0, (groups, -1)), (1, 3, 4))
    assert_close(ops.batch_norm_act(*inputs)[1].unbind(1), [mean, variance], 1e-5)


@pytest.mark.parametrize("in_epilogue", [False, True])
def test_norm_is_accurate_when_the_mean_dwarfs_the_spread(in_epilogue, kernel_device):
    x = ((torch.randn(4, 16, 20, 20) * 64).round() / 64 + 4096).to(kernel_device)  # E[x²] - E[x]² has no digit left
    affine = torch.tensor([[1.0], [5.0]]).repeat(2, 1, 16).to(kernel_device)
    expected = with_gradients(lambda *a: norm(*a).relu(), in_float64([x, affine]))
    if in_epilogue:
        identity = torch.eye(16, device=kernel_device).view(1, 16, 1, 1, 16)
        actual, expected = [norm_act(conv_forward(x, identity, affine, Window(1)), None).out], expected[:1]
    else:
        actual = with_gradients(lambda *a: ops.batch_norm_act(*a)[0], [x, affine])
    assert_close(actual, expected, 1e-3)  # float32 holds the mean itself to 2.4e-4 of the spread


@pytest.mark.parametrize("stride", [1, 2])
def test_a_gram_norm_is_accurate_on_a_near_constant_input_with_a_large_mean(stride, kernel_device):
    x = torch.randn(4, 24, 19, 13).relu()
    x[:, :12] = (torch.randn(4, 12, 19, 13) * 64).round() / 256 + 4096
    x[:, 12], x[:, 13] = 0, 77.7
    weight, affine = torch.randn(40, 24), torch.rand(2, 2, 40) + 0.5
    weight[0, :] = torch.eye(24)[13]  # an output with no variance at all

    def plain(x, weight, affine):
        return norm(conv(x, weight[None, :, None, None], 1), affine)

    expected = with_gradients(plain, in_float64([x[:, :, ::stride, ::stride], weight, affine]))
    grad = torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    x, weight, affine, grad = (tensor.to(kernel_device) for tensor in (x, weight, affine, grad))

    centred = gram.centre(Normed(x), stride, 2)
    moments = gram.pixel_moments(centred.x, centred.x, 2)
    folded = gram.gram_norm(centred, moments, weight, affine)
    out = gram.gram_join(Term(centred.x, folded.filters, folded.stats), Term(torch.zeros_like(grad))).out
    cross = gram.pixel_moments(grad, centred.x, 2)
    d_weight, d_affine, feedback = gram.gram_norm_grad(cross, moments.sums, weight, folded, gram.group_pixels(centred))
    d_x = gram.gram_input_grad(grad, centred.x, folded.filters, feedback @ folded.filters, ReluBackward()).grad
    for actual, right in zip((out, d_x, d_weight, d_affine), (expected[0].relu(), *expected[1:]), strict=True):
        torch.testing.assert_close(
            actual.cpu().double(), right, rtol=2e-4, atol=2e-4 * right.abs().median().item() + 1e-5
        )


def test_public_ops_compile_under_autocast(device):
    def model(x, affine, pixels, rows, geometry, colour, mean_std):
        images = ops.augment(pixels, rows[:2], geometry[:2], colour[:2], mean_std, torch.float32)
        mixed = ops.regional_mix(images, colour[0, :1])
        return ops.gem_pool(ops.batch_norm_act(x + mixed, affine, x)[0], 3)

    inputs, constants = [torch.randn(4, 3, 11, 7).to(device), torch.randn(2, 2, 3).to(device)], image_inputs(device)
    visible, infrared = torch.from_numpy(augmented(*constants)[:2])
    shares = constants[3][0, 0].cpu().double().repeat_interleave(torch.tensor([2, 3, 3, 3]))[:, None]

    def plain(x, affine):
        return gem((norm(x + shares * visible + (1 - shares) * infrared, affine) + x).relu(), 3, 3)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.bfloat16):
        actual = with_gradients(lambda *x: compiled(*x, *constants), inputs)
    assert_close(actual, with_gradients(plain, in_float64(inputs)), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("height", "stripes", "p"), [(18, 6, 3.0), (7, 3, 2.5), (4, 6, 1.0), (5, 0, 3.0)])
def test_gem_pool(height, stripes, p, dtype, kernel_device):
    skip_interpreted_bfloat16(kernel_device, dtype)
    x = torch.randn(2, 130, height, 3).relu().to(kernel_device, dtype)
    actual = with_gradients(lambda x: ops.gem_pool(x, stripes, p), [x])
    assert actual[0].dtype == torch.float32
    assert_close(actual, with_gradients(lambda x: gem(x, stripes, p), in_float64([x])), TOLERANCE[dtype])


@pytest.mark.parametrize("regions", [1, 5, 6, 7, 23])
def test_regional_mix(regions, kernel_device):
    pairs, ratios = torch.randn(4, 3, 23, 17), torch.rand(2, regions)
    expected = torch.empty(2, 3, 23, 17, dtype=torch.float64)
    for g in range(regions):
        rows, m = slice(g * 23 // regions, (g + 1) * 23 // regions), ratios[:, g, None, None, None].double()
        expected[:, :, rows] = m * pairs[:2, :, rows] + (1 - m) * pairs[2:, :, rows]
    assert_close([ops.regional_mix(pairs.to(kernel_device), ratios.to(kernel_device))], [expected], 1e-6)


def test_augment(kernel_device):
    inputs = image_inputs(kernel_device)
    assert_close([ops.augment(*inputs, torch.float32)], [torch.from_numpy(augmented(*inputs))], 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_augment_in_cpp_for_any_shift_and_box(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(1, 9, (2,)).tolist()
    pixels, rows = torch.randint(256, (3, height, width, 3), dtype=torch.uint8), torch.randint(3, (40,))
    geometry, norm = torch.randint(-10, 11, (40, 7), dtype=torch.int32), torch.rand(2, 3) + 0.2
    geometry[0], geometry[1] = -(2**30), 2**30
    mixing = torch.eye(3, 4) + torch.randn(40, 3, 4) / 3
    exchanging = mixing * (torch.eye(4)[torch.randint(4, (40, 3))] + torch.eye(4)[3])
    for colour, tolerance in (mixing, 4e-6), (exchanging, 4e-6), (torch.eye(3, 4).expand(40, 3, 4), 0):
        with ops.use_kernels("library"):
            expected = ops.augment(pixels, rows, geometry, colour, norm, torch.float32)
        actual = ops.augment(pixels, rows, geometry, colour, norm, torch.float32)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_stride=True)
    with pytest.raises(IndexError, match="out of range"):
        ops.augment(pixels, rows + 3, geometry, colour, norm, torch.float32)


def test_augment_in_cpp():
    inputs = image_inputs("cpu")
    assert_close([ops.augment(*inputs, torch.float32)], [torch.from_numpy(augmented(*inputs))], 1e-6)


def test_nan_is_not_hidden(kernel_device):
    x = torch.randn(2, 8, 6, 6, device=kernel_device)
    x[0, 0, 0, 0] = torch.nan
    out = ops.batch_norm_act(x, torch.ones(1, 2, 8, device=kernel_device))[0]
    assert ops.gem_pool(out, 2).isnan().all(1).all(0).tolist() == [True] + 7 * [False]
