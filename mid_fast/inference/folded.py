"""For inference: one modality's bases and norms, folded into a plain network that takes bytes."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mid_fast.model.backbone import Backbone
from mid_fast.model.backend import Backend, Branch
from mid_fast.model.descriptor import EDGES, HEAD, Descriptor, Edges, Stripes, Tensors, stage_name
from mid_fast.model.eager import Eager
from mid_fast.model.layers import ConvNorm, MACDConv2d
from mid_fast.model.network import Network, PartHead
from mid_fast.ops.bundles import EPS
from mid_fast.ops.gem import FLOOR, part_weights
from mid_fast.settings.modality import PIXEL_MEAN, PIXEL_STD

_USUAL_BATCH = 8


class FoldedConv(nn.Module):
    """A unit as one convolution with a bias, for one modality."""

    weight: Tensor
    bias: Tensor

    def __init__(self, unit: ConvNorm, modality: int) -> None:
        super().__init__()
        rows = unit.norm_rows(slice(modality, modality + 1))
        ((gamma, beta),), ((mean, variance),) = unit.affine[rows], unit.running[rows]
        scale = gamma * (variance + EPS).rsqrt()
        filters = unit.conv.filters(slice(modality, modality + 1))[0] * scale[:, None, None, None]
        self.stride, self.padding = unit.conv.stride, unit.conv.padding
        self.register_buffer("weight", filters.permute(0, 3, 1, 2))
        self.register_buffer("bias", beta - mean * scale)

    def forward(self, x: Tensor, relu: bool, onto: Tensor | None = None) -> Tensor:
        """The convolution, plus `onto`, which it may overwrite, and then perhaps a ReLU."""
        y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        y = y if onto is None else y.add_(onto)
        return y.relu_() if relu else y


class PackedConv:
    """A `FoldedConv` for a CPU in float32: oneDNN adds and rectifies as it writes, and keeps the weights in its layout.

    `F.conv2d` would lay them out anew in every call, which for one image takes as long as the arithmetic.
    """

    def __init__(self, folded: FoldedConv) -> None:
        self._weight, self._bias, self._packed = folded.weight, folded.bias, dict[bool, Tensor]()
        self._geometry = [folded.padding] * 2, [folded.stride] * 2, [1, 1], 1

    def __call__(self, x: Tensor, relu: bool, onto: Tensor | None = None) -> Tensor:
        ops: Any = torch.ops.mkldnn
        # The layout depends on the size of the maps. With AVX2, one image and a batch also want different ones.
        if (alone := len(x) == 1) not in self._packed:
            self._packed[alone] = ops._reorder_convolution_weight(self._weight, *self._geometry, x.shape)
        operands, activation = (x, self._packed[alone], self._bias, *self._geometry), "relu" if relu else "none"
        if onto is None:
            return ops._convolution_pointwise.default(*operands, activation, [], "")
        return ops._convolution_pointwise_.binary(onto, *operands, "add", 1.0, activation, [], "")


class PackedDescriptor(Descriptor):
    """A fitted `Descriptor` for a CPU in float32, with the metric's matrices in oneDNN's layout."""

    def __init__(self, tensors: Tensors, modality: int, done: dict[Any, Any]) -> None:
        super().__init__(tensors, modality)
        if Descriptor not in done:  # the modalities share them
            pack: Any = torch.ops.mkldnn._reorder_linear_weight
            done[Descriptor] = [pack(tensors[name].T.contiguous().cpu(), _USUAL_BATCH) for name in ("down", "up")]
        self._packed = done[Descriptor]

    def _change(self, joined: Tensor, down: Tensor, up: Tensor) -> Tensor:
        for matrix in self._packed:
            joined = torch.ops.mkldnn._linear_pointwise(joined, matrix, None, "none", [], "")
        return joined


class Folded(Eager):
    """Runs the blocks' wiring on each unit's folded convolution."""

    def __init__(self, convolutions: dict[ConvNorm, Any]) -> None:
        self._convolutions = convolutions

    def through(self, blocks: Sequence[nn.Module], x: Any, modalities: slice) -> Tensor:
        return Backend.through(self, blocks, x, modalities)  # there are no modalities to split

    def stem(self, unit: ConvNorm, images: Tensor, modalities: slice) -> Tensor:
        return F.max_pool2d(self.activated(unit, images, modalities), 3, 2, 1)  # runtimes fuse a ReLU that comes first

    def activated(self, unit: ConvNorm, x: Tensor, modalities: slice) -> Tensor:
        return self._convolutions[unit](x, True)

    def joined(self, main: Branch, shortcut: Branch, modalities: slice) -> Tensor:
        onto = shortcut.x if shortcut.unit is None else self._convolutions[shortcut.unit](shortcut.x, False)
        assert main.unit is not None
        return self._convolutions[main.unit](main.x, True, onto)


class Target(NamedTuple):
    """What a network is folded for. A `packed` one runs only on a CPU, and cannot be exported."""

    size: tuple[int, int]
    dtype: torch.dtype = torch.float32
    packed: bool = False


class FoldedResNet(nn.Module):
    """From images to maps. `done` lets the modalities share the convolutions in which they do not differ."""

    def __init__(self, backbone: Backbone, modality: int, target: Target, done: dict[Any, Any]) -> None:
        super().__init__()
        folded = {}
        for unit in (unit for unit in backbone.modules() if isinstance(unit, ConvNorm)):
            key = unit, modality if unit.own_norms or isinstance(unit.conv, MACDConv2d) else None
            if key not in done:
                conv = FoldedConv(unit, modality).to(target.dtype)
                done[key] = PackedConv(conv) if target.packed else conv
            folded[unit] = done[key]
        self.convolutions, self._backend = nn.ModuleList(() if target.packed else folded.values()), Folded(folded)
        # A list is no submodule, so the blocks lend their wiring and none of their weights.
        self._blocks, self._modalities = list(backbone.blocks), slice(modality, modality + 1)
        self._stage_ends = backbone.stage_ends

    def stages(self, images: Tensor) -> Iterator[Tensor]:
        """Each stage's (N, C, H', W'). Use it before taking the next, which may overwrite it."""
        x = images
        for first, last in pairwise([0, *self._stage_ends]):
            yield (x := self._backend.through(self._blocks[first:last], x, self._modalities))


