"""Models, checkpoints and indexes of version 1: safetensors files with a JSON header. Nothing is ever unpickled."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import replacing

FORMAT_VERSIONS = {"model": 4, "checkpoint": 4, "index": 1}
# One metadata key: safetensors writes several in a random order, and equal runs should give equal bytes.
_KEY = "mid_fast"


def save(path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Writes the current version of that kind of file, whole or not at all."""
    metadata = {_KEY: json.dumps({"kind": kind, "format_version": FORMAT_VERSIONS[kind], **header})}
    with replacing(path) as scratch:
        try:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def load(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header. Another kind of file, or a newer version, is refused."""
    if not path.is_file():
        raise UserError(f"there is no {kind} at {path}")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
            if header.get("kind") != kind:
                raise UserError(f"{path} is not a mid_fast {kind}")
            if header["format_version"] > FORMAT_VERSIONS[kind]:
                raise UserError(f"{path} has format version {header['format_version']}; upgrade mid_fast to open it")
            return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a mid_fast {kind}: {error}") from None


def under(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors under that prefix, without it."""
    return {k.removeprefix(f"{prefix}."): v for k, v in tensors.items() if k.startswith(f"{prefix}.")}
