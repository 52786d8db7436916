"""An export's folder: an ONNX file for each modality, with what an encoder needs to know in its metadata."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from mid_fast.data.provenance import Record
from mid_fast.model.saved import Calibration
from mid_fast.runtime.errors import UserError, needs
from mid_fast.settings.modality import MODALITIES

FORMAT_VERSION = 1
INPUT, OUTPUT = "pixels", "embedding"

Embedder = Callable[[np.ndarray], np.ndarray]  # (N, H, W, 3) uint8 → (N, D) float32 of unit length


def export_file(folder: Path, modality: str) -> Path:
    """Where that modality's network lies."""
    return folder / f"{modality}.onnx"


def _session(model: bytes | Path) -> Any:
    with needs("export", "running an export"):
        import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Between calls its threads would spin, on the cores that the other modality's session and the decoders need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@dataclass(frozen=True)
class Export:
    """The fields but `sessions` are those of the `SavedModel` that it was made from."""

    sessions: dict[str, Any]  # ONNX Runtime's, by modality
    precision: str
    digest: str
    size: tuple[int, int]
    dimensions: int
    epoch: float
    trial: int
    trained_on: list[Record]
    adapted_to: str
    calibration: Calibration
    test_flip: bool

    @classmethod
    def open(cls, folder: Path) -> "Export":
        """A folder may hold one modality's file alone."""
        paths = {modality: path for modality in MODALITIES if (path := export_file(folder, modality)).exists()}
        first, *others = (cls._from_file(path, modality) for modality, path in paths.items())
        for other in others:
            if other.digest != first.digest:
                raise UserError(f"the files in {folder} are exports of different models")
            first.sessions.update(other.sessions)
        return first

    @classmethod
    def _from_file(cls, path: Path, modality: str) -> "Export":
        try:
            session = _session(path)
        except UserError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise UserError(f"{path} is damaged, or is not an ONNX model: {error}") from None
        metadata = session.get_modelmeta().custom_metadata_map
        if "mid_fast" not in metadata:
            raise UserError(f"{path} does not describe its model; export the model again with this version")
        if metadata["modality"] != modality:
            raise UserError(f"{path} holds the {metadata['modality']} network; give it its own name back")
        details = json.loads(metadata["mid_fast"])
        if (version := details.pop("format_version")) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; upgrade mid_fast to open it")
        details["test_flip"] = metadata.get("test_flip") == "true"
        size, dimensions = (int(metadata["height"]), int(metadata["width"])), int(metadata["dimensions"])
        return cls({modality: session}, metadata["precision"], metadata["model"], size, dimensions, **details)

    def running(self, models: dict[str, bytes]) -> "Export":
        """This export, with those ONNX models as its networks."""
        return replace(self, sessions={modality: _session(model) for modality, model in models.items()})

    def metadata(self, modality: str) -> dict[str, str]:
        """What that modality's file says of itself."""
        details = {name: getattr(self, name) for name in ("epoch", "trial", "trained_on", "adapted_to", "calibration")}
        return {
            "modality": modality,
            "model": self.digest,
            "precision": self.precision,
            "height": str(self.size[0]),
            "width": str(self.size[1]),
            "dimensions": str(self.dimensions),
            "test_flip": json.dumps(self.test_flip),
            "mid_fast": json.dumps({"format_version": FORMAT_VERSION, **details}),
        }

    def embedder(self, modality: str) -> Embedder:
        """That modality's network. If its file is absent, the error comes only when it is used."""

        def absent(pixels: np.ndarray) -> NoReturn:
            raise UserError(f"the export has no {export_file(Path(), modality)}")

        session = self.sessions.get(modality)
        return absent if session is None else lambda pixels: session.run(None, {INPUT: pixels})[0]
