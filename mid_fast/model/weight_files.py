"""Finding a backbone's weights in a file that another program saved."""

import logging
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mid_fast.runtime.errors import UserError, some

log = logging.getLogger(__name__)

Shapes = dict[str, torch.Size]

# Where the code of AGW, and of the many methods built on it, keeps its ResNets: a stream for each modality, and the
# shared layers. Each is often a whole ResNet, of which only a part was trained.
_STREAMS, _SHARED = ("visible_module.visible.", "thermal_module.thermal."), "base_resnet.base."
_NUMPY = [
    *("numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
]


class _Skipped:
    """Takes the place of NumPy's objects, such as a saved score, so that reading a file runs none of NumPy's code."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _tensors(saved: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """All that a checkpoint holds, however it is nested, under dotted names."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        yield from [(f"{prefix}{key}", value)] if torch.is_tensor(value) else _tensors(value, f"{prefix}{key}.")


def _read(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # safetensors' header follows its length
                return load_file(path)
        with torch.serialization.safe_globals([(_Skipped, name) for name in _NUMPY]):
            return dict(_tensors(torch.load(path, "cpu", weights_only=True)))
    except pickle.UnpicklingError:
        if not zipfile.is_zipfile(path):
            raise UserError(
                f"weights: cannot read {path}. If it is in torch's format from before 1.6, which cannot be read "
                "safely, and you trust it, save it again: torch.save(torch.load(FILE, weights_only=False), FILE)"
            ) from None
        raise UserError(
            f"weights: {path} is not a file of tensors alone, and any other object in it could run code. "
            "Save just the weights: torch.save(model.state_dict(), FILE)"
        ) from None
    except (SafetensorError, OSError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise UserError(f"weights: cannot read {path} as a safetensors or a .pth file: {error}") from None


def _places(saved: dict[str, Tensor], wanted: Shapes) -> dict[str, dict[str, list[str]]]:
    """Under each prefix that may hold the backbone: where each wanted tensor would be, once or for each stream."""

    def prefixes(ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in saved if f".{name}".endswith(f".{ending}")]

    def in_two_streams(prefix: str, name: str) -> list[str]:
        shared = name.startswith("layer") and prefix + _SHARED + name in saved
        return [prefix + part + name for part in ([_SHARED] if shared else _STREAMS)]

    first = next(iter(wanted))
    if found := prefixes(_STREAMS[0] + first):
        return {prefix: {name: in_two_streams(prefix, name) for name in wanted} for prefix in found}
    return {prefix: {name: [prefix + name] for name in wanted} for prefix in prefixes(first) or [""]}


def _layers(names: Iterable[str], prefix: str) -> str:
    """The top-level layers that those tensors belong to, for a message."""
    stream = "|".join(map(re.escape, (*_STREAMS, _SHARED)))
    found = (re.match(rf"({stream})?[^.]*", name.removeprefix(prefix)) for name in names)
    return some(dict.fromkeys(match[0] for match in found if match), 30)


def read_weights(path: Path, wanted: Shapes, backbone: str) -> dict[str, Tensor]:
    """The `wanted` tensors, under whichever prefix has them all, such as `module.` or `state_dict.backbone.`.

    Each gains a first dimension: of 2 where the file has a visible and an infrared stream, and otherwise of 1.
    """
    saved = _read(path)
    if "network.classifiers" in saved:
        raise UserError(f"weights: {path} is one of mid_fast's own models. To start from it, give its run as --init")
    places = _places(saved, wanted)
    lacking = {
        prefix: [key for name in wanted for key in keys[name] if key not in saved or saved[key].shape != wanted[name]]
        for prefix, keys in places.items()
    }
    whole = [prefix for prefix in places if not lacking[prefix]]
    if not whole:
        first = min(lacking.values(), key=len)[0]
        raise UserError(f"weights: {path} is not a {backbone}: {first} is missing or misshapen")
    if len(whole) > 1:
        raise UserError(
            f"weights: {path} holds a {backbone} under both {whole[0]!r} and {whole[1]!r}. Save the trained layers "
            f"under one prefix or, if these are two modalities' streams, under {_STREAMS[0]!r} and {_STREAMS[1]!r}"
        )

    prefix, keys = whole[0], places[whole[0]]
    taken = dict.fromkeys(key for name in wanted for key in keys[name])
    left = [name for name in saved if name not in taken and not name.endswith("num_batches_tracked")]
    log.info("Loaded %d tensors from %s: %s.", len(taken), path, _layers(taken, prefix))
    log.info("Not loaded: %s.", f"{len(left)} tensors of {_layers(left, prefix)}" if left else "none")
    return {name: torch.stack([saved[key] for key in keys[name]]).float() for name in wanted}
