"""Reading crops of people whose modality may have to be told from their pixels."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mid_fast.data.appearance import Seen, check_stated, colourfulness, is_doubtful, modalities_among, modality_of
from mid_fast.data.images import ImageLike, decode_each, digest, resized
from mid_fast.runtime.errors import UserError


class Crop(NamedTuple):
    """One crop, at the model's size."""

    modality: str
    pixels: np.ndarray
    digest: int


def read_crops(
    images: Sequence[ImageLike], size: tuple[int, int], stated: str | None, source: str, neighbours: Iterable[Seen] = ()
) -> Iterator[tuple[int, Crop | UserError]]:
    """Each image's position, with its crop or the reason why it cannot be read.

    Without a `stated` modality, the doubtful ones come last: the others in their folder decide them, together with
    `neighbours`, which were read earlier. A stated one is checked at the end, and `source` names the images there.
    """

    def decoded(which: Iterable[ImageLike]) -> Iterator[tuple[np.ndarray, int, float] | UserError]:
        return decode_each(which, lambda picture: (resized(picture, size), digest(picture), colourfulness(picture)))

    seen: dict[int, Seen] = {}
    doubtful = []
    for index, found in enumerate(tqdm(decoded(images), "Reading", len(images), leave=False, disable=None, delay=1)):
        if isinstance(found, UserError):
            yield index, found
            continue
        image, colour = images[index], found[2]
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
        folder = os.path.dirname(os.path.abspath(name)) if name else ""  # noqa: PTH100, PTH120 (a Path each is slow)
        seen[index] = Seen(name or f"index {index}", folder, colour)
        if stated or not is_doubtful(colour):
            yield index, Crop(stated or modality_of(colour), *found[:2])
        else:
            doubtful.append(index)  # it is decoded again, since a large folder's could fill the memory
    if stated:
        check_stated(stated, source, seen.values())
    elif doubtful:
        modalities = modalities_among([seen[index] for index in doubtful], [*seen.values(), *neighbours])
        for index, modality, found in zip(doubtful, modalities, decoded(images[i] for i in doubtful), strict=True):
            yield index, found if isinstance(found, UserError) else Crop(modality, *found[:2])
