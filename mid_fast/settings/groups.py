"""Every training setting, grouped by what it configures. The defaults are the paper's for SYSU-MM01.

These docstrings are the text of `--help` and of docs/settings.md, where a class's is its heading.
"""

import re
from dataclasses import dataclass
from typing import Literal

from mid_fast.settings.types import (
    Bases,
    BelowOne,
    Count,
    FromOne,
    FromTwo,
    FromZero,
    NonNegative,
    Pixels,
    Positive,
    Share,
    Stages,
    StemBases,
)

RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def is_hub_name(weights: str) -> bool:
    """Whether that has the form `owner/model`, and is not a file's name."""
    is_file = weights.endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar"))
    return not is_file and re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) is not None


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    data: str | None = None
    """A dataset's folder, whose layout says which it is; a CSV file; or `synthetic` for generated people."""
    trial: Count = 1
    """Which of RegDB's splits."""
    validation: BelowOne = 0.0
    """Share of the training identities to hold out. The run is then scored on them and never reads the test set."""
    height: Pixels = 288
    """Input height in pixels."""
    width: Pixels = 144
    """Input width in pixels."""
    identities: FromTwo = 8
    """P, the identities in a batch."""
    instances: Count = 4
    """K, the images of each identity and modality in a batch."""

    @property
    def size(self) -> tuple[int, int]:
        """The input's height and width."""
        return self.height, self.width


@dataclass(frozen=True)
class AugmentationSettings:
    """Augmentation"""

    pad: FromZero = 10
    """Largest shift of the random crop, in pixels."""
    mirror: Share = 0.5
    """Probability of a horizontal flip."""
    channel_exchange: Share = 0.0
    """Probability that one of a visible image's channels replaces the other two."""
    grey: Share = 0.0
    """Probability that a visible image turns grey."""
    erase: Share = 0.0
    """Probability of erasing a random box."""
    brightness: Share = 0.0
    """Largest relative change of brightness."""
    contrast: Share = 0.0
    """Largest relative change of contrast."""
    invert: Share | Literal["auto"] = 0.0
    """Probability that an infrared image is inverted. `auto` is 0.5 if the training images look thermal, and else 0."""


@dataclass(frozen=True)
class NetworkSettings:
    """Network"""

    backbone: str = "resnet50"
    """`resnet18`, `resnet50`, or `timm/NAME` for one of timm's CNNs."""
    blocks: tuple[Count, ...] | None = None
    """How many residual blocks to keep in each of the first 2 to 4 layers; null keeps all.

    A timm backbone keeps as many layers as there are counts, each of them whole.
    """
    channels: Count = 64
    """Width of a built-in ResNet's stem. Pretrained weights need 64."""
    weights: str = "imagenet"
    """`imagenet` (downloaded), `random`, a name on the Hugging Face hub, or a safetensors or .pth file."""
    init: str | None = None
    """A run to fine-tune, in place of `weights`. Its network settings are the defaults, and its head may be changed."""
    last_stride: Literal[1, 2] = 1
    """Stride of layer4."""
    n_d: Stages = 3
    """How many of the five stages (stem, layer1 to layer4) are decomposed, of those that `blocks` keeps."""
    bases: Bases = 9
    """Bases of a decomposed 3×3 convolution."""
    stem_bases: StemBases = 49
    """Bases of a larger one, such as the stem. The default, 49, gives a k×k filter k² bases, whatever k is."""
    norm: Literal["own", "shared"] = "own"
    """Whether each modality has its own batch norm in the decomposed stages."""
    stripes: FromZero = 6
    """Horizontal parts, pooled beside the whole map."""
    gem_p: FromOne = 3.0
    """Exponent of the generalised-mean pooling."""
    embedding: Count = 256
    """Features of each part."""

    @property
    def timm_name(self) -> str:
        """The backbone's name in timm; empty for a built-in ResNet."""
        return self.backbone.removeprefix("timm/") if self.backbone.startswith("timm/") else ""

    def bases_for(self, taps: int) -> int:
        """The number of bases of a decomposed filter with that many taps."""
        if taps <= NetworkSettings.bases:
            return min(self.bases, taps)
        return taps if self.stem_bases == NetworkSettings.stem_bases else min(self.stem_bases, taps)

    @property
    def layer_blocks(self) -> tuple[int, ...]:
        """The number of blocks in each of a ResNet's layers."""
        return RESNET_BLOCKS[self.backbone] if self.blocks is None else self.blocks


@dataclass(frozen=True)
class DescriptorSettings:
    """Descriptor"""

    descriptor: Literal["head", "layers", "auto"] = "head"
    """The paper's `head`, stripes of all `layers` under a fitted metric, or the better on held-out identities."""
    holdout: BelowOne = 0.2
    """Share of the training identities, up to 64, that is held out to choose the descriptor, unless it is `head`."""
    blend: Share = 0.0
    """Weight interpolation (WiSE-FT): the share of the starting weights in the backbone that `layers` reads."""


