"""Giving identities to a dataset's tracks that have none."""

import logging
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import TypedDict

import numpy as np
import torch

from mid_fast.data.footage import spread
from mid_fast.data.manifest import GUESS, GUESS_OF, Row, is_guess, person_of
from mid_fast.inference.encoder import Encoder
from mid_fast.model.descriptor import EDGES
from mid_fast.model.saved import SavedModel
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.descriptor_choice import LAYERS
from mid_fast.training.fitting_sample import FittingSample
from mid_fast.training.linking import Track, link
from mid_fast.training.metric import fit_parts, weighted
from mid_fast.training.start import RunData

log = logging.getLogger(__name__)

_CROPS_A_TRACK, _TRACKS_AT_ONCE = 8, 256
_PARTS = LAYERS | {EDGES: 1.0}  # the kind of camera is not known yet


class Guesses(TypedDict):
    """For the tracks of `tracks_of`. It is plain JSON, so that a checkpoint can hold it."""

    identities: list[str]
    links: list[tuple[int, int, float]]  # see `linking.Link`


def tracks_of(data: RunData) -> list[list[Row]]:
    """The rows of each training track, before any was guessed."""
    paths, tracks = {sample.path for sample in data.train}, defaultdict(list)
    for row in (row for row in data.rows if row.path in paths):
        tracks[row.identity, row.track_key].append(row)
    return list(tracks.values())


def with_identities(data: RunData, identities: list[str]) -> RunData:
    """`identities` has one for each of `tracks_of`."""
    of_path = {row.path: name for rows, name in zip(tracks_of(data), identities, strict=True) for row in rows}
    return replace(data, train=[sample._replace(identity=person_of(of_path[sample.path])) for sample in data.train])


def _embedded(encoder: Encoder, data: RunData, tracks: list[list[Row]]) -> torch.Tensor:
    """The sum of a few of each track's embeddings."""
    sums = np.empty((len(tracks), encoder.dimensions), np.float32)
    for modality in MODALITIES:
        numbers = [number for number, rows in enumerate(tracks) if rows[0].modality == modality]
        for first in range(0, len(numbers), _TRACKS_AT_ONCE):
            block = numbers[first : first + _TRACKS_AT_ONCE]
            paths = [[tracks[n][place].path for place in spread(len(tracks[n]), _CROPS_A_TRACK)] for n in block]
            rows = encoder.encode_pixels(data.store.pixels(list(chain(*paths))), modality)
            sums[block] = np.add.reduceat(rows, np.cumsum([0, *map(len, paths[:-1])]))
    return torch.from_numpy(sums)


def _known(rows: list[Row]) -> Track:
    """Its span covers those of all its rows, which may each have their own frame's time."""
    first, spans = rows[0], [span for span in map(Row.span, rows) if span]
    track = Track(first.modality, first.camera, person_of(first.identity))
    if len({clock for clock, _, _ in spans}) != 1:
        return track
    clocks, starts, ends = zip(*spans, strict=True)
    return track._replace(span=(clocks[0], min(starts), max(ends)))


def _named(given: list[str], people: list[int]) -> list[str]:
    names = {person: name for person, name in zip(people, given, strict=True) if name}
    names = {person: name if is_guess(name) else f"{GUESS_OF}{name}" for person, name in names.items()}
    numbers = (name.removeprefix(GUESS) for name in given if is_guess(name))
    last = max((int(number) for number in numbers if number.isdecimal()), default=0)
    new = dict.fromkeys(person for person in people if person not in names)
    names |= {person: f"{GUESS}{number}" for number, person in enumerate(new, last + 1)}
    return [name or names[person] for name, person in zip(given, people, strict=True)]


@torch.no_grad()
def guess_identities(model: SavedModel, data: RunData, device: torch.device) -> Guesses:
    """Fits a metric on `model`'s layers to the variation within tracks and given identities, and links under that."""
    tracks = tracks_of(data)
    given = [rows[0].identity for rows in tracks]
    log.info("Linking %d tracks, of which %d have no identity.", len(tracks), given.count(""))
    unlinked = with_identities(data, _named(given, list(range(len(tracks)))))
    sample = FittingSample.of(model, unlinked, set(_PARTS), device)
    tensors = weighted(fit_parts(sample.images), _PARTS)
    encoder = Encoder(model.with_descriptor(tensors | sample.metric(tensors).tensors(0)), str(device))
    del sample

    known = list(map(_known, tracks))
    people, links = link(_embedded(encoder, data, tracks), known)
    across = sum(known[first].modality != known[second].modality for first, second, _ in links)
    log.info("Made %d links, %d of them between the modalities. They are guesses.", len(links), across)
    return Guesses(identities=_named(given, people.tolist()), links=[(a, b, round(c, 3)) for a, b, c in links])
