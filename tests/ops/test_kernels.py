"""Each kernel against its op's float64 reference, by the check that a GPU runs; and that check against faults.

`test_equations.py` holds the references to an independent transcription. Here the calls are taken one by one,
since over a whole step half precision flips ReLUs and hides everything else.
"""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from mid_fast import ops
from mid_fast.fused import Fused
from mid_fast.ops.autotune.autotuner import signature
from mid_fast.ops.autotune.dispatch import KERNEL_OPS
from mid_fast.ops.autotune.tolerances import first_fault
from mid_fast.ops.bundles import Bypass, ReluBackward, Term, Window
from mid_fast.ops.common import exact_float32
from mid_fast.training.objective import Objective
from support.launches import arguments
from tests.helpers import image_inputs, tiny_config

pytest.importorskip("triton")

NETWORKS = [  # whole tiles and ragged ones, several tiles each way, and more pixels than one share of a sum
    {"backbone": "resnet50", "blocks": (2, 2, 1), "channels": 64, "height": 40, "width": 28},
    {"backbone": "resnet50", "blocks": (1, 1), "channels": 24, "height": 19, "width": 17, "mixup": "none", "n_d": 0},
    {"blocks": (1, 1), "channels": 16, "norm": "shared", "height": 54, "width": 42, "agent_channels": 16},
]


class Calls(TorchDispatchMode):
    """Collects the arguments of the kernel ops, one call for each shape but the batch's size."""

    def __init__(self):
        super().__init__()
        self.by_op = {name: {} for name in KERNEL_OPS}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (name := op.overloadpacket.__name__) in KERNEL_OPS and op.namespace == "mid_fast":
            bundled = KERNEL_OPS[name].schema.bundle_arguments(tree_map_only(torch.Tensor, torch.detach, args))
            key = signature(name, tree_map_only(torch.Tensor, lambda t: t[:1], bundled))
            self.by_op[name].setdefault(key, bundled)
            if name == "centre_with_moments":  # the step reaches `centre` only through it
                with self:
                    return KERNEL_OPS[name].reference(*bundled)
        return op(*args, **(kwargs or {}))


@functools.cache
def calls(dtype):
    with torch.random.fork_rng(), ops.use_kernels("library"), Calls() as seen:
        torch.manual_seed(0)
        for settings in NETWORKS:
            objective = Objective(tiny_config(**settings, identities=2, instances=1), 3)
            for parameter in objective.parameters():
                parameter.data += 0.05 * torch.randn_like(parameter)
            images = torch.randn(4, 3, *objective.config.size).to(dtype)
            objective(images, torch.tensor([2, 0]), torch.rand(2, 6), Fused())[0].backward()
        ops.norm.norm_stats(torch.randn(4, 13, 9, 9).to(dtype), torch.randn(2, 2, 13))
        ops.augment(*image_inputs("cpu"), dtype)
    return {name: list(found.values()) for name, found in seen.by_op.items()}


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.h100)], ids=str)
@pytest.mark.parametrize("name", KERNEL_OPS)
def test_every_tiling_passes_its_check(name, dtype, triton_device):
    if dtype == torch.bfloat16 and triton_device.type == "cpu":
        pytest.skip("Triton's interpreter has no true bfloat16")
    candidates = KERNEL_OPS[name].candidates
    suitable = [args for args in calls(dtype)[name] if KERNEL_OPS[name].has_kernel(*args)]
    assert suitable
    for number, args in enumerate(tree_map_only(torch.Tensor, lambda tensor: tensor.to(triton_device), suitable)):
        tilings = list(candidates.distinct_tilings(args).values())
        if triton_device.type == "cpu" and len(suitable) > 3:  # a GPU, also the emulated one, takes every pair
            tilings = tilings[number % min(len(tilings), 3) :: 3]
        for tiling in tilings:
            result = tiling(*args)
            assert first_fault(candidates.check, result, args) is None, signature(name, args)
            assert layout(result) == layout(candidates.reference(*args))


