"""The decomposed convolution, and the convolution + batch norm unit that everything else is built from."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.ops import macd_conv2d
from mid_fast.ops.common import safe_for_onednn
from mid_fast.ops.macd import fold_filters
from mid_fast.settings.modality import ALL, MIXED

NORM_MOMENTUM = 0.1


def random_weights(*shape: int, std: float) -> Tensor:
    """Normal. Those without data are not drawn: any arithmetic on them would import torch's compiler, for a second."""
    weights = torch.empty(shape)
    return weights if weights.is_meta else weights.normal_().mul_(std)


def _initial_filter(in_channels: int, out_channels: int, size: int) -> Tensor:
    """He's, by fan-out."""
    return random_weights(out_channels, in_channels, size, size, std=(2 / (out_channels * size * size)) ** 0.5)


def _constant_pair(shape: tuple[int, int, int], first: float, second: float) -> Tensor:
    """(rows, 2, channels). Like `random_weights`, it leaves a tensor without data alone."""
    pair = torch.empty(shape)
    return pair if pair.is_meta else pair.copy_(torch.tensor([[first], [second]]))


class MACDConv2d(nn.Module):
    """A convolution with spatial bases for each modality and coefficients shared by all (Eq. 5). It has no bias.

    Args:
        in_channels, out_channels, kernel_size, stride, padding: whole numbers, as for `torch.nn.Conv2d`.
        modalities: M, the number of sets of bases.
        num_bases: K, from 1 to the default of kernel_size². Any number costs the same time.

    Attributes:
        bases: (M, K, S, S). Keep weight decay off them.
        coeff: (K, in_channels, out_channels).

    Example:
        layer = MACDConv2d(64, 128, 3, padding=1, modalities=2)
        both, night = layer(torch.cat([visible, infrared])), layer(infrared, 1)
    """

    active = slice(None)  # the modalities of a batch, unless a call says otherwise; see `use_modality`

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        modalities: int = 3,
        num_bases: int | None = None,
    ) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        weight = _initial_filter(in_channels, out_channels, kernel_size).requires_grad_()
        self._decompose(weight, modalities, kernel_size**2 if num_bases is None else num_bases)

    def _decompose(self, weight: Tensor, modalities: int, count: int) -> None:
        outputs, inputs, height, width = weight.shape
        if not 1 <= count <= height * width:
            raise ValueError(f"num_bases must be between 1 and {height * width}, not {count}")
        self.bases = nn.Parameter(weight.new_empty(modalities, count, height, width), weight.requires_grad)
        self.coeff = nn.Parameter(weight.new_empty(count, inputs, outputs), weight.requires_grad)
        if not weight.is_meta:
            self.load_filter(weight)

    @torch.no_grad()
    def load_filter(self, weight: Tensor) -> None:
        """Makes every modality's filter `weight`, (Cout, Cin, S, S): exactly with S² bases, else by truncated SVD."""
        taps = weight.permute(2, 3, 1, 0).flatten(0, 1).flatten(1).double()
        bases = torch.eye(len(taps)).to(taps)
        if len(self.coeff) < len(taps):
            bases = torch.linalg.svd(taps @ taps.T).Vh[: len(self.coeff)]
        self.bases.copy_(bases.reshape(self.bases.shape[1:]))
        self.coeff.copy_((bases @ taps).reshape(self.coeff.shape))

    @torch.no_grad()
    def fit_bases(self, weights: Tensor) -> None:
        """Sets each modality's bases so that its filter is nearest to its row of `weights`, (M, Cout, Cin, S, S)."""
        coeff, taps = self.coeff.flatten(1).T.double(), weights.transpose(1, 2).flatten(3).flatten(1, 2).double()
        self.bases.copy_((torch.linalg.pinv(coeff, rtol=1e-4) @ taps).reshape(self.bases.shape))

    def filters(self, modalities: slice) -> Tensor:
        """(M, Cout, S, S, Cin)."""
        fold = fold_filters if self.training else fold_filters.reference  # folding once is not worth a kernel's tuning
        whole = len(range(len(self.bases))[modalities]) == len(self.bases)  # a slice's gradient would cost two launches
        return fold(self.bases if whole else self.bases[modalities], self.coeff)

    def _rows(self, modalities: slice | int | None) -> slice:
        if modalities is None or isinstance(modalities, slice):
            return modalities or self.active
        row = range(len(self.bases))[modalities]
        return slice(row, row + 1)

    def forward(self, x: Tensor, modalities: slice | int | None = None) -> Tensor:
        """`x` is one equal group of images for each of `modalities`, which are by default all."""
        return macd_conv2d(x, self.bases[self._rows(modalities)], self.coeff, self.stride, self.padding)

    def extra_repr(self) -> str:
        return f"bases={tuple(self.bases.shape)}, coeff={tuple(self.coeff.shape)}, stride={self.stride}"


class SharedConv2d(nn.Module):
    """One filter for every modality, stored as the kernels read it."""

    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        self.weight = nn.Parameter(torch.empty(out_channels, size, size, in_channels))
        self.load_filter(_initial_filter(in_channels, out_channels, size))

    @torch.no_grad()
    def load_filter(self, weight: Tensor) -> None:
        """Takes `weight`, (Cout, Cin, S, S)."""
        self.weight.copy_(weight.permute(0, 2, 3, 1))

    def filters(self, modalities: slice) -> Tensor:
        """(1, Cout, S, S, Cin), whatever the modalities."""
        return self.weight[None]

    def forward(self, x: Tensor, modalities: slice) -> Tensor:
        """Convolves all of the batch alike."""
        x, stride = safe_for_onednn(x, self.weight.shape[1], self.stride, self.padding)
        return F.conv2d(x, self.weight.permute(0, 3, 1, 2).to(x.dtype), None, stride, self.padding)


class ConvNorm(nn.Module):
    """The weights and running statistics of a convolution and its batch norm. A backend computes with them."""

    running: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, size: int, stride: int = 1, bases: int = 0, own_norms: bool = False
    ) -> None:
        super().__init__()
        shape = in_channels, out_channels, size, stride, size // 2
        self.conv = MACDConv2d(*shape, num_bases=bases) if bases and size > 1 else SharedConv2d(*shape)
        self.size, self.own_norms = size, own_norms
        self.closes_bottleneck = False  # a 1×1 that feeds such a block's sum
        # γ with β, and the mean with the variance: one tensor each halves the small kernels of a step.
        shape_of_pair = ALL.stop if own_norms else 1, 2, out_channels
        self.affine = nn.Parameter(_constant_pair(shape_of_pair, 1.0, 0.0))
        self.register_buffer("running", _constant_pair(shape_of_pair, 0.0, 1.0))

    def norm_rows(self, modalities: slice) -> slice:
        """The rows of `affine` and `running` that serve these modalities."""
        return modalities if self.own_norms else slice(1)

    def running_statistics(self, modalities: slice) -> Tensor | None:
        """None where the batch is to leave them alone: mixed images, by themselves, in a shared norm."""
        left_alone = self.training and modalities == MIXED and not self.own_norms
        return None if left_alone else self.running[self.norm_rows(modalities)]
