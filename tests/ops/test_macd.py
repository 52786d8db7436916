import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mid_fast import MACDConv2d, ops
from tests.helpers import (
    DTYPES,
    TOLERANCE,
    assert_close,
    in_float64,
    relative_error,
    skip_interpreted_bfloat16,
    with_gradients,
)

# modalities, images each, Cin, Cout, height, width, bases, size, stride, padding
CASES = [
    (2, 2, 3, 16, 17, 11, 49, 7, 2, 3),
    (3, 1, 5, 7, 9, 13, 6, 3, 1, 1),
    (1, 2, 64, 80, 9, 8, 9, 3, 2, 1),
    (2, 1, 32, 32, 13, 12, 20, 3, 1, 0),
    (1, 1, 2, 3, 10, 9, 1, 7, 1, 3),
    (1, 6, 4, 8, 8, 4, 6, 1, 2, 0),  # corrupts oneDNN's heap if it is passed on as it is
    (1, 1, 2, 3, 17, 18, 2, 17, 1, 1),  # larger than the kernels' masks of live taps
]


def sample(case, device="cpu", dtype=torch.float32):
    modalities, images, cin, cout, height, width, count, size, *geometry = case
    shapes = (modalities * images, cin, height, width), (modalities, count, size, size), (count, cin, cout)
    return [(torch.randn(shape) / 2).to(device, dtype) for shape in shapes], geometry


def agrees_with_two_stages(inputs, geometry):
    actual = with_gradients(lambda *x: ops.macd_conv2d(*x, *geometry), inputs)
    expected = with_gradients(lambda *x: ops.macd_conv2d_reference(*x, *geometry), in_float64(inputs))
    assert [a.dtype for a in actual[1:]] == [x.dtype for x in inputs]
    assert_close(actual, expected, TOLERANCE[inputs[0].dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, dtype, kernel_device):
    skip_interpreted_bfloat16(kernel_device, dtype)
    agrees_with_two_stages(*sample(case, kernel_device, dtype))


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed, kernel_device):
    pick = random.Random(seed).randint
    size = pick(1, 5)
    shapes = pick(1, 3), pick(1, 2), pick(1, 20), pick(1, 20), pick(size, 9), pick(size, 9)
    agrees_with_two_stages(*sample((*shapes, pick(1, 18), size, pick(1, 3), pick(0, size)), kernel_device))


def test_non_contiguous_inputs(kernel_device):
    inputs, geometry = sample(CASES[1], kernel_device)
    agrees_with_two_stages([torch.stack([x, x], -1)[..., 0] for x in inputs], geometry)


def test_opcheck(kernel_device):
    inputs, geometry = sample(CASES[1], kernel_device)
    torch.library.opcheck(torch.ops.mid_fast.macd_conv2d, (*(x.requires_grad_() for x in inputs), *geometry))


@pytest.mark.real_gpu("Inductor")
def test_autocast_and_compile(device):
    inputs, (stride, padding) = sample(CASES[1], device)
    convolve = partial(ops.macd_conv2d, stride=stride, padding=padding)
    expected = with_gradients(convolve, in_float64(inputs))
    for function in convolve, torch.compile(convolve, fullgraph=True):
        with torch.autocast(device.type, torch.bfloat16):
            actual = with_gradients(function, inputs)
        assert actual[0].dtype == torch.bfloat16
        assert_close(actual, expected, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, b, c: (x[:2], b, c), "equal modalities"),
        (lambda x, b, c: (x[0], b, c), "x must have 4"),
        (lambda x, b, c: (x, b[..., :2], c), "bases must have shape"),
        (lambda x, b, c: (x, b, c[:, :2]), "coeff must have shape"),
        (lambda x, b, c: (x.long(), b, c), "x has dtype"),
        (lambda x, b, c: (x, b.double(), c), "bases has dtype"),
        (lambda x, b, c: (x, b, c.to("meta")), "coeff is on device"),
        (lambda x, b, c: (x, b, c, 0), "stride"),
        (lambda x, b, c: (x[..., :2], b, c), "smaller"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.macd_conv2d(*change(*sample(CASES[1])[0]))


def test_layer_takes_a_filter_exactly_or_by_svd():
    weight, x = torch.randn(8, 4, 3, 3), torch.randn(6, 4, 7, 7)
    full, few = MACDConv2d(4, 8, 3, padding=1), MACDConv2d(4, 8, 3, num_bases=6)
    full.load_filter(weight)
    few.load_filter(weight)
    assert relative_error(full(x), F.conv2d(x, weight, padding=1)) < 1e-6
    assert relative_error(full(x, -1), full(x)) < 1e-6
    singular = torch.linalg.svdvals(weight.view(-1, 9))
    error = relative_error(few.filters(slice(1, 2))[0].permute(0, 3, 1, 2), weight)
    assert error == pytest.approx((singular[6:].norm() / singular.norm()).item(), rel=1e-4)
