"""Every training setting, grouped by what it configures. The defaults are the paper's for SYSU-MM01.

These docstrings are the text of `--help` and of docs/settings.md, where a class's is its heading.
"""

import re
from dataclasses import dataclass
from typing import Literal

from mid_fast.settings.bounds import BELOW_ONE, POSITIVE, SHARE, at_least, between, setting

RESNET_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def is_hub_name(weights: str) -> bool:
    """Whether that has the form `owner/model`, and is not a file's name."""
    is_file = weights.endswith((".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar"))
    return not is_file and re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) is not None


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    data: str | None = None
    """A dataset's folder, whose layout says which it is; a CSV file; or `synthetic` for generated figures."""
    trial: int = setting(1, at_least(1))
    """Which of RegDB's splits."""
    validation: float = setting(0.0, BELOW_ONE)
    """Share of the training identities to hold out. The run is then scored on them and never reads the test set."""
    height: int = setting(288, between(16, 2048))
    """Input height in pixels."""
    width: int = setting(144, between(16, 2048))
    """Input width in pixels."""
    identities: int = setting(8, at_least(2))
    """P, the identities in a batch."""
    instances: int = setting(4, at_least(1))
    """K, the images of each identity and modality in a batch."""

    @property
    def size(self) -> tuple[int, int]:
        """The input's height and width."""
        return self.height, self.width


@dataclass(frozen=True)
class AugmentationSettings:
    """Augmentation"""

    pad: int = setting(10, at_least(0))
    """Largest shift of the random crop, in pixels."""
    mirror: float = setting(0.5, SHARE)
    """Chance of a horizontal flip."""
    channel_exchange: float = setting(0.0, SHARE)
    """Chance that one of a visible image's channels replaces the other two."""
    grey: float = setting(0.0, SHARE)
    """Chance that a visible image turns grey."""
    erase: float = setting(0.0, SHARE)
    """Chance of erasing a random box."""
    brightness: float = setting(0.0, SHARE)
    """Largest relative change of brightness."""
    contrast: float = setting(0.0, SHARE)
    """Largest relative change of contrast."""
    invert: float | Literal["auto"] = setting(0.0, SHARE)
    """Chance that an infrared image is inverted. `auto` is 0.5 if the training images look thermal, and else 0."""


@dataclass(frozen=True)
class NetworkSettings:
    """Network"""

    backbone: str = "resnet50"
    """`resnet18`, `resnet50`, or `timm/NAME` for one of timm's CNNs."""
    blocks: tuple[int, ...] | None = setting(None, at_least(1))
    """How many residual blocks to keep in each of the first 2 to 4 layers; null keeps all.

    A timm backbone keeps as many layers as there are counts, each of them whole.
    """
    channels: int = setting(64, at_least(1))
    """Width of a built-in ResNet's stem. Pretrained weights need 64."""
    weights: str = "imagenet"
    """`imagenet` (downloaded), `random`, a name on the Hugging Face hub, or a safetensors or .pth file."""
    init: str | None = None
    """A run to fine-tune, in place of `weights`. Its network settings are the defaults, and its head may be changed."""
    last_stride: Literal[1, 2] = 1
    """Stride of layer4."""
    n_d: int = setting(3, between(0, 5))
    """How many of the five stages (stem, layer1 to layer4) are decomposed, of those that `blocks` keeps."""
    bases: int = setting(9, between(1, 9))
    """Bases of a decomposed 3×3 convolution."""
    stem_bases: int = setting(49, between(1, 49))
    """Bases of a larger one, such as the 7×7 stem. 49 gives a filter of any size one for each tap."""
    norm: Literal["own", "shared"] = "own"
    """Whether each modality has its own batch norm in the decomposed stages."""
    stripes: int = setting(6, at_least(0))
    """Horizontal parts, pooled beside the whole map."""
    gem_p: float = setting(3.0, at_least(1))
    """Exponent of the generalised-mean pooling."""
    embedding: int = setting(256, at_least(1))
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
    holdout: float = setting(0.2, BELOW_ONE)
    """Share of the training identities, up to 64, that is kept from the network to choose any other descriptor."""
    blend: float = setting(0.0, SHARE)
    """Share of the starting weights in the backbone that `layers` reads."""


