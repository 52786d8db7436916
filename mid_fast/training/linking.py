"""Guessing which tracks show one person, from their embeddings alone.

Most people are seen once, so a nearest neighbour means little. What tells is a *gap*: in a track's ranking of one
modality, its own person's tracks stand apart from the crowd of strangers. Two tracks are linked if each lies above
such a gap in the other's ranking. Gaps are in standard deviations of the ranking's scores.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mid_fast.ops.common import inner_products
from mid_fast.settings.modality import MODALITIES
from mid_fast.training.metric import principal

_NEIGHBOURS = 32  # of each modality; a person with more tracks is joined through their nearest ones
_LEAST_GAP, _LEAST_GAP_ON_ONE_CAMERA = 0.5, 1.25  # on one camera, strangers share a background
_LEAST_Z = 1.5  # further down a ranking, a gap says nothing
_LEAST_CROWD, _SPREAD_SAMPLE = 4, 512  # tracks of a modality, from which the spread of scores is estimated
_PASSES = 2  # the second links the people whose broken tracks the first has joined
_MANY_TRACKS, _REDUCED_WIDTH = 4096, 640  # more tracks than the first are compared by that many principal components
_CAMERA_PRIOR = 8  # tracks; the mean of a camera with fewer says more of its people than of the camera
_SCORES_AT_ONCE = 1 << 24


class Track(NamedTuple):
    """What is known of one track."""

    modality: str
    camera: Hashable
    identity: str = ""  # as a person gave it
    span: tuple[Hashable, float, float] | None = None  # a clock, and its start and end on that

    def excludes(self, other: "Track") -> bool:
        """Whether they must be two people."""
        if self.identity and other.identity:
            return self.identity != other.identity
        if self[:2] != other[:2] or not (self.span and other.span) or self.span[0] != other.span[0]:
            return False
        return self.span[1] <= other.span[2] and other.span[1] <= self.span[2]


class Link(NamedTuple):
    """Two tracks' numbers, and the smaller of their gaps."""

    first: int
    second: int
    certainty: float


def _centred(vectors: Tensor, tracks: Sequence[Track]) -> Tensor:
    """At unit length, and without what each camera adds to all of its tracks."""
    cameras = defaultdict(list)
    for number, track in enumerate(tracks):
        cameras[track[:2]].append(number)
    vectors = F.normalize(vectors)
    for numbers in cameras.values():
        vectors[numbers] -= vectors[numbers].sum(0) / (len(numbers) + _CAMERA_PRIOR)
    if len(vectors) > _MANY_TRACKS:
        sample = vectors[:: -(-len(vectors) // _MANY_TRACKS)]
        vectors = inner_products(vectors, principal(sample, _REDUCED_WIDTH)[1].T)
    return F.normalize(vectors, out=vectors)


def _spread(vectors: Tensor, gallery: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and std of each vector's scores in a sample of `gallery`, without its best, which may be itself."""
    scores = inner_products(vectors, gallery[:: -(-len(gallery) // _SPREAD_SAMPLE)])
    best, count = scores.amax(1), scores.shape[1] - 1
    mean = (scores.sum(1) - best) / count
    return mean, ((scores.square_().sum(1) - best**2) / count - mean**2).clamp(min=1e-12).sqrt()


class _Side(NamedTuple):
    """One modality's people so far. The first of a person's tracks stands for them."""

    numbers: list[int]
    cameras: Tensor
    vectors: Tensor


def _above_the_gap(ours: _Side, theirs: _Side) -> Iterator[tuple[tuple[int, int], float]]:
    """Each of ours with those of theirs that lie above the widest gap in its ranking, and that gap."""
    (mean, std), (their_mean, their_std) = _spread(ours.vectors, theirs.vectors), _spread(theirs.vectors, ours.vectors)
    for rows in torch.arange(len(mean)).split(max(_SCORES_AT_ONCE // len(their_mean), 1)):
        scores = inner_products(ours.vectors[rows], theirs.vectors)
        # The mean of both tracks' z-scores, which discounts a track that is like everyone.
        z = (scores - their_mean).div_(2 * their_std).add_(scores.sub_(mean[rows, None]).div_(2 * std[rows, None]))
        if ours is theirs:
            z[torch.arange(len(rows)), rows] = -torch.inf
        best, nearest = z.topk(min(_NEIGHBOURS + 1, len(their_mean) - 1))
        cameras = theirs.cameras[nearest[:, :-1]]
        own = cameras == ours.cameras[rows, None]
        # Two on another camera would have been joined if they were one person, so the gap must come between them.
        rivals = ((cameras[:, :, None] == cameras[:, None]).tril(-1).any(2) & ~own).cumsum(1) > 0
        gaps, last = (-best.diff(dim=1) * ((best[:, :-1] > _LEAST_Z) & ~rivals)).max(1, keepdim=True)
        enough = gaps >= torch.where(own, _LEAST_GAP_ON_ONE_CAMERA, _LEAST_GAP)
        row, rank = (enough & (torch.arange(own.shape[1]) <= last)).nonzero(as_tuple=True)
        for a, b, gap in zip(rows[row].tolist(), nearest[row, rank].tolist(), gaps[row, 0].tolist(), strict=True):
            yield (ours.numbers[a], theirs.numbers[b]), gap


def _candidates(vectors: Tensor, tracks: Sequence[Track], people: np.ndarray) -> list[Link]:
    """The surest first."""
    sides, codes = [], dict[Hashable, int]()
    cameras = torch.tensor([codes.setdefault(track[:2], len(codes)) for track in tracks])
    for modality in MODALITIES:
        numbers = np.flatnonzero([track.modality == modality for track in tracks])
        _, first, group = np.unique(people[numbers], return_index=True, return_inverse=True)
        if len(first) >= _LEAST_CROWD:
            rows = torch.from_numpy(numbers)
            sums = vectors.new_zeros(len(first), vectors.shape[1]).index_add_(0, torch.tensor(group), vectors[rows])
            sides.append(
                _Side(numbers[first].tolist(), cameras[rows[torch.tensor(first)]], F.normalize(sums, out=sums))
            )
    gaps = dict(found for ours, theirs in product(sides, sides) for found in _above_the_gap(ours, theirs))
    links = (Link(a, b, min(gap, gaps[b, a])) for (a, b), gap in gaps.items() if a < b and (b, a) in gaps)
    return sorted(links, key=lambda link: -link.certainty)


def _joined(tracks: Sequence[Track], links: Sequence[Link]) -> tuple[np.ndarray, list[Link]]:
    """A link is passed over if it would make one person of two tracks that exclude each other."""
    named: dict[str, int] = {}
    people = np.array([named.setdefault(track.identity, n) if track.identity else n for n, track in enumerate(tracks)])
    members, taken = defaultdict[int, list[int]](list), []
    for number, person in enumerate(people.tolist()):
        members[person].append(number)
    for link in links:
        first, second = sorted(people[[link.first, link.second]].tolist(), key=lambda person: -len(members[person]))
        if first != second and not any(tracks[a].excludes(tracks[b]) for a in members[first] for b in members[second]):
            people[members[second]] = first
            members[first] += members.pop(second)
            taken.append(link)
    return people, taken


def link(vectors: Tensor, tracks: Sequence[Track]) -> tuple[np.ndarray, list[Link]]:
    """Each track's person, as the number of one of their tracks, and the links that joined them.

    `vectors` has a row for each track. Given identities hold.
    """
    vectors, (people, links) = _centred(vectors, tracks), _joined(tracks, [])
    for _ in range(_PASSES):
        people, links = _joined(tracks, links + _candidates(vectors, tracks, people))
    return people, links
