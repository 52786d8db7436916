"""RGB-infrared person re-identification with the MID method."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mid_fast import ops
    from mid_fast.model.layers import MACDConv2d
    from mid_fast.serving.encoder import Encoder
    from mid_fast.serving.gallery import Gallery

__all__ = ["Encoder", "Gallery", "MACDConv2d", "ops"]

_HOMES = {
    "Gallery": "mid_fast.serving.gallery",
    "Encoder": "mid_fast.serving.encoder",
    "MACDConv2d": "mid_fast.model.layers",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and a mistyped setting answer without importing torch.
    if name == "ops":
        return import_module("mid_fast.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'mid_fast' has no attribute {name!r}")