@dataclass(frozen=True)
class MixupSettings:
    """Mixup and the agent"""

    mixup: Literal["agent", "fixed", "beta", "none"] = "agent"
    """Where the mixing ratios come from."""
    regions: int = setting(6, at_least(1))
    """G, the horizontal regions that are mixed separately."""
    fixed_ratio: float = setting(0.5, SHARE)
    """The visible share under fixed mixup."""
    beta_alpha: float = setting(1.0, POSITIVE)
    """α of Beta mixup."""
    noise: float = setting(1.0, at_least(0))
    """Standard deviation of the exploration noise on the actor's logits."""
    reward_per: Literal["pair", "batch"] = "pair"
    """Whether the critic learns each pair's share of the reward, or the batch's mean."""
    drop_source: bool = False
    """Leave out of each query's reward the gallery image that its mixed image contains."""
    reward_margin: bool = False
    """Handicap the matches, so that the reward survives a batch that is ranked perfectly."""
    hold_actor: bool = False
    """Leave the actor as it is in a step whose rewards are all zero."""
    actor_anchor: float = setting(0.0, at_least(0))
    """Weight of a pull on the actor's logits towards an even mix."""
    actor_lr: float = setting(1e-4, at_least(0))
    """The actor's Adam rate."""
    critic_lr: float = setting(1e-3, at_least(0))
    """The critic's Adam rate."""
    agent_pooling: Literal["global", "regional"] = "global"
    """Whether the agent sees the mean of the whole map (Eq. 2), or judges each region by that region's own mean."""
    agent_channels: int = setting(64, at_least(1))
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
    margin: float = setting(0.3, at_least(0))
    """ρ of Eq. 7."""
    smoothing: float = setting(0.1, BELOW_ONE)
    """ξ of Eq. 6."""
    lambdas: tuple[float, ...] = setting((1.0, 0.5, 0.5, 1.0, 1.0, 0.1), at_least(0))
    """λ1 to λ6 of Eq. 8."""
    extra_losses: tuple[str, ...] = ()
    """The names of the `losses` given to `Trainer`. A run records them, so that its config.yaml cannot drop them."""


@dataclass(frozen=True)
class OptimiserSettings:
    """Optimiser"""

    epochs: int = setting(100, at_least(0))
    """Length of the run. With 0, a descriptor is fitted to the starting weights."""
    steps_per_epoch: int | None = setting(None, at_least(1))
    """null is the larger modality's image count over P·K, rounded down, plus 1."""
    least_images: int = setting(1, at_least(1))
    """For that count, an identity has at least this many images. It lengthens a run on many people with few images."""
    optimiser: Literal["sgd", "adamw"] = "sgd"
    """The network's. Choosing `adamw` also takes the `lr` and `weight_decay` of that override, unless you give them."""
    lr: float = setting(0.02, POSITIVE)
    """The rate of the head, and of any extra loss's weights."""
    backbone_rate: float = setting(0.1, at_least(0))
    """The backbone's rate, as a multiple of `lr`."""
    momentum: float = setting(0.9, BELOW_ONE)
    """SGD's Nesterov momentum, or AdamW's β1."""
    weight_decay: float = setting(5e-4, at_least(0))
    """Applied to the whole network but the bases."""
    clip_grad: float = setting(0.0, at_least(0))
    """Gradient clipping: the largest L2 norm of the network's whole gradient; 0 is off."""
    warmup_epochs: float = setting(10.0, at_least(0))
    """Length of the linear warm-up."""
    schedule: Literal["step", "cosine"] = "step"
    """`step` divides the rate by 10 after each milestone; `cosine` takes it to 0 at the last epoch."""
    milestones: tuple[int, ...] = setting((20, 45), at_least(1))
    """Epochs after which the step schedule decays."""
    average: float = setting(0.0, BELOW_ONE)
    """Decay per step of a moving average of the weights, which is then the saved model; 0 is off."""
    seed: int = setting(0, between(0, 2**63 - 1))
    """Seeds the initial weights and every draw."""


@dataclass(frozen=True)
class RunningSettings:
    """Running"""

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
    save_every: int = setting(1, at_least(1))
    """Epochs between checkpoints. One is also saved every ten minutes."""
    validate_every: int = setting(1, at_least(1))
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
