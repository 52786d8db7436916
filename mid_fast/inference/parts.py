"""A model's pooled parts for some images, from which its descriptor is fitted or adapted."""

from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np
import torch

from mid_fast.inference.encoder import batch_size, target_for
from mid_fast.inference.folded import FoldedNetwork
from mid_fast.model.descriptor import Tensors
from mid_fast.model.saved import SavedModel
from mid_fast.ops.common import exact_float32
from mid_fast.settings.modality import modality_index


@torch.no_grad()
def pooled_parts(
    model: SavedModel, modality: str, pixels: Iterable[np.ndarray], names: Collection[str], device: torch.device
) -> Tensors:
    """Each part of those `names` that the model has, as (n, S, C) on the CPU. `pixels` have the model's size."""
    with exact_float32(torch.device("cpu")):
        network = FoldedNetwork(model.network_for(modality), modality_index(modality), target_for(model, device), names)
    network, source, batches = network.to(device), iter(pixels), []
    with exact_float32(device):
        while images := list(islice(source, batch_size(model.size, device))):
            parts = network.parts(torch.from_numpy(np.stack(images)).to(device))
            batches.append({name: part.cpu() for name, part in parts.items()})
    return {name: torch.cat([batch.pop(name) for batch in batches]) for name in list(batches[0])}
