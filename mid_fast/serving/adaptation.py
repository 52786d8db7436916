"""A model's norms, estimated again for each modality from a site's unlabelled crops."""

import copy
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mid_fast.data.appearance import check_stated, colourfulness, modality_of
from mid_fast.data.images import decode_each, digest, resized
from mid_fast.data.listing import image_files, is_sheet, report_passed_over
from mid_fast.data.provenance import packed, unpacked
from mid_fast.model.backends.eager import Eager
from mid_fast.model.decomposition import OwnNorms
from mid_fast.model.layers import ConvNorm
from mid_fast.model.network import Network, normalised_images
from mid_fast.model.saved import SavedModel
from mid_fast.ops.common import exact_float32
from mid_fast.runtime.errors import UserError, some
from mid_fast.serving.gallery import is_index
from mid_fast.serving.index_file import IndexFile
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)

_LEAST_IMAGES, _MOST_IMAGES, _BATCH = 32, 2048, 64  # of each modality
# A site's few people are a noisy sample, so a norm that was already one modality's keeps this share of its trained
# statistics, as the head does of its variance. Replacing all of them gained less than half as much.
_KEPT = 0.5

Crop = tuple[str, np.ndarray, int]  # its modality, pixels and digest


def _from_folder(source: Path, stated: str | None, size: tuple[int, int]) -> Iterator[Crop]:
    others: list[str] = []
    files = image_files(source, others)
    report_passed_over(source, others)
    files, seen = [file for file in files if not is_sheet(file)], []
    for file, decoded in zip(
        files, decode_each(files, lambda p: (colourfulness(p), resized(p, size), digest(p))), strict=True
    ):
        if isinstance(decoded, UserError):
            log.warning("Left out: %s", decoded)
            continue
        seen.append((file, str(Path(file).parent), decoded[0]))
        yield stated or modality_of(decoded[0]), *decoded[1:]
    if stated:
        check_stated(stated, str(source), seen)


def _from_index(path: Path, size: tuple[int, int]) -> Iterator[Crop]:
    """An index holds no pictures, so they are read again from where its entries came from."""
    with closing(IndexFile(path)) as index, index.reading():
        entries = list(index.everything().values())
    random.Random(0).shuffle(entries)
    taken, lost = dict.fromkeys(MODALITIES, 0), []
    for entry in entries:
        if taken[entry.modality] < _MOST_IMAGES:
            pictures = entry.pictures()
            taken[entry.modality] += len(pictures)
            lost += [entry.id] * (not pictures)
            yield from ((entry.modality, resized(picture, size), digest(picture)) for picture in pictures)
    if lost:
        log.warning("Left out %d entries of %s whose source has changed or gone: %s", len(lost), path, some(lost, 4))


def _sample(crops: Iterator[Crop]) -> dict[str, list[Crop]]:
    """A bounded, shuffled sample of each modality, in which every crop has the same chance."""
    rng, seen, kept = random.Random(0), dict.fromkeys(MODALITIES, 0), defaultdict[str, list[Crop]](list)
    for crop in tqdm(crops, "Reading", leave=False, disable=None, unit=" crops"):
        sample, seen[crop[0]] = kept[crop[0]], seen[crop[0]] + 1
        if len(sample) < _MOST_IMAGES:
            sample.append(crop)
        elif (place := rng.randrange(seen[crop[0]])) < _MOST_IMAGES:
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
        images = torch.from_numpy(np.stack([pixels[index] for index in batch])).to(device)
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


def adapted(model: SavedModel, sources: Sequence[Path], stated: str | None, device: torch.device) -> SavedModel:
    """`sources` are images, folders of them, or indexes. A modality with too few images keeps its statistics."""
    if missing := [source for source in sources if not source.exists()]:
        raise UserError(f"there is no folder, image or index at {some(missing)}")
    readers = (partial(_from_index, s) if is_index(s) else partial(_from_folder, s.resolve(), stated) for s in sources)
    samples = _sample(crop for read in readers for crop in read(model.config.size))
    enough = [modality for modality in MODALITIES if len(samples[modality]) >= _LEAST_IMAGES]
    counts = " and ".join(f"{len(samples[modality])} {modality}" for modality in MODALITIES)
    if not enough:
        raise UserError(f"adapting needs at least {_LEAST_IMAGES} images of a modality, and there are {counts}")
    log.info("Of %s images, adapting to the %s.", counts, " and the ".join(enough))

    tensors, digests = dict(model.tensors), [crop[2] for modality in enough for crop in samples[modality]]
    for modality in enough:
        tensors |= _statistics(model.network, modality, [crop[1] for crop in samples[modality]], device)
    known = packed(np.union1d(unpacked(model.adapted_to), np.array(digests, np.uint64)))
    return replace(model, tensors=tensors, adapted_to=known, calibration={})  # the old one is of other embeddings
