"""A CNN from timm as the backbone: a chain of layers in five stages, the first n_d of them decomposed.

A stage is an octave: the layers whose output is 1/2 the input's height or more, then 1/4, 1/8, 1/16, and the rest.
For a ResNet those are the stem and layer1 to layer4.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mid_fast.model.backbone import EARLY_STAGES
from mid_fast.model.backend import Backend
from mid_fast.model.decomposition import OwnNorms, decompose, plain_copy, use_modality
from mid_fast.ops.common import by_modality
from mid_fast.runtime.errors import UserError, needs
from mid_fast.settings.config import Config
from mid_fast.settings.modality import ALL, MIXED, PIXEL_MEAN, PIXEL_STD

_LAST_STAGE = 4
_PROBE_SIZE = 128  # the stages are found at one size, so that the input's cannot change a model's structure


class Link(NamedTuple):
    """One layer of the chain."""

    name: str  # within timm's model
    stage: int


def create(name: str) -> Any:
    """timm's model of that name, with random weights and no classifier."""
    with needs("timm", f"the backbone timm/{name}"):
        import timm
    if not timm.is_model(name):
        raise UserError(f"backbone: timm has no model {name}; `timm.list_models()` names those that it has")
    try:
        return timm.create_model(name, num_classes=0).eval()
    except RuntimeError as error:  # such as a tag of weights that do not exist
        raise UserError(f"backbone: timm cannot make {name}: {error}") from None


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Its children, with each plain container opened."""
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList) and type(child).forward in _CONTAINERS_FORWARD:
            yield from _layers(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


_CONTAINERS_FORWARD = nn.Sequential.forward, nn.ModuleList.forward


@torch.no_grad()
def _chain(model: Any) -> list[Link]:
    """Watches `forward_features` run. Raises ValueError unless it passes one map from layer to layer."""
    calls: list[tuple[str, tuple[Any, ...], Any]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls.append((name, inputs, output))

    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in _layers(model)]
    try:
        result = model.forward_features(x := torch.zeros(1, 3, _PROBE_SIZE, _PROBE_SIZE))
    except AssertionError as error:  # timm's check of the size, whose message would blame one that the user never chose
        raise ValueError("it does not take images of any size, as a CNN does") from error
    for hook in hooks:
        hook.remove()
    for name, inputs, output in calls:
        if len(inputs) != 1 or inputs[0] is not x or not torch.is_tensor(output) or output.dim() != 4:
            raise ValueError(f"its {name} does not take one feature map from the layer before and give one")
        x = output
    if x is not result or x.shape[1] != model.num_features:
        raise ValueError("its features are not a map with the channels first")
    octaves = (round(math.log2(_PROBE_SIZE / output.shape[2])) for _, _, output in calls)
    stages = accumulate((min(max(octave - 1, 0), _LAST_STAGE) for octave in octaves), max)
    chain = [Link(name, stage) for (name, _, _), stage in zip(calls, stages, strict=True)]
    if chain[0].stage >= EARLY_STAGES:
        raise ValueError("it has no feature map of an eighth of the image's size, or larger, for the agent to read")
    return chain


def _remove_strides(layer: nn.Module) -> None:
    for part in layer.modules():
        if isinstance(part, nn.AvgPool2d | nn.MaxPool2d) and part.kernel_size in (2, (2, 2)):
            part.kernel_size = (1, 1)  # it only halved the map
        if not any(part.children()) and getattr(part, "stride", None) in (2, (2, 2)):
            part.stride = (1, 1)  # type: ignore[assignment]


class Renormalise(nn.Module):
    """From images normalised as ImageNet's are to those that the pretrained weights expect."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        ours, theirs = torch.tensor([PIXEL_MEAN, PIXEL_STD]), torch.tensor([mean, std])
        self.register_buffer("scale", (ours[1] / theirs[1]).view(3, 1, 1))
        self.register_buffer("shift", ((ours[0] - theirs[0]) / theirs[1]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """(N, 3, H, W), in the same dtype and layout."""
        return (images * self.scale + self.shift).to(images.dtype)


class Stages(nn.ModuleList):
    """A backbone in ordinary layers."""

    def stages(self, x: Tensor) -> Iterator[Tensor]:
        """Each stage's maps, from images."""
        for stage in self:
            yield (x := stage(x))


class TimmBackbone(nn.Module):
    """Has the methods of `Backbone`. Its layers are timm's own, so it works only with a backend of plain tensors.

    `load` is given timm's model once it is cut to length, and before it is decomposed.
    """

    def __init__(self, config: Config, load: Callable[[Any], None] = lambda model: None) -> None:
        super().__init__()
        device = torch.get_default_device()
        with torch.device("cpu"):
            self.model = create(config.timm_name)
            self._cut(config)
            load(self.model)
            self.renormalise = Renormalise(self.model.pretrained_cfg["mean"], self.model.pretrained_cfg["std"])
            self._decompose(config)
        self.to(device).train()

    def _cut(self, config: Config) -> None:
        """Finds the stages, drops those that `blocks` does not keep, and measures what is left."""
        refusal = f"backbone: {config.backbone} is not a CNN that MID can use"
        try:
            chain = _chain(self.model)
        except (ValueError, RuntimeError, AttributeError) as error:
            raise UserError(f"{refusal}: {error}") from None
        self._links = [link for link in chain if link.stage <= len(config.blocks or range(_LAST_STAGE))]
        self._early_links = [link for link in self._links if link.stage < EARLY_STAGES]
        for name in {name for name, _ in _layers(self.model)} - {link.name for link in self._links}:
            self.model.set_submodule(name, nn.Identity())
        for link in self._links:
            if link.stage == _LAST_STAGE and config.last_stride == 1:
                _remove_strides(self.model.get_submodule(link.name))
        try:
            with torch.no_grad():
                state = self._sequence(self._early_links)(torch.zeros(1, 3, *config.size))
                maps = self._sequence(self._links[len(self._early_links) :])(state)
        except (ValueError, AssertionError, RuntimeError) as error:
            advice = "Try larger images" + ", or --last_stride 2" * (config.last_stride == 1)
            raise UserError(f"{refusal} on {config.height}×{config.width} images. {advice}: {error}") from None
        self.state_channels, self.channels = state.shape[1], maps.shape[1]

    def _decompose(self, config: Config) -> None:
        for name in {link.name: None for link in self._links if link.stage < config.n_d}:
            layer = self.model.get_submodule(name)
            layer = decompose(layer, ALL.stop, num_bases=config.bases_for, own_norms=config.norm == "own")
            self.model.set_submodule(name, layer)
        # No layer of these stages mixes a batch's images, so each modality can go through them alone.
        own_norms = any(isinstance(layer, OwnNorms) for layer in self.modules())
        shared_norms = not own_norms and any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        self._stages_apart = 0 if shared_norms else config.n_d

    def _sequence(self, links: list[Link]) -> nn.Sequential:
        return nn.Sequential(*(self.model.get_submodule(link.name) for link in links))

    def _run(self, links: list[Link], x: Tensor, modalities: slice) -> Tensor:
        apart = [link for link in links if link.stage < self._stages_apart]
        alone, together = self._sequence(apart), self._sequence(links[len(apart) :])

        def through_alone(modality: int, images: Tensor) -> Tensor:
            with use_modality(alone, modality):
                return alone(images)

        mixed_precision = x.dtype != next(self.model.parameters()).dtype
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False) if mixed_precision else nullcontext():
            maps = by_modality(x, range(modalities.start, modalities.stop), through_alone) if apart else x
            with use_modality(together, modalities), self._statistics_left_alone(together, modalities):
                return together(maps).to(x.dtype)

    @contextmanager
    def _statistics_left_alone(self, layers: nn.Module, modalities: slice) -> Iterator[None]:
        """Mixed images, by themselves, do not move a shared norm's running statistics."""
        norms = layers.modules() if self.training and modalities == MIXED else ()
        tracking = [norm for norm in norms if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats]
        try:
            for norm in tracking:
                norm.track_running_stats = False
            yield
        finally:
            for norm in tracking:
                norm.track_running_stats = True

    def early(self, images: Tensor, modalities: slice, backend: Backend[Any]) -> Any:
        """Up to the agent's state. `images` is one equal group for each of `modalities`."""
        return self._run(self._early_links, self.renormalise(images), modalities)

    def late(self, x: Any, modalities: slice, backend: Backend[Any]) -> Any:
        """From the agent's state to the last maps."""
        return self._run(self._links[len(self._early_links) :], x, modalities)

    def for_modality(self, modality: int) -> nn.Module:
        """A copy in ordinary layers, with the method `stages`."""
        first, *others = (self._sequence(list(links)) for _, links in groupby(self._links, lambda link: link.stage))
        return plain_copy(Stages([nn.Sequential(self.renormalise, *first), *others]), modality)
