"""A run's settings as one flat, checked object."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from mid_fast.runtime.errors import UserError
from mid_fast.settings.groups import (
    RESNET_BLOCKS,
    AugmentationSettings,
    DataSettings,
    DescriptorSettings,
    LossSettings,
    MixupSettings,
    NetworkSettings,
    OptimiserSettings,
    RunningSettings,
)

SYNTHETIC = "synthetic"
NETWORK_SETTINGS = tuple(field.name for field in fields(NetworkSettings) if field.name not in ("weights", "init"))


@dataclass(frozen=True)
class Config(
    RunningSettings,
    OptimiserSettings,
    LossSettings,
    MixupSettings,
    DescriptorSettings,
    NetworkSettings,
    AugmentationSettings,
    DataSettings,
):
    """Every group's settings. Making one raises a `UserError` for settings that contradict each other."""

    def __post_init__(self) -> None:
        if empty := [f.name for f in fields(self) if getattr(self, f.name) is None and f.default is not None]:
            raise UserError(f"{empty[0]} needs a value")
        if problems := [f"{name} must {rule}, not {getattr(self, name)}" for name, rule in self._broken_combinations()]:
            raise UserError("; ".join(problems))

    def _broken_combinations(self) -> Iterator[tuple[str, str]]:
        if self.regions > self.height:
            yield "regions", f"be at most the height, {self.height}"
        if self.pad >= min(self.size):
            yield "pad", f"be below the height and the width, {min(self.size)}"
        if self.backbone in RESNET_BLOCKS:
            full = RESNET_BLOCKS[self.backbone]
            if any(kept > most for kept, most in zip(self.layer_blocks, full, strict=False)):
                yield "blocks", f"give no count above {list(full)}"
            if self.channels != 64 and self.weights == "imagenet" and not self.init:
                yield "channels", "be 64 unless weights is random"
        elif not re.fullmatch(r"[\w.-]+", self.timm_name):  # timm would take some other names for an address to fetch
            yield "backbone", "be resnet18, resnet50 or timm/NAME"
        if self.blocks is not None and not 2 <= len(self.blocks) <= 4:
            yield "blocks", "give 2 to 4 counts"
        if not self.epochs and self.descriptor == "head":
            yield "epochs", "be at least 1 unless there is a descriptor to fit"
        if len(self.lambdas) != 6 or not any(self.lambdas):
            yield "lambdas", "be six weights, not all 0"
        if self.channel_exchange + self.grey > 1:
            yield "grey", "be at most 1 - channel_exchange"
        if self.drop_source and self.instances < 2:
            yield "instances", "be at least 2 with drop_source"


def config_from_json(settings: dict[str, Any]) -> Config:
    """The settings stored in a model or a checkpoint."""
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
    return Config(**values)
