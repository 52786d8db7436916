"""From footage and a tracker's boxes to an entry for each track."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

from mid_fast.data.appearance import Seen, check_stated, colourfulness, modality_of
from mid_fast.data.box_files import BOX_FORMATS, BoxOptions
from mid_fast.data.boxes import read_tracks
from mid_fast.data.footage import Damage, Frame, cropped, frames
from mid_fast.data.images import DECODING_VERSION, read_picture, resized
from mid_fast.data.sheets import refuse_other_file, save_sheet
from mid_fast.gallery.entries import Embedded, Entry, content_key, spread, stamp_of
from mid_fast.gallery.sources import FRAMES_A_TRACK, Pools
from mid_fast.runtime.errors import UserError, some
from mid_fast.serving.encoder import Encoder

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


def _chosen(rows: np.ndarray) -> np.ndarray:
    """A few of a track's boxes. They lie on round frame numbers if enough do, so that tracks share their frames."""
    step = 1 << max(len(rows) // FRAMES_A_TRACK, 1).bit_length() - 1
    on_round_frames = rows[rows[:, 0] % step == 0]
    rows = on_round_frames if len(on_round_frames) >= FRAMES_A_TRACK else rows
    return rows[spread(len(rows), FRAMES_A_TRACK)]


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


class Reader:
    """Takes the chosen crops from the frames as they pass."""

    def __init__(self, encoder: Encoder, source: Path, stated: str | None, size: tuple[int, ...]) -> None:
        self.pools, self.damaged = Pools(encoder), 0
        self.seen: list[Seen] = []
        self._encoder, self._source, self._stated, self._size = encoder, source, stated, size

    def take(self, number: int, frame: Frame, boxes: list[tuple[int, list[int]]]) -> None:
        """`boxes` holds each track with its corners. A crop's key is its track and its frame's damage."""
        picture = self._picture(number, frame)
        if picture is None:
            self.damaged += len(boxes)
            return
        colour, fingerprint = colourfulness(picture), frame.fingerprint()  # a frame says more than a person in grey
        source = self._source
        self.seen.append(Seen(f"frame {number}", str(source if source.is_dir() else source.parent), colour))
        for track, corners in boxes:
            pixels, member = resized(cropped(picture, corners), self._encoder.size), [number, frame.seconds, *corners]
            self.pools.add((track, frame.damage), (member, fingerprint), pixels, self._stated or modality_of(colour))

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


def embed_footage(encoder: Encoder, source: Path, boxes: Boxes, stated: str | None) -> list[Embedded]:
    """An entry for each track, with its times in seconds. The footage is decoded once, as a stream."""
    if boxes.preview and Path(os.path.realpath(boxes.preview)).is_relative_to(source):
        raise UserError(f"--preview must lie outside {source}, or it would become one of the frames")
    stamp, stream = stamp_of(str(source)), frames(source)
    if (first := next(stream, None)) is None:
        raise UserError(f"{source} has no frames")
    height, width = first.picture().shape[:2]
    tracks = read_tracks(boxes.path, source, (height, width), boxes.options)
    wanted = defaultdict(list)
    for track, rows in tracks.items():
        for number, *corners in _chosen(rows).tolist():
            wanted[number].append((track, corners))
    times: dict[int, float | None] = dict.fromkeys(int(rows[end, 0]) for rows in tracks.values() for end in (0, -1))
    busiest = _busiest_frame(tracks) if boxes.preview else 0

    reader, number = Reader(encoder, source, stated, (height, width)), 0
    bar = tqdm(chain([first], stream), "Reading", leave=False, disable=None, unit=" frames")
    for number, frame in enumerate(bar, 1):
        if number in times:
            times[number] = frame.seconds
        if number in wanted:
            reader.take(number, frame, wanted[number])
        if number == busiest and boxes.preview:
            _draw(frame.picture(), number, tracks, boxes.preview)
    if number < max(times):
        raise UserError(
            f"{boxes.path} has a box on frame {max(times)}, past the end of {source}, which has {number} frames. "
            "Is it truncated, or are these another video's boxes?"
        )
    if stated:
        check_stated(stated, str(source), reader.seen)

    embedded, results, lost = [], reader.pools.results(), []
    for track, rows in tracks.items():
        # What a frame inherits is usually slight, so it serves a track that has nothing better.
        usable = [results[key] for key in ((track, Damage.NONE), (track, Damage.INHERITED)) if key in results]
        reader.damaged += sum(len(members) for _, _, members in usable[1:])
        if not usable:
            lost.append(track)
            continue
        (modality, vector, members), start, end = usable[0], times[rows[0, 0]], times[rows[-1, 0]]
        places, fingerprints = map(list, zip(*members, strict=True))
        entry = Entry(
            *(f"{source}#{track}", modality, "footage", str(source), None, start, end, places, stamp),
            content=content_key(stamp[0], track, places),
            decoding=DECODING_VERSION,
            stated=bool(stated),
            fingerprints=fingerprints,
        )
        embedded.append(Embedded(entry, vector))
    if not embedded:
        raise UserError(f"{source} is damaged on every frame that would be used")
    if reader.damaged:
        whole = f" These tracks had no others: {some(lost)}." if lost else ""
        log.warning("%s: left out %d crops from damaged frames.%s", source, reader.damaged, whole)
    return embedded
