"""`model.safetensors`: the weights, with what is needed to rebuild them and to know what they have seen."""

import copy
import hashlib
import os
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mid_fast.data.provenance import Record
from mid_fast.model.network import Network
from mid_fast.runtime import tensorfile
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.run_folder import MODEL_FILE
from mid_fast.settings.config import Config, config_from_json

Calibration = dict[str, Any]  # plain JSON, from which evaluation/calibration.py computes thresholds

_HEADER = "epoch", "trained_on", "calibration", "adapted_to"


@dataclass(frozen=True)
class SavedModel:
    """The `tensors` lie under `network.`, `descriptor.` and `agent.`, and adapted norms under a modality's name."""

    config: Config
    tensors: dict[str, Tensor]
    epoch: float
    trained_on: list[Record]  # a fine-tuned model keeps its parents' too
    calibration: Calibration = field(default_factory=dict)
    adapted_to: str = ""  # the images that its statistics are of, as `provenance.packed` gives them

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> "SavedModel":
        """`run` is a run folder or its model file."""
        path = Path(run).expanduser()
        path = path if path.is_file() else path / MODEL_FILE
        tensors, header = tensorfile.load(path, "model")
        model = cls(
            config_from_json(header["config"]), tensors, **{name: header[name] for name in _HEADER if name in header}
        )
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):  # a sum needs no mask of its own
            raise UserError(f"{path} is damaged: some of its weights are not finite")
        return model

    def save(self, run: Path) -> None:
        """`run` is a folder, or else the model file itself."""
        header = {"config": asdict(self.config)} | {name: getattr(self, name) for name in _HEADER}
        tensorfile.save(run if run.is_file() else run / MODEL_FILE, "model", self.tensors, header)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of its input."""
        return self.config.size

    @property
    def dimensions(self) -> int:
        """The length of its embeddings."""
        return len(self.descriptor["down"]) if self.descriptor else (self.config.stripes + 1) * self.config.embedding

    @property
    def descriptor(self) -> dict[str, Tensor]:
        """The tensors of its `Descriptor`. With none, it embeds by its head."""
        return self.part("descriptor")

    def with_descriptor(self, tensors: dict[str, Tensor]) -> "SavedModel":
        """This model, with that descriptor in place of its own."""
        others = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("descriptor.")}
        return replace(self, tensors=others | {f"descriptor.{name}": tensor for name, tensor in tensors.items()})

    @property
    def trial(self) -> int:
        """The split of RegDB that it trained on, if it trained on RegDB."""
        return self.config.trial

    @property
    def test_flip(self) -> bool:
        """Whether its run was scored with mirror images too."""
        return self.config.test_flip

    def part(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under that prefix, without it."""
        return tensorfile.under(self.tensors, prefix)

    @cached_property
    def network(self) -> Network:
        """In eval mode, on the CPU. It is built around the stored tensors, with none of its own to initialise."""
        state = {name: tensor.cpu() for name, tensor in self.part("network").items()}
        # timm makes its own weights regardless, which must not move the caller's random numbers.
        with torch.random.fork_rng(devices=[]) if self.config.timm_name else torch.device("meta"):
            network = Network(self.config, state["classifiers"].shape[2])
        network.load_state_dict(state, assign=True)
        return network.eval()

    def network_for(self, modality: str) -> Network:
        """`network`, with the statistics that adaptation gave that modality, if any."""
        if not (statistics := self.part(modality)):
            return self.network
        network = copy.deepcopy(self.network)
        network.load_state_dict(statistics, strict=False)
        return network

    @cached_property
    def digest(self) -> str:
        """Equal for models that give equal embeddings."""
        digest = hashlib.sha256(repr((self.config.size, self.config.last_stride, self.config.gem_p)).encode())
        for _, tensor in sorted(item for item in self.tensors.items() if not item[0].startswith("agent.")):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()
