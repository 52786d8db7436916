"""Each GPU's kernel choices, kept in the user's cache."""

import functools
import hashlib
import json
from importlib.metadata import version
from pathlib import Path

import torch

from mid_fast.runtime.files import cache_folder, exclusive, read_text, write_json

Choice = int | str


@functools.cache
def fingerprint(device: torch.device) -> str:
    """Changes with anything that could change a choice: the GPU, the libraries and the kernels' source."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{gpu} {torch.__version__} {version('triton')}".encode())
    package = Path(__file__).parents[2]
    for folder in "ops", "fused", "model":
        for source in sorted((package / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _file(mode: str, device: torch.device) -> Path:
    return cache_folder("kernels") / f"{mode}-{fingerprint(device)}.json"


def _read(file: Path) -> dict[str, Choice]:
    return json.loads(read_text(file)) if file.exists() else {}


def recall(mode: str, device: torch.device, key: str) -> Choice | None:
    """What was chosen for `key` on such a GPU, if anything was."""
    return _read(_file(mode, device)).get(key)


def remember(mode: str, device: torch.device, key: str, choice: Choice) -> None:
    """Adds to whatever other processes have stored meanwhile."""
    file = _file(mode, device)
    with exclusive(file):
        write_json(file, _read(file) | {key: choice})
