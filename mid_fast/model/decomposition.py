"""Eq. 5 for any CNN: its spatial convolutions get bases for each modality, and compute what they did before."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mid_fast.model.layers import MACDConv2d
from mid_fast.ops.common import by_modality
from mid_fast.ops.macd import fold_filters, macd_conv2d
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import modality_index


def _refuse_uneven(x: Tensor, modalities: range) -> None:
    if len(modalities) > 1 and (x.dim() != 4 or x.shape[0] % len(modalities)):
        raise UserError(
            f"a batch of shape {tuple(x.shape)} does not split into {len(modalities)} equal modalities. "
            "For images of one, use `with mid_fast.use_modality(model, m):`"
        )


def _is_ordinary(conv: nn.Conv2d) -> bool:
    """Whether `macd_conv2d` and a bias compute all that it does."""
    geometry = conv.kernel_size, conv.stride, conv.padding
    square = all(isinstance(pair, tuple) and pair[0] == pair[-1] for pair in geometry)
    own_code = type(conv) is not nn.Conv2d or conv._forward_hooks or conv._forward_pre_hooks
    return square and not own_code and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")


class DecomposedConv2d(MACDConv2d):
    """A `MACDConv2d` in place of a convolution of any kind.

    An ordinary one becomes `macd_conv2d`. Any other is lent each modality's filter, so that its groups, dilation,
    padding or a subclass's own forward stay as they were.
    """

    def __init__(self, conv: nn.Conv2d, modalities: int, num_bases: int) -> None:
        nn.Module.__init__(self)
        self._decompose(conv.weight, modalities, num_bases)
        self.conv = copy.deepcopy(conv)
        self.conv.register_parameter("weight", None)
        self.train(conv.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # a parent may ask its convolution for `out_channels`, say
            if name.startswith("_") or name in ("conv", "weight"):
                raise
            return getattr(self.conv, name)

    def _as_weights(self, filters: Tensor) -> Tensor:
        """(M, Cout, Cin, height, width), contiguous: another layout would pass to the output, and break a `view`."""
        return filters.permute(0, 1, 4, 2, 3).to(self.coeff.dtype, copy=True, memory_format=torch.contiguous_format)

    def forward(self, x: Tensor, modalities: slice | int | None = None) -> Tensor:
        """As `MACDConv2d.forward`, but the output is channels-last only if `x` is."""
        conv, bases = self.conv, self.bases[self._rows(modalities)]
        _refuse_uneven(x, range(len(bases)))
        exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()  # other runtimes lack our ops
        if _is_ordinary(conv) and x.dim() == 4 and not exporting:
            y = macd_conv2d(x, bases, self.coeff, conv.stride[0], cast("int", conv.padding[0]))
            y = y if x.stride(1) == 1 else y.contiguous()
            return y if conv.bias is None else y + conv.bias.to(y.dtype)[:, None, None]
        weights = self._as_weights((fold_filters.reference if exporting else fold_filters)(bases, self.coeff))

        def convolve(row: int, images: Tensor) -> Tensor:
            return functional_call(conv, {"weight": weights[row]}, images, tie_weights=False)

        return by_modality(x, range(len(bases)), convolve)

    def plain(self, modality: int) -> nn.Module:
        """The ordinary convolution that this is for one modality."""
        conv, filters = copy.deepcopy(self.conv), fold_filters.reference(self.bases[modality, None], self.coeff)
        conv.weight = nn.Parameter(self._as_weights(filters)[0].detach())
        return conv


class OwnNorms(nn.Module):
    """A batch norm for each modality, all starting as copies of one.

    The copies stay modules, because a subclass may do more than normalise: timm's also apply the activation.
    """

    active = slice(None)  # see `use_modality`

    def __init__(self, norm: nn.Module, modalities: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(copy.deepcopy(norm) for _ in range(modalities))
        self.training = norm.training

    def forward(self, x: Tensor) -> Tensor:
        """`x` is one equal group of images for each active modality."""
        _refuse_uneven(x, active := range(len(self.norms))[self.active])
        return by_modality(x, active, lambda m, images: self.norms[m](images))

    def plain(self, modality: int) -> nn.Module:
        """That modality's norm."""
        return self.norms[modality]


