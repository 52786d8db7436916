"""A site's crops, from its folders or from the sources of its indexes."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from mid_fast.data.crops import Crop, read_crops
from mid_fast.data.images import digest, resized
from mid_fast.data.listing import image_files, report_passed_over
from mid_fast.data.sheets import is_sheet
from mid_fast.gallery.gallery import is_index
from mid_fast.gallery.index_file import IndexFile
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)


def site_crops(sources: Sequence[Path], stated: str | None, size: tuple[int, int], enough: int) -> Iterator[Crop]:
    """`sources` are images, folders or indexes. An index gives a random sample of about `enough` for each modality."""
    if missing := [source for source in sources if not source.exists()]:
        raise UserError(f"there is no folder, image or index at {some(missing)}")
    for path in sources:
        yield from _from_index(path, size, enough) if is_index(path) else _from_folder(path.resolve(), stated, size)


def _from_folder(source: Path, stated: str | None, size: tuple[int, int]) -> Iterator[Crop]:
    others: list[str] = []
    files = [file for file in image_files(source, others) if not is_sheet(file)]
    report_passed_over(source, others)
    for _, crop in read_crops(files, size, stated, str(source)):
        if isinstance(crop, UserError):
            log.warning("Left out: %s", crop)
        else:
            yield crop


def _from_index(path: Path, size: tuple[int, int], enough: int) -> Iterator[Crop]:
    """An index holds no pictures, so they are read again from where its entries came from."""
    with closing(IndexFile(path)) as index, index.reading():
        entries = list(index.everything().values())
    random.Random(0).shuffle(entries)
    taken, lost = dict.fromkeys(MODALITIES, 0), []
    for entry in entries:
        if taken[entry.modality] < enough:
            pictures = entry.pictures()
            taken[entry.modality] += len(pictures)
            lost += [entry.id] * (not pictures)
            yield from (Crop(entry.modality, resized(picture, size), digest(picture)) for picture in pictures)
    if lost:
        log.warning("Left out %d entries of %s whose source has changed or gone: %s", len(lost), path, some(lost, 4))
