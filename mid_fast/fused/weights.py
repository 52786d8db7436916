"""The units' weights as the fused ops read them, and the way that their gradients and statistics go back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.fused.tape import Tape
from mid_fast.model.layers import NORM_MOMENTUM, ConvNorm
from mid_fast.ops.bundles import Window
from mid_fast.settings.modality import ALL

STEM_SIZE = 7


class Weights(NamedTuple):
    """A unit's, each with a row for each modality or one for all. The first two are differentiable."""

    filters: Tensor
    affine: Tensor
    operand: Tensor  # the filters as the unit's GEMM reads them
    window: Window


class Layer(NamedTuple):
    """A unit's weights as one batch uses them."""

    weights: Weights
    tape: Tape
    filter_rows: slice = slice(1)
    norm_rows: slice = slice(1)

    @property
    def filters(self) -> Tensor:
        """Those of the batch's modalities, as the GEMM reads them."""
        return self.weights.operand[self.filter_rows]

    @property
    def affine(self) -> Tensor:
        """γ and β of the batch's modalities."""
        return self.weights.affine.detach()[self.norm_rows]

    @property
    def window(self) -> Window:
        """How the filters slide."""
        return self.weights.window

    def add_gradients(self, d_filters: Tensor, d_affine: Tensor | None) -> None:
        """Leaves both on the tape."""
        assert d_affine is not None
        self.tape.add_gradient(self.weights.filters, self.filter_rows, d_filters)
        self.tape.add_gradient(self.weights.affine, self.norm_rows, d_affine)


def window_of(unit: ConvNorm) -> Window:
    """How the unit's filters slide."""
    return Window(unit.size, unit.conv.stride, unit.conv.padding)


def _for_cells(filters: Tensor) -> Tensor:
    """(G, Cout, 7, 7, 3) → (G, Cout, 4, 4, 16): on `space_to_depth`'s cells, the stem is a 4×4 of stride 1."""
    cells = F.pad(filters, (0, 1, 0, 1, 0, 1)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return cells.transpose(3, 4).flatten(4)


def weights_of(units: Sequence[ConvNorm], dtype: torch.dtype) -> dict[ConvNorm, Weights]:
    """Casts all the filters in one launch, but for those that are rounded only once their norm is folded in."""
    weights, targets, sources = {}, [], []
    for unit in units:
        filters, window = unit.conv.filters(ALL), window_of(unit)
        if unit.size == STEM_SIZE:
            filters, window = _for_cells(filters), Window(4)
        operand = filters.detach()
        if operand.dtype != dtype and not unit.closes_bottleneck:
            sources.append(operand)
            targets.append(operand := torch.empty_like(operand, dtype=dtype))
        weights[unit] = Weights(filters, unit.affine, operand, window)
    if targets:
        torch._foreach_copy_(targets, sources)
    return weights


class RunningStatistics:
    """Collects the norms' batch statistics, so that one launch updates all their running averages."""

    def __init__(self) -> None:
        self._running: list[Tensor] = []
        self._batch: list[Tensor] = []

    def note(self, unit: ConvNorm, modalities: slice, stats: Tensor | None) -> None:
        """Keeps a batch's mean and variance, unless they are to leave the averages alone."""
        if (running := unit.running_statistics(modalities)) is not None and stats is not None:
            self._running += running
            self._batch += stats[:, :2]

    def update(self) -> None:
        """Moves the running averages towards all that was noted."""
        if self._running:
            torch._foreach_lerp_(self._running, self._batch, NORM_MOMENTUM)
        self._running, self._batch = [], []