@pytest.mark.gpu
@pytest.mark.h100
@pytest.mark.parametrize(("inputs", "outputs", "tile"), [(32, 288, (128, 256)), (128, 256, (256, 128))])
def test_the_largest_tiles_of_a_split_sum(inputs, outputs, tile, triton_gpu, monkeypatch):
    """Only long sums get them, and the networks above have none."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has these tiles")
    monkeypatch.setattr("mid_fast.ops.kernel_lib.pixel_gemm._LEAST_LARGE_TRIPS", 0)
    x, grad = (torch.randn(2, count, 25, 13).to(triton_gpu, torch.bfloat16) for count in (inputs, outputs))
    moments = (grad, x.repeat(1, 9, 1, 1) if tile[1] == 256 else x, 1)
    filter_grad = (grad, x, Window(3, 1, 1) if tile[1] == 256 else Window(1), 1)
    for name, args in ("pixel_moments", moments), ("conv_filter_grad", filter_grad):
        candidates = KERNEL_OPS[name].candidates
        with pytest.importorskip("mid_fast.ops.kernel_lib.compiling").recorded_launches() as launches:
            candidates.tilings[-1](*args)
        assert arguments(launches[0])["blocks"][:2] == tile and len(launches) == 2
        assert first_fault(candidates.check, candidates.tilings[-1](*args), args) is None


@pytest.mark.h100
@pytest.mark.parametrize("count", [192, 384])
def test_an_epilogue_in_halves_where_the_channels_end_at_a_half(count, triton_device):
    def random(*shape):
        return torch.randn(shape).to(triton_device, torch.float16)

    x, wide = random(1, 16, 5, 4), random(1, count, 5, 4)
    stats = ops.norm.norm_stats(wide, random(1, 2, count).float())
    term, filters = Term(x, random(1, count, 16), stats), random(1, 16, 3, 3, count)
    cases = [("gram_join", (term, shortcut)) for shortcut in (term, Term(wide))]
    for relu_bwd in ReluBackward(None, wide, stats), ReluBackward(ops.norm.mask_of(wide)):
        cases.append(("conv_input_grad", (x, filters, Window(3, 1, 1), [5, 4], Bypass(), relu_bwd)))
    for name, args in cases:
        for tiling in KERNEL_OPS[name].candidates.tilings:
            assert first_fault(KERNEL_OPS[name].candidates.check, tiling(*args), args) is None


PRODUCTS = """conv_forward conv_input_grad conv_filter_grad pixel_moments centre_with_moments gram_join gram_input_grad
    cross_block_forward cross_block_grad"""


@pytest.mark.parametrize("name", PRODUCTS.split())
def test_a_product_with_64_bit_offsets(name, triton_device, monkeypatch):
    """Maps of 2³⁰ elements get them. Here small ones do."""
    monkeypatch.setattr("mid_fast.ops.kernel_lib.tiling._MOST_FOR_INT32", 0)
    op, widths = KERNEL_OPS[name], set()

    def note_and_run(launch):
        widths.update([str(launch.options["blocks"].INDEX)] if "blocks" in launch.options else [])
        launch.run()

    suitable = [args for args in calls(torch.float16)[name] if op.has_kernel(*args)][-3:]
    for args in tree_map_only(torch.Tensor, lambda tensor: tensor.to(triton_device), suitable):
        with pytest.importorskip("mid_fast.ops.kernel_lib.launching").diverted(note_and_run):
            assert first_fault(op.candidates.check, op.candidates.tilings[0](*args), args) is None
    assert len(widths) == 1 and "int64" in widths.pop()


@pytest.mark.gpu
@pytest.mark.real_gpu("speed for 4 GB of maps")
def test_a_convolution_reaches_the_end_of_maps_beyond_32_bits(triton_gpu):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    x = torch.zeros(520, 256, 256, 64, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)
    filters, last = torch.randn(1, 64, 3, 3, 64).to(x) / 24, x[-1:].normal_()
    candidates, window = KERNEL_OPS["conv_forward"].candidates, Window(3, 1, 1)
    result = candidates.tilings[0](x, filters, None, window)
    assert x.numel() > 2**31 and not result.raw[0].any()
    assert first_fault(candidates.check, result._replace(raw=result.raw[-1:]), (last, filters, None, window)) is None


def layout(result):
    def of(tensor):
        return (
            tensor.dtype,
            tensor.shape,
            [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1],
        )

    return [leaf if leaf is None else of(leaf) for leaf in tree_flatten(result)[0]]


def faults(tensor):
    """Each a plausible slip, confined to a small part of the output."""

    def changed(change):
        copy = tensor.clone(memory_format=torch.preserve_format)
        change(copy.as_strided([copy.numel()], [1]))
        return copy

    flat = tensor.as_strided([tensor.numel()], [1])
    if not tensor.is_floating_point():
        yield changed(lambda values: values[-1:].bitwise_xor_(1))
        return
    largest = flat.abs().argmax()
    yield changed(lambda values: values[largest].add_(values[largest] / 10 or 0.1))
    yield changed(lambda values: values[-1:].fill_(torch.nan))


# These references round to half precision midway, as no kernel does, so they cannot stand in for a right kernel.
ROUND_MIDWAY = {
    "conv_filter_grad",
    "conv_input_grad",
    "gram_join",
    "gram_input_grad",
    "norm_pool_grad",
    "cross_block_forward",
    "cross_block_grad",
}
RIGHT_RESULTS = [(name, torch.float32) for name in KERNEL_OPS]
RIGHT_RESULTS += [(name, torch.bfloat16) for name in KERNEL_OPS if name not in ROUND_MIDWAY]


@pytest.mark.parametrize(("name", "dtype"), RIGHT_RESULTS, ids=str)
def test_a_check_finds_one_wrong_value_in_any_output(name, dtype):
    check = KERNEL_OPS[name].candidates.check
    for args in calls(dtype)[name][:3]:
        with ops.use_kernels("library"):
            result = KERNEL_OPS[name].reference(*args)
            assert first_fault(check, result, args) is None
            outputs, structure = tree_flatten(result)
            for index, output in enumerate(outputs):
                for wrong in () if output is None else faults(output):
                    planted = tree_unflatten([*outputs[:index], wrong, *outputs[index + 1 :]], structure)
                    assert first_fault(check, planted, args), f"output {index} of {signature(name, args)}"


def truncated_to_tf32(x):
    return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)


def test_a_float32_stem_may_truncate_to_tf32_only_where_that_is_switched_on():
    x, window = torch.rand(4, 3, 96, 48) + 1, Window(7, 2, 3)  # a large mean, which the gradient's terms cancel
    grad = torch.randn(4, 8, 48, 24)
    args = grad - grad.mean((0, 2, 3), keepdim=True), x, window, 1
    candidates = KERNEL_OPS["conv_filter_grad"].candidates
    result = candidates.reference(*map(truncated_to_tf32, args[:2]), *args[2:])
    assert first_fault(candidates.check, result, args) is None
    with exact_float32(torch.device("cuda")):
        assert first_fault(candidates.check, result, args)


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_opcheck(name, kernel_device):
    op = KERNEL_OPS[name]
    differentiable = name in ("gem_forward", "fold_filters", "identity_terms", "triplet_terms", "perceptron")

    def prepared(tensor):
        return tensor.to(kernel_device, copy=True).requires_grad_(differentiable and tensor.is_floating_point())

    args = op.schema.flatten(calls(torch.float32)[name][-1])
    torch.library.opcheck(op.registered, tree_map_only(torch.Tensor, prepared, args))
