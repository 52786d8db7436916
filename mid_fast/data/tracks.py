"""From footage and a tracker's boxes to a few crops of each track. The footage is decoded once, as a stream."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from mid_fast.data.appearance import Seen, check_stated, colourfulness, modality_of
from mid_fast.data.box_files import BOX_FORMATS, BoxOptions
from mid_fast.data.boxes import read_tracks
from mid_fast.data.footage import Damage, Frame, cropped, frames, spread
from mid_fast.data.images import read_picture
from mid_fast.data.seeking import Place
from mid_fast.data.sheets import refuse_other_file, save_sheet
from mid_fast.runtime.errors import UserError, some

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class Boxes(NamedTuple):
    """A tracker's output, how to read it, and where to draw it."""

    path: Path
    options: BoxOptions
    preview: Path | None

    @classmethod
    def checked(
        cls, path: PathLike | None, box_format: str | None, classes: Iterable[int] | None, preview: PathLike | None
    ) -> "Boxes | None":
        """From what a caller gave."""
        if path is None:
            if box_format or preview or classes is not None:
                raise UserError("--box-format, --classes and --preview go with --boxes")
            return None
        if box_format not in (None, *BOX_FORMATS):
            raise UserError(f"the box format must be one of {', '.join(BOX_FORMATS)}, not {box_format!r}")
        numbers = None if classes is None else np.array(list(classes) if isinstance(classes, Iterable) else [classes])
        if numbers is not None and numbers.dtype.kind not in "iu":
            raise UserError(f"classes must be whole numbers, not {classes!r}")
        if picture := Path(preview).expanduser() if preview else None:
            if picture.suffix.lower() != ".png":
                raise UserError(f"--preview must be a .png file, not {picture}")
            refuse_other_file(picture, "--preview")
        return cls(
            Path(path).expanduser(), BoxOptions(box_format, None if numbers is None else numbers.tolist()), picture
        )


def _chosen(rows: np.ndarray, most: int) -> np.ndarray:
    """A few of a track's boxes. They lie on round frame numbers if enough do, so that tracks share their frames."""
    step = 1 << max(len(rows) // most, 1).bit_length() - 1
    on_round_frames = rows[rows[:, 0] % step == 0]
    rows = on_round_frames if len(on_round_frames) >= most else rows
    return rows[spread(len(rows), most)]


def _busiest_frame(tracks: dict[int, np.ndarray]) -> int:
    return Counter(number for rows in tracks.values() for number in rows[:, 0].tolist()).most_common(1)[0][0]


def _draw(picture: np.ndarray, number: int, tracks: dict[int, np.ndarray], path: Path) -> None:
    image = Image.fromarray(read_picture(picture)).convert("RGB")
    draw, width = ImageDraw.Draw(image), max(image.width // 500, 1)
    font = ImageFont.load_default(12 * width)
    for track, rows in tracks.items():
        for _, left, top, right, bottom in rows[rows[:, 0] == number].tolist():
            draw.rectangle((left, top, right - 1, bottom - 1), outline="lime", width=width)
            draw.text((left + 2 * width, top + width), str(track), "lime", font, stroke_width=1, stroke_fill="black")
    save_sheet(image, path)
    log.info("%s shows frame %d. Each box should hold one whole person.", path, number)


class TrackCrop(NamedTuple):
    """One box's pixels."""

    track: int
    place: Place
    corners: list[int]  # left, top, right and bottom
    pixels: np.ndarray
    modality: str
    damage: Damage


class TrackReader:
    """Iterating over it gives up to `most` crops of each track, in the order of their frames."""

    def __init__(self, source: Path, boxes: Boxes, stated: str | None, most: int) -> None:
        if boxes.preview and Path(os.path.realpath(boxes.preview)).is_relative_to(source):
            raise UserError(f"--preview must lie outside {source}, or it would become one of the frames")
        if (first := next(stream := frames(source), None)) is None:
            raise UserError(f"{source} has no frames")
        self._source, self._boxes, self._stated, self._most = source, boxes, stated, most
        self._frames, self._size, self._damaged = chain([first], stream), first.picture().shape[:2], 0
        self._tracks = read_tracks(boxes.path, source, (self._size[0], self._size[1]), boxes.options)
        self.spans = {track: (int(rows[0, 0]), int(rows[-1, 0])) for track, rows in self._tracks.items()}  # in frames
        self.seconds: dict[int, float | None] = dict.fromkeys(chain(*self.spans.values()))  # of those, once read

    def __iter__(self) -> Iterator[TrackCrop]:
        source, preview, wanted, seen = self._source, self._boxes.preview, defaultdict(list), []
        for track, rows in self._tracks.items():
            for number, *corners in _chosen(rows, self._most).tolist():
                wanted[number].append((track, corners))
        busiest, number = _busiest_frame(self._tracks) if preview else 0, 0
        for number, frame in enumerate(tqdm(self._frames, "Reading", leave=False, disable=None, unit=" frames"), 1):
            if number in self.seconds:
                self.seconds[number] = frame.seconds
            if number == busiest and preview:
                _draw(frame.picture(), number, self._tracks, preview)
            if number not in wanted:
                continue
            if (picture := self._picture(number, frame)) is None:
                self._damaged += len(wanted[number])
                continue
            colour = colourfulness(picture)  # a frame says more than a person in grey
            seen.append(Seen(f"frame {number}", str(source if source.is_dir() else source.parent), colour))
            place, modality = Place(number, frame.seconds, frame.fingerprint()), self._stated or modality_of(colour)
            for track, corners in wanted[number]:
                yield TrackCrop(track, place, corners, cropped(picture, corners), modality, frame.damage)
        if number < max(self.seconds):
            raise UserError(
                f"{self._boxes.path} has a box on frame {max(self.seconds)}, past the end of {source}, which has "
                f"{number} frames. Is it truncated, or are these another video's boxes?"
            )
        if self._stated:
            check_stated(self._stated, str(source), seen)

    def _picture(self, number: int, frame: Frame) -> np.ndarray | None:
        try:
            picture = None if frame.damage == Damage.OWN else frame.picture()
        except UserError as error:  # a file in a folder of frames
            log.warning("Left out: %s", error)
            return None
        if picture is not None and picture.shape[:2] != self._size:
            height, width = self._size
            raise UserError(f"frame {number} of {self._source} is not of the first one's size, {width}×{height}")
        return picture

    def least_damaged(self, gathered: Mapping[tuple[int, Damage], Sized]) -> dict[int, tuple[int, Damage]]:
        """Each track's key in `gathered`, which has its crops by their damage. The others are counted for the user."""
        kept, lost = {}, []
        for track in self.spans:
            # What a frame inherits is usually slight, so it serves a track that has nothing better.
            if usable := [key for key in ((track, Damage.NONE), (track, Damage.INHERITED)) if key in gathered]:
                kept[track] = usable[0]
                self._damaged += sum(len(gathered[key]) for key in usable[1:])
            else:
                lost.append(track)
        if not kept:
            raise UserError(f"{self._source} is damaged on every frame that would be used")
        if self._damaged:
            whole = f" These tracks had no others: {some(lost)}." if lost else ""
            log.warning("%s: left out %d crops from damaged frames.%s", self._source, self._damaged, whole)
        return kept
