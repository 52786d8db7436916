"""Every training setting. The defaults are the paper's for SYSU-MM01, with the choices in docs/method.md."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from mid_fast.runtime.errors import UserError

SYNTHETIC = "synthetic"
RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


@dataclass(frozen=True)
class Config:
    """Settings"""

    # Data
    data: str | None = None
    """Dataset root, whose layout says which dataset it is; `synthetic` for generated figures."""
    trial: int = 1
    """Which of RegDB's splits."""
    validation: float = 0.0
    """Share of the training identities to hold out. The run is then scored on them and never reads the test set."""
    height: int = 288
    """Input height in pixels."""
    width: int = 144
    """Input width in pixels."""
    identities: int = 8
    """P, the identities in a batch."""
    instances: int = 4
    """K, the images of each identity and modality in a batch."""

    # Augmentation
    pad: int = 10
    """Largest shift of the random crop, in pixels."""
    mirror: float = 0.5
    """Chance of a horizontal flip."""
    channel_exchange: float = 0.0
    """Chance that one of a visible image's channels replaces the other two."""
    grey: float = 0.0
    """Chance that a visible image turns grey."""
    erase: float = 0.0
    """Chance of erasing a random box."""
    brightness: float = 0.0
    """Largest relative change of brightness."""
    contrast: float = 0.0
    """Largest relative change of contrast."""
    invert: float = 0.0
    """Chance that an infrared image's polarity is inverted; for thermal cameras."""

    # Network
    backbone: Literal["resnet18", "resnet50"] = "resnet50"
    """The ResNet to build on."""
    blocks: tuple[int, ...] | None = None
    """How many residual blocks to keep in each of the first 2 to 4 layers; null keeps all."""
    channels: int = 64
    """Width of the stem. Pretrained weights need 64."""
    weights: str = "imagenet"
    """`imagenet` (downloaded), `random`, or a safetensors file with torchvision's names."""
    init: str | None = None
    """A run to fine-tune, in place of `weights`. Its network settings are taken over; the classifiers are new."""
    last_stride: Literal[1, 2] = 1
    """Stride of layer4."""
    n_d: int = 3
    """How many of the five stages (stem, layer1 to layer4) are decomposed, of those that `blocks` keeps."""
    bases: int = 9
    """Bases of a decomposed 3×3 convolution."""
    stem_bases: int = 49
    """Bases of the decomposed 7×7 convolution."""
    norm: Literal["own", "shared"] = "own"
    """Whether each modality has its own batch norm in the decomposed stages."""
    stripes: int = 6
    """Horizontal parts, pooled beside the whole map."""
    gem_p: float = 3.0
    """Exponent of the generalised-mean pooling."""
    embedding: int = 256
    """Features of each part."""

    # Mixup and the agent
    mixup: Literal["agent", "fixed", "beta", "none"] = "agent"
    """Where the mixing ratios come from."""
    regions: int = 6
    """G, the horizontal regions that are mixed separately."""
    fixed_ratio: float = 0.5
    """The visible share under fixed mixup."""
    beta_alpha: float = 1.0
    """α of Beta mixup."""
    noise: float = 1.0
    """Standard deviation of the exploration noise on the actor's logits."""
    reward_per: Literal["pair", "batch"] = "pair"
    """Whether the critic learns each pair's share of the reward, or the batch's mean."""
    drop_source: bool = False
    """Leave out of each query's reward the gallery image that its mixed image contains."""
    reward_margin: bool = False
    """Handicap the matches, so that the reward survives a batch that is ranked perfectly."""
    hold_actor: bool = False
    """Leave the actor as it is in a step whose rewards are all zero."""
    actor_anchor: float = 0.0
    """Weight of a pull on the actor's logits towards an even mix."""
    actor_lr: float = 1e-4
    """The actor's Adam rate."""
    critic_lr: float = 1e-3
    """The critic's Adam rate."""
    agent_channels: int = 64
    """Width of the actor and the critic."""

    # Losses
    triplet: Literal["centre", "batch_hard"] = "centre"
    """Eq. 7, or the baseline's batch-hard triplet loss."""
    triplet_reduction: Literal["mean", "sum"] = "mean"
    """How the triplet loss is reduced over anchors."""
    triplet_normalise: bool = False
    """Scale features to unit length before the triplet loss."""
    margin: float = 0.3
    """ρ of Eq. 7."""
    smoothing: float = 0.1
    """ξ of Eq. 6."""
    lambdas: tuple[float, ...] = (1.0, 0.5, 0.5, 1.0, 1.0, 0.1)
    """λ1 to λ6 of Eq. 8."""

    # Optimiser
    epochs: int = 100
    """Length of the run."""
    steps_per_epoch: int | None = None
    """null is the larger modality's image count over P·K, rounded down, plus 1."""
    lr: float = 0.02
    """The SGD rate of the head."""
    backbone_rate: float = 0.1
    """The backbone's rate, as a multiple of `lr`."""
    momentum: float = 0.9
    """Nesterov momentum."""
    weight_decay: float = 5e-4
    """Applied to the whole network but the bases."""
    warmup_epochs: float = 10.0
    """Length of the linear warm-up."""
    schedule: Literal["step", "cosine"] = "step"
    """`step` divides the rate by 10 after each milestone; `cosine` takes it to 0 at the last epoch."""
    milestones: tuple[int, ...] = (20, 45)
    """Epochs after which the step schedule decays."""
    average: float = 0.0
    """Decay per step of a moving average of the weights, which is then the saved model; 0 is off."""
    seed: int = 0
    """Seeds the initial weights and every draw."""

    # Running
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the activations; `auto` is mixed precision where the hardware has it."""
    kernels: Literal["auto", "custom", "library"] = "auto"
    """`auto` checks and times each kernel, and the whole fused step, against the library and keeps the faster."""
    graph: bool = True
    """Replay the step as a CUDA graph."""
    store: Literal["auto", "device", "disk"] = "auto"
    """Where a GPU run keeps the decoded images; `auto` is the GPU when they fit."""
    save_every: int = 1
    """Epochs between checkpoints. One is also saved every ten minutes."""
    validate_every: int = 1
    """Epochs between scores of the validation split."""
    test_flip: bool = False
    """Score with the mean of each image's embedding and its mirror's."""
    score_untrained: bool = False
    """Also score the network before training."""
    report: bool = True
    """Write report.html at the end."""

    def __post_init__(self) -> None:
        if problems := [f"{name} must {rule}, not {getattr(self, name)}" for name, rule in self._broken_rules()]:
            raise UserError("; ".join(problems))

    @property
    def layer_blocks(self) -> tuple[int, ...]:
        return RESNET_BLOCKS[self.backbone] if self.blocks is None else self.blocks

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def _broken_rules(self) -> Iterator[tuple[str, str]]:
        for field in fields(self):
            if getattr(self, field.name) is None and field.default is not None:
                raise UserError(f"{field.name} needs a value")
        for names, (least, most) in {
            **_RANGES,
            "regions": (1, self.height),
            "pad": (0, min(self.size) - 1),
        }.items():
            for name in names.split():
                value = getattr(self, name)
                values = value if isinstance(value, tuple) else () if value is None else (value,)
                if not all(least <= v <= most and math.isfinite(v) for v in values):
                    yield name, f"be at least {least}" if most == math.inf else f"be between {least} and {most}"
        yield from ((name, "be above 0") for name in _POSITIVE.split() if not 0 < getattr(self, name) < math.inf)
        yield from (
            (name, "be at least 0 and below 1") for name in _BELOW_1.split() if not 0 <= getattr(self, name) < 1
        )

        full = RESNET_BLOCKS[self.backbone]
        if not 2 <= len(self.layer_blocks) <= 4 or any(a > b for a, b in zip(self.layer_blocks, full, strict=False)):
            yield "blocks", f"give 2 to 4 counts, none above {list(full)}"
        if len(self.lambdas) != 6 or not any(self.lambdas):
            yield "lambdas", "be six weights, not all 0"
        if self.channels != 64 and self.weights == "imagenet" and not self.init:
            yield "channels", "be 64 unless weights is random"
        if self.channel_exchange + self.grey > 1:
            yield "grey", "be at most 1 - channel_exchange"
        if self.drop_source and self.instances < 2:
            yield "instances", "be at least 2 with drop_source"


_RANGES = {
    "height width": (16, 2048),
    "identities": (2, math.inf),
    "trial instances channels embedding agent_channels gem_p blocks": (1, math.inf),
    "epochs steps_per_epoch milestones save_every validate_every": (1, math.inf),
    "stripes noise actor_anchor actor_lr critic_lr margin lambdas": (0, math.inf),
    "backbone_rate weight_decay warmup_epochs": (0, math.inf),
    "mirror channel_exchange grey erase brightness contrast invert fixed_ratio": (0, 1),
    "n_d": (0, 5),
    "bases": (1, 9),
    "stem_bases": (1, 49),
    "seed": (0, 2**63 - 1),
}
_POSITIVE = "lr beta_alpha"
_BELOW_1 = "validation smoothing momentum average"

NETWORK_SETTINGS = (
    *("backbone", "blocks", "channels", "last_stride", "n_d", "bases", "stem_bases", "norm"),
    *("stripes", "gem_p", "embedding"),
)
# These do not change what is being trained, so a resumed run may set them anew.
RUNNING_SETTINGS = (
    *("data", "device", "graph", "store", "save_every", "validate_every", "test_flip", "score_untrained", "report"),
)


def config_from_json(settings: dict[str, Any]) -> Config:
    """The settings stored in a model or a checkpoint."""
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in settings.items()}
    return Config(**values)


def refuse_other_settings(run: Path, before: Config, now: Config) -> None:
    old, new = asdict(before), asdict(now)
    # Under the step schedule a longer run passes through the shorter one's every state, so it may be extended.
    free = (*RUNNING_SETTINGS, "epochs") if now.schedule == "step" and now.epochs > before.epochs else RUNNING_SETTINGS
    if changed := [
        f"{name} was {old[name]} and is now {new[name]}" for name in old if name not in free and old[name] != new[name]
    ]:
        raise UserError(f"cannot resume {run} with other settings: {'; '.join(changed)}")
