"""RGB-infrared person re-identification with the MID method."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mid_fast import metrics, ops
    from mid_fast.data.batches import Batches, ImageBatch
    from mid_fast.experiments.own_model import score
    from mid_fast.gallery.gallery import Gallery
    from mid_fast.inference.encoder import Encoder
    from mid_fast.model.decomposition import decompose, use_modality
    from mid_fast.model.layers import MACDConv2d
    from mid_fast.reporting.figures.comparison import plot_cmc
    from mid_fast.runtime.errors import UserError
    from mid_fast.training.extra_losses import Batch
    from mid_fast.training.trainer import Trainer

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Batches",
    "Encoder",
    "Gallery",
    "ImageBatch",
    "MACDConv2d",
    "Trainer",
    "UserError",
    "decompose",
    "metrics",
    "ops",
    "plot_cmc",
    "score",
    "use_modality",
]

_MODULES = ("metrics", "ops")
_HOMES = {
    "Batch": "mid_fast.training.extra_losses",
    "Batches": "mid_fast.data.batches",
    "Encoder": "mid_fast.inference.encoder",
    "Gallery": "mid_fast.gallery.gallery",
    "ImageBatch": "mid_fast.data.batches",
    "MACDConv2d": "mid_fast.model.layers",
    "Trainer": "mid_fast.training.trainer",
    "UserError": "mid_fast.runtime.errors",
    "decompose": "mid_fast.model.decomposition",
    "plot_cmc": "mid_fast.reporting.figures.comparison",
    "score": "mid_fast.experiments.own_model",
    "use_modality": "mid_fast.model.decomposition",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and a mistyped setting answer without importing torch.
    if name in _MODULES:
        return import_module(f"mid_fast.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'mid_fast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
