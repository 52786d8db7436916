"""A model's norms, estimated again for each modality from a site's unlabelled crops."""

import copy
import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mid_fast.data.crops import Crop
from mid_fast.data.provenance import packed, unpacked
from mid_fast.inference.parts import pooled_parts
from mid_fast.model.decomposition import OwnNorms
from mid_fast.model.descriptor import Tensors, part_names, standardisation
from mid_fast.model.eager import Eager
from mid_fast.model.layers import ConvNorm
from mid_fast.model.network import Network, normalised_images
from mid_fast.model.saved import SavedModel
from mid_fast.ops.common import exact_float32
from mid_fast.runtime.errors import UserError
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)

_LEAST_IMAGES, MOST_IMAGES, _BATCH = 32, 2048, 64  # of each modality
# A site's few people are a noisy sample, so a norm that was already one modality's keeps this share of its trained
# statistics, as the head does of its variance. Replacing all of them gained less than half as much.
_KEPT = 0.5


def sample_crops(crops: Iterable[Crop]) -> dict[str, list[Crop]]:
    """A bounded, shuffled sample of each modality, in which every crop has the same chance."""
    rng, seen, kept = random.Random(0), dict.fromkeys(MODALITIES, 0), defaultdict[str, list[Crop]](list)
    for crop in crops:
        sample, seen[crop.modality] = kept[crop.modality], seen[crop.modality] + 1
        if len(sample) < MOST_IMAGES:
            sample.append(crop)
        elif (place := rng.randrange(seen[crop.modality])) < MOST_IMAGES:
            sample[place] = crop
    for sample in kept.values():
        rng.shuffle(sample)
    return kept


def _estimate(network: Network, modality: str, pixels: Sequence[np.ndarray]) -> None:
    """Sets the running statistics of the norms that are in training mode to their means over batches of `pixels`."""
    device, rows = network.classifiers.device, slice(m := MODALITIES.index(modality), m + 1)
    batches, backend = np.array_split(np.arange(len(pixels)), max(len(pixels) // _BATCH, 1)), Eager()
    norms: list[Any] = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)]
    for count, batch in enumerate(tqdm(batches, f"Adapting to {modality}", leave=False, disable=None), 1):
        images = torch.from_numpy(np.stack([pixels[index] for index in batch.tolist()])).to(device)
        for averaging in backend, *norms:
            averaging.momentum = 1 / count
        maps = network.backbone.early(normalised_images(images), rows, backend)
        network.features(maps, rows, backend)


def _is_one_modalitys(layer: nn.Module) -> bool:
    return isinstance(layer, OwnNorms) or (isinstance(layer, ConvNorm) and layer.own_norms)


@torch.no_grad()
def _statistics(
    trained: Network, modality: str, pixels: Sequence[np.ndarray], device: torch.device
) -> dict[str, Tensor]:
    """Every norm's statistics for that modality: first the backbone's, and then the head's on what that gives."""
    network = copy.deepcopy(trained).to(device)
    running = {name: buffer for name, buffer in network.named_buffers() if ".running" in name}
    with exact_float32(device):
        _estimate(network.train(), modality, pixels)
        own = tuple(f"{name}." for name, layer in network.named_modules() if _is_one_modalitys(layer))
        for name in (name for name in running if name.startswith(own)):
            running[name].lerp_(trained.get_buffer(name).to(device), _KEPT)
        network.backbone.eval()
        _estimate(network, modality, pixels)
    variance = "head.norm.running_var"
    running[variance].lerp_(trained.get_buffer(variance).to(device), _KEPT)
    return {f"{modality}.{name}": buffer.cpu() for name, buffer in running.items()}


def _descriptor(model: SavedModel, samples: dict[str, list[Crop]], device: torch.device) -> Tensors:
    """The model's, with each part standardised on these crops as the head's features are."""
    tensors = {name: tensor.clone() for name, tensor in model.descriptor.items()}
    for modality, crops in samples.items() if tensors else ():
        parts = pooled_parts(model, modality, (crop.pixels for crop in crops), part_names(tensors), device)
        for name, (mean, std) in zip(parts, map(standardisation, parts.values()), strict=True):
            row = MODALITIES.index(modality)
            tensors[f"{name}.mean"][row], trained = mean, tensors[f"{name}.std"][row]
            trained.copy_(std.square().lerp(trained.square(), _KEPT).sqrt())
    return tensors


def adapted(model: SavedModel, samples: dict[str, list[Crop]], device: torch.device) -> SavedModel:
    """A modality with too few `samples` keeps its statistics. The result has new embeddings, so no calibration."""
    enough = [modality for modality in MODALITIES if len(samples[modality]) >= _LEAST_IMAGES]
    counts = " and ".join(f"{len(samples[modality])} {modality}" for modality in MODALITIES)
    if not enough:
        raise UserError(f"adapting needs at least {_LEAST_IMAGES} images of a modality, and there are {counts}")
    log.info("Of %s images, adapting to the %s.", counts, " and the ".join(enough))

    tensors, digests = dict(model.tensors), [crop.digest for modality in enough for crop in samples[modality]]
    for modality in enough:
        tensors |= _statistics(model.network, modality, [crop.pixels for crop in samples[modality]], device)
    known = packed(np.union1d(unpacked(model.adapted_to), np.array(digests, np.uint64)))
    model = replace(model, tensors=tensors, adapted_to=known, calibration={})
    return model.with_descriptor(_descriptor(model, {modality: samples[modality] for modality in enough}, device))
