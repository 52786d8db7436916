"""ResNet-18 and ResNet-50 in five stages, the first n_d of them decomposed. A backend computes this wiring."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from torch import Tensor, nn

from mid_fast.model.backend import Backend, Branch
from mid_fast.model.layers import ConvNorm
from mid_fast.settings.groups import NetworkSettings

EARLY_STAGES = 3  # the stem, layer1 and layer2, whose output is the agent's state


class Stem(nn.Module):
    """The 7×7 convolution and the max pool."""

    def __init__(self, unit: ConvNorm) -> None:
        super().__init__()
        self.unit, self.own_norms = unit, unit.own_norms

    def forward[Maps](self, images: Tensor, modalities: slice, backend: Backend[Maps]) -> Maps:
        """The first maps, at a quarter of the images' size."""
        return backend.stem(self.unit, images, modalities)


class Block(nn.Module):
    """A basic or a bottleneck residual block."""

    def __init__(self, unit: Callable[..., ConvNorm], inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            units = [unit(inputs, width, 1), unit(width, width, 3, stride), unit(width, self.outputs, 1)]
        else:
            units = [unit(inputs, width, 3, stride), unit(width, width, 3)]
        self.units, self.own_norms = nn.ModuleList(units), units[0].own_norms
        self.shortcut = unit(inputs, self.outputs, 1, stride) if stride > 1 or inputs != self.outputs else None
        for closing in filter(None, (units[-1], self.shortcut)):
            closing.closes_bottleneck = bottleneck

    def forward[Maps](self, x: Maps, modalities: slice, backend: Backend[Maps]) -> Maps:
        """relu(units(x) + shortcut(x))."""
        y = x
        *inner, last = cast("Iterable[ConvNorm]", self.units)
        for unit in inner:
            y = backend.activated(unit, y, modalities)
        return backend.joined(Branch(last, y), Branch(self.shortcut, x), modalities)


class Backbone(nn.Module):
    """A built-in ResNet, cut in two where the agent reads its state."""

    def __init__(self, config: NetworkSettings) -> None:
        super().__init__()

        def unit(stage: int, bases: int) -> Callable[..., ConvNorm]:
            return partial(ConvNorm, bases=bases, own_norms=config.norm == "own") if stage < config.n_d else ConvNorm

        channels = config.channels
        self.blocks = nn.ModuleList([Stem(unit(0, config.stem_bases)(3, channels, 7, 2))])
        self.stage_ends = [1]  # in blocks
        for stage, (count, stride) in enumerate(
            zip(config.layer_blocks, (1, 2, 2, config.last_stride), strict=False), 1
        ):
            width, bottleneck = config.channels << (stage - 1), config.backbone == "resnet50"
            for index in range(count):
                block = Block(unit(stage, config.bases), channels, width, 1 if index else stride, bottleneck)
                self.blocks.append(block)
                channels = block.outputs
            self.stage_ends.append(len(self.blocks))
            if stage == EARLY_STAGES - 1:
                self.early_blocks, self.state_channels = len(self.blocks), channels
        self.channels = channels

    def early[Maps](self, images: Tensor, modalities: slice, backend: Backend[Maps]) -> Maps:
        """`images` is one equal group for each of `modalities`."""
        return backend.through(list(self.blocks)[: self.early_blocks], images, modalities)

    def late[Maps](self, x: Maps, modalities: slice, backend: Backend[Maps]) -> Maps:
        """From the agent's state to the last maps."""
        return backend.through(list(self.blocks)[self.early_blocks :], x, modalities)
