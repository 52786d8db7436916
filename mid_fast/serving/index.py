"""A gallery's embeddings, saved so that they need not be computed again."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from mid_fast import tensorfile
from mid_fast.data.images import load_many
from mid_fast.data.listing import images_below, report_passed_over
from mid_fast.data.store import file_stamp
from mid_fast.errors import UserError
from mid_fast.serving.encoder import Encoder


@dataclass
class Index:
    encoder: Encoder
    modality: str
    paths: list[str] = field(default_factory=list)  # absolute
    stamps: list[list[int]] = field(default_factory=list)  # each file's size and modification time when embedded
    embeddings: torch.Tensor = field(default_factory=lambda: torch.empty(0, 0))

    def add(self, source: Path) -> int:
        """Takes in a saved index, or a folder's new and changed images. Returns how many were embedded."""
        if source.is_dir():
            return self._add_folder(source.resolve())
        if not source.exists():
            raise UserError(f"there is no gallery folder or index at {source}")
        tensors, header = tensorfile.load(source, "index")
        if header["model"] != self.encoder.digest:
            raise UserError(f"the index {source} was made by another model; build a new one from its images")
        if header["modality"] != self.modality:
            raise UserError(f"the index {source} holds {header['modality']} images, not {self.modality}")
        paths = json.loads(tensors["paths"].numpy().tobytes())
        self._merge(paths, tensors["stamps"].tolist(), tensors["embeddings"])
        return 0

    def _add_folder(self, folder: Path) -> int:
        others: list[str] = []
        found = [f"{folder}/{path}" for path in images_below(folder, "", others)]
        report_passed_over(folder, others)
        if not found:
            raise UserError(f"the gallery {folder} has no images")
        known = dict(zip(self.paths, self.stamps, strict=True))
        new = {path: stamp for path in found if known.get(path) != (stamp := list(file_stamp(path)[:2]))}
        pixels = tqdm(load_many(new, self.encoder.size), "Embedding", len(new), leave=False, disable=None)
        self._merge(list(new), list(new.values()), torch.from_numpy(self.encoder.encode_pixels(pixels, self.modality)))
        return len(new)

    def _merge(self, paths: list[str], stamps: list[list[int]], embeddings: torch.Tensor) -> None:
        """A path that is already here keeps its place and takes the new embedding."""
        if not self.paths:
            self.paths, self.stamps, self.embeddings = paths, stamps, embeddings
        elif paths:
            rows = {path: row for row, path in enumerate(self.paths + paths)}
            kept, stamps = list(rows.values()), self.stamps + stamps
            self.paths, self.stamps = list(rows), [stamps[row] for row in kept]
            self.embeddings = torch.cat([self.embeddings, embeddings])
            if len(kept) < len(stamps):
                self.embeddings = self.embeddings[kept]

    def save(self, path: Path) -> None:
        # The paths are a tensor because safetensors limits its header to 100 MB.
        names = torch.frombuffer(bytearray(json.dumps(self.paths).encode()), dtype=torch.uint8)
        tensors = {"embeddings": self.embeddings, "paths": names, "stamps": torch.from_numpy(np.array(self.stamps))}
        tensorfile.save(path, "index", tensors, {"model": self.encoder.digest, "modality": self.modality})
