"""The two baselines of the step. Both are this model, on backends that use only what stock PyTorch offers.

stock: mixed precision where mid_fast uses it, channels-last, folded weights, the state reused, data on the device,
    fused optimisers and, on a GPU, the whole step in a CUDA graph; eager or under torch.compile.
literal: as research code writes the paper. Float32, eager, two-stage convolutions with the few bases of
    `as_printed`, a second pass for the state, and the reward ranked on the host. It is given mid_fast's data path,
    losses and optimisers for nothing.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

from mid_fast import MACDConv2d, ops
from mid_fast.model.backbone import Stem
from mid_fast.model.eager import Eager
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.ops.gem import FLOOR, gem_forward
from mid_fast.ops.images import augment_images, mix_regions
from mid_fast.ops.losses import identity_terms, triplet_terms
from mid_fast.ops.perceptron import perceptron
from mid_fast.settings.modality import PAIR
from mid_fast.settings.recipes import override_settings
from mid_fast.training.autotune import Plan
from support.workload import noise_stepper

_AS_PRINTED_BASES = {name: n for name, n in override_settings(["as_printed"]).items() if name.endswith("bases")}


def folded_conv2d(x, bases, coeff, stride, padding):
    weights = torch.einsum("mkyx,kio->moyxi", bases, coeff).to(x.dtype).contiguous().permute(0, 1, 4, 2, 3)
    outputs = [
        F.conv2d(group, weight, None, stride, padding)
        for group, weight in zip(x.chunk(len(bases)), weights, strict=True)
    ]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class Stock(Eager):
    decomposed = staticmethod(folded_conv2d)
    augment = staticmethod(augment_images.reference)
    mix = staticmethod(mix_regions.reference)
    identity_terms = staticmethod(identity_terms.reference)
    triplet_terms = staticmethod(triplet_terms.reference)
    perceptron = staticmethod(perceptron.reference)
    reward = staticmethod(ops.mixup_reward_reference)

    def convolved(self, unit, x, modalities):
        conv = unit.conv
        if isinstance(conv, MACDConv2d):
            return self.decomposed(x, conv.bases[modalities], conv.coeff, conv.stride, conv.padding)
        return conv(x, modalities)

    def pooled(self, x, stripes, p):
        return gem_forward.reference(x, stripes, p, FLOOR)


class Literal(Stock):
    decomposed = staticmethod(ops.macd_conv2d_reference)

    def through(self, blocks, x, modalities):
        if modalities == PAIR and blocks and isinstance(blocks[0], Stem):
            with torch.no_grad():
                super().through(blocks, x, modalities)
        return super().through(blocks, x, modalities)

    def reward(self, f_rgb, f_ir, f_mix, ids, k, **rules):
        return super().reward(f_rgb.cpu(), f_ir.cpu(), f_mix.cpu(), ids.cpu(), k, **rules).to(ids.device)


def baseline_stepper(name, config, device, compiler="inductor"):
    """`name` is `stock`, `stock-compiled` or `literal`."""
    backend = Literal() if name == "literal" else Stock()
    if name == "literal":
        config = replace(config, precision="float32", graph=False, **_AS_PRINTED_BASES)
    stepper = noise_stepper(
        replace(config, kernels="library"), device, plan=Plan(lambda: backend, Autotuner("library"))
    )
    if name == "stock-compiled":
        backend.augment = torch.compile(backend.augment, backend=compiler)
        stepper.objective.compile(backend=compiler)
    return stepper