@dataclass(frozen=True)
class MixupSettings:
    """Mixup and the agent"""

    mixup: Literal["agent", "fixed", "beta", "none"] = "agent"
    """Where the mixing ratios come from."""
    regions: Count = 6
    """G, the horizontal regions that are mixed separately."""
    fixed_ratio: Share = 0.5
    """The visible share under fixed mixup."""
    beta_alpha: Positive = 1.0
    """α of Beta mixup."""
    noise: NonNegative = 1.0
    """Standard deviation of the exploration noise on the actor's logits."""
    reward_per: Literal["pair", "batch"] = "pair"
    """Whether the critic learns each pair's share of the reward, or the batch's mean."""
    drop_source: bool = False
    """Leave out of each query's reward the gallery image that its mixed image contains."""
    reward_margin: bool = False
    """Subtract a margin from true matches' scores, so that a perfectly ranked batch still gives a reward."""
    hold_actor: bool = False
    """Leave the actor as it is in a step whose rewards are all zero."""
    actor_anchor: NonNegative = 0.0
    """Weight of a pull on the actor's logits towards an even mix."""
    actor_lr: NonNegative = 1e-4
    """The actor's Adam learning rate."""
    critic_lr: NonNegative = 1e-3
    """The critic's Adam learning rate."""
    agent_pooling: Literal["global", "regional"] = "global"
    """Whether the agent sees the mean of the whole map (Eq. 2), or judges each region by that region's own mean."""
    agent_channels: Count = 64
    """Width of the actor and the critic."""


@dataclass(frozen=True)
class LossSettings:
    """Losses"""

    triplet: Literal["centre", "batch_hard"] = "centre"
    """Eq. 7, or the baseline's batch-hard triplet loss."""
    triplet_reduction: Literal["mean", "sum"] = "mean"
    """How the triplet loss is reduced over anchors."""
    triplet_normalise: bool = False
    """Scale features to unit length before the triplet loss."""
    margin: NonNegative = 0.3
    """ρ of Eq. 7."""
    smoothing: BelowOne = 0.1
    """ξ of Eq. 6."""
    lambdas: tuple[NonNegative, ...] = (1.0, 0.5, 0.5, 1.0, 1.0, 0.1)
    """λ1 to λ6 of Eq. 8."""
    extra_losses: tuple[str, ...] = ()
    """The names of the `losses` given to `Trainer`. A run records them, so that its config.yaml cannot drop them."""


@dataclass(frozen=True)
class OptimiserSettings:
    """Optimiser"""

    epochs: FromZero = 100
    """Length of the run. With 0, a descriptor is fitted to the starting weights."""
    steps_per_epoch: Count | None = None
    """null is the larger modality's image count over P·K, rounded down, plus 1."""
    least_images: Count = 1
    """For that count, an identity has at least this many images. It lengthens a run on many people with few images."""
    optimiser: Literal["sgd", "adamw"] = "sgd"
    """The network's. Choosing `adamw` also takes the `lr` and `weight_decay` of that override, unless you give them."""
    lr: Positive = 0.02
    """The learning rate of the head, and of any extra loss's weights."""
    backbone_rate: NonNegative = 0.1
    """The backbone's learning rate, as a multiple of `lr`."""
    momentum: BelowOne = 0.9
    """SGD's Nesterov momentum, or AdamW's β1."""
    weight_decay: NonNegative = 5e-4
    """Applied to the whole network but the bases."""
    clip_grad: NonNegative = 0.0
    """Gradient clipping: the largest L2 norm of the network's whole gradient; 0 is off."""
    warmup_epochs: NonNegative = 10.0
    """Length of the linear warm-up."""
    schedule: Literal["step", "cosine"] = "step"
    """`step` divides the learning rate by 10 after each milestone; `cosine` takes it to 0 at the last epoch."""
    milestones: tuple[Count, ...] = (20, 45)
    """Epochs after which the step schedule decays."""
    average: BelowOne = 0.0
    """EMA decay per step. The exponential moving average of the weights is then the saved model; 0 is off."""
    seed: FromZero = 0
    """Seeds the initial weights and every draw."""


@dataclass(frozen=True)
class RunningSettings:
    """Running"""

    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the activations; `auto` is mixed precision where the hardware has it."""
    kernels: Literal["auto", "custom", "library"] = "auto"
    """`custom` is our Triton kernels, `library` is cuDNN and torch, and `auto` autotunes between them."""
    graph: bool = True
    """Replay the step as a CUDA graph."""
    store: Literal["auto", "device", "disk"] = "auto"
    """Where a GPU run keeps the decoded images; `auto` is the GPU when they fit."""
    save_every: Count = 1
    """Epochs between checkpoints. One is also saved every ten minutes."""
    validate_every: Count = 1
    """Epochs between scores of the validation split."""
    test_flip: bool = False
    """Score with the mean of each image's embedding and its mirror's."""
    score_untrained: bool = False
    """Also score the network before training, as `--init` always does."""
    report: bool = True
    """Write report.html at the end."""


GROUPS = (
    DataSettings,
    AugmentationSettings,
    NetworkSettings,
    DescriptorSettings,
    MixupSettings,
    LossSettings,
    OptimiserSettings,
    RunningSettings,
)