class FoldedHead(nn.Module):
    """`ops.gem_pool` and the head, in as few ops as they allow: from the last maps to (N, 1, D)."""

    pooling: Tensor
    projection: Tensor
    bias: Tensor

    def __init__(self, head: PartHead, maps: Tensor) -> None:
        super().__init__()
        norm = head.norm
        assert norm.running_mean is not None and norm.running_var is not None
        scale, self.p = norm.weight * (norm.running_var + norm.eps).rsqrt(), head.p
        self.register_buffer("projection", head.projection * scale.view(head.stripes + 1, 1, -1))
        self.register_buffer("bias", norm.bias - norm.running_mean * scale)
        self.register_buffer("pooling", part_weights(maps.float(), head.stripes))

    def forward(self, maps: Tensor) -> Tensor:
        rows = maps.permute(0, 2, 3, 1).float().clamp(min=FLOOR).pow(self.p).sum(2)
        pooled = (self.pooling @ rows).pow(1 / self.p)
        return ((pooled.transpose(0, 1) @ self.projection).transpose(0, 1).flatten(1) + self.bias)[:, None]


class FoldedNetwork(nn.Module):
    """(N, H, W, 3) uint8 → (N, D) float32 of unit length. It uses no custom op, so it exports as it is.

    `parts` is a descriptor's tensors or, for fitting one, just the parts' names. With none, it embeds by its head.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        modality: int,
        target: Target,
        parts: Tensors | Collection[str] = (),
        done: dict[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        backbone, self.dtype = network.backbone, target.dtype
        done = {} if done is None else done
        if isinstance(backbone, Backbone):
            self.backbone: Any = FoldedResNet(backbone, modality, target, done)
        else:
            self.backbone = backbone.for_modality(modality).to(target.dtype)
        # Repeated along a row of the image: an operand that is only three wide keeps a runtime from using vectors.
        self.register_buffer("pixel_mean", 255 * torch.tensor(PIXEL_MEAN).repeat(target.size[1], 1))
        self.register_buffer("pixel_std", 255 * torch.tensor(PIXEL_STD).repeat(target.size[1], 1))
        self.descriptor: Descriptor | None = None
        if parts and isinstance(parts, dict):
            self.descriptor = PackedDescriptor(parts, modality, done) if target.packed else Descriptor(parts, modality)
        names = list(self.descriptor.parts) if self.descriptor else parts or [HEAD]

        # One blank image tells the sizes of the maps, and leaves nothing to prepare for the first real one.
        self.pools = nn.ModuleDict({EDGES: Edges(*target.size)} if EDGES in names else {})
        for number, maps in enumerate(self.eval()._stages(torch.zeros(1, *target.size, 3))):
            if stage_name(number) in names:
                self.pools[stage_name(number)] = Stripes(*maps.shape[2:])
        if HEAD in names:
            self.pools[HEAD] = FoldedHead(network.head, maps)

    def _stages(self, pixels: Tensor) -> Iterator[Tensor]:
        return self.backbone.stages(((pixels - self.pixel_mean) / self.pixel_std).to(self.dtype).permute(0, 3, 1, 2))

    def parts(self, pixels: Tensor) -> Tensors:
        """Each part, pooled to (N, S, C)."""
        pixels, pooled = pixels.float(), {}
        for number, maps in enumerate(self._stages(pixels)):
            if (name := stage_name(number)) in self.pools:
                pooled[name] = self.pools[name](maps)
        return pooled | {name: self.pools[name](x) for name, x in ((HEAD, maps), (EDGES, pixels)) if name in self.pools}

    def forward(self, pixels: Tensor) -> Tensor:
        parts = self.parts(pixels)
        features = self.descriptor(parts) if self.descriptor else parts[HEAD].flatten(1)
        return features / torch.linalg.vector_norm(features, dim=1, keepdim=True)