_HAVE_MODALITIES = MACDConv2d, OwnNorms


def _replaced(module: nn.Module, replacement: Callable[[nn.Module], nn.Module | None]) -> nn.Module:
    """Puts each layer's replacement, if it has one, wherever the layer is used. An error leaves `module` as it was."""
    replacements: dict[nn.Module, nn.Module | None] = {}
    places: list[tuple[nn.Module, str, nn.Module]] = []

    def visit(layer: nn.Module) -> nn.Module | None:
        if layer not in replacements:
            replacements[layer] = replacement(layer)
            if replacements[layer] is None and not isinstance(layer, _HAVE_MODALITIES):
                children = ((name, visit(child)) for name, child in layer._modules.items() if child is not None)
                places.extend([(layer, name, new) for name, new in children if new is not None])
        return replacements[layer]

    whole = visit(module)
    for parent, name, new in places:
        setattr(parent, name, new)
    return module if whole is None else whole


def decompose(
    module: nn.Module,
    modalities: int = 2,
    *,
    num_bases: int | Callable[[int], int] | None = None,
    own_norms: bool = False,
) -> nn.Module:
    """Turns each `Conv2d` larger than 1×1 into a `MACDConv2d`, in place. The outputs stay the same until it is trained.

    A batch is then one equal group of images for each modality, in order, or those of one under `use_modality`.
    Make the optimiser afterwards, and keep weight decay off the parameters named `bases`.

    Args:
        module: any CNN, or a single convolution.
        modalities: how many sets of bases each convolution gets.
        num_bases: the most bases of a convolution, or a function of its number of taps. By default there is one for
            each tap; fewer approximate the filter by its leading singular vectors.
        own_norms: also give each modality its own copy of every `BatchNorm2d`.

    Returns:
        `module`, or its replacement if it is itself a convolution.

    Example:
        model = decompose(timm.create_model("mobilenetv3_small_100", pretrained=True))
        both = model(torch.cat([visible, infrared]))
        with use_modality(model, "infrared"):
            night = model(infrared)
    """
    if modalities < 1:
        raise UserError(f"modalities must be at least 1, not {modalities}")

    def replacement(layer: nn.Module) -> nn.Module | None:
        if own_norms and isinstance(layer, nn.BatchNorm2d):
            return OwnNorms(layer, modalities)
        if not isinstance(layer, nn.Conv2d) or (taps := layer.kernel_size[0] * layer.kernel_size[1]) == 1:
            return None
        if type(layer.weight) is not nn.Parameter:
            raise UserError(f"cannot decompose {layer}: its weight is lazy, or computed by a parametrisation")
        most = num_bases(taps) if callable(num_bases) else taps if num_bases is None else num_bases
        return DecomposedConv2d(layer, modalities, min(most, taps))

    return _replaced(module, replacement)


@contextmanager
def use_modality(module: nn.Module, modality: int | str | slice) -> Iterator[None]:
    """A context manager in which `module` takes batches of only that modality, of any size.

    Args:
        module: one with `MACDConv2d` layers, such as `decompose` gives.
        modality: its number from 0, `"visible"` (0) or `"infrared"` (1). A slice of the numbers takes several.
    """
    number = modality_index(modality) if isinstance(modality, str) else modality
    active = number if isinstance(number, slice) else slice(number, number + 1)
    before = {layer: layer.active for layer in module.modules() if isinstance(layer, _HAVE_MODALITIES)}
    for layer in before:
        if not range(count := len(layer.norms if isinstance(layer, OwnNorms) else layer.bases))[active]:
            raise UserError(f"there is no modality {modality}: the model has {count}, numbered from 0")
    try:
        for layer in before:
            layer.active = active
        yield
    finally:
        for layer, earlier in before.items():
            layer.active = earlier


def plain_copy(module: nn.Module, modality: int) -> nn.Module:
    """The ordinary network that a decomposed one is for one modality."""
    layers = DecomposedConv2d, OwnNorms
    return _replaced(copy.deepcopy(module), lambda layer: layer.plain(modality) if isinstance(layer, layers) else None)
