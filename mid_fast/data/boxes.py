"""A tracker's boxes, checked against the footage that they are for."""

import logging
import re
from collections import Counter
from pathlib import Path

import numpy as np

from mid_fast.data.box_files import FRAME, TRACK, BoxOptions, read_labels, read_table
from mid_fast.data.footage import frame_files
from mid_fast.runtime.errors import UserError

log = logging.getLogger(__name__)

_PERSON_ASPECT = 0.41  # the usual width of a pedestrian's box over its height
_TELLING = 10  # with fewer different boxes than this, odd ones prove nothing


def read_tracks(path: Path, source: Path, size: tuple[int, int], options: BoxOptions) -> dict[int, np.ndarray]:
    """Each track's rows of frame, left, top, right and bottom, in whole pixels and clipped to a frame of that size.

    A frame is a position in the footage `source`, from 1.
    """
    images = frame_files(source) if source.is_dir() else []
    boxes, assumed = read_labels(path, source, images, size, options) if path.is_dir() else read_table(path, options)
    if images and not path.is_dir():
        boxes = _on_frame_files(boxes, images, options, f"{path} and {source}")

    corners = np.rint(np.hstack([boxes[:, 2:4], boxes[:, 2:4] + boxes[:, 4:]])).clip(0, 2 * size[::-1])
    kept = (corners[:, 2:] > corners[:, :2]).all(1) & (boxes[:, 4:] >= 1).all(1)
    if not kept.any():
        raise UserError(
            f"{path}: every box is empty or outside the {size[1]}×{size[0]} frame. They must be in pixels, and in "
            "the --box-format that is given or assumed"
        )
    distinct = np.unique(boxes[:: len(boxes) // 5000 + 1, 2:], axis=0)
    _check(distinct[(distinct[:, 2:] >= 1).all(1)], np.array(size[::-1]), assumed, options, path)
    if not kept.all():
        log.warning("%s: passed over %d boxes that are empty or outside the frame.", path, np.count_nonzero(~kept))
    rows = np.column_stack([boxes[kept, FRAME], corners[kept]]).astype(np.int64)
    tracks, starts = np.unique(boxes[kept, TRACK].astype(np.int64), return_index=True)
    return dict(zip(tracks.tolist(), np.split(rows, starts[1:]), strict=True))


def _overflowing(corner: np.ndarray, extent: np.ndarray, frame: np.ndarray) -> float:
    """The share of the boxes that stick out of the frame by more than a tenth of their size."""
    return float(((corner < -extent / 10) | (corner + 0.9 * extent > frame)).any(1).mean())


def _oddness(extent: np.ndarray) -> float:
    return abs(float(np.log(np.median(extent[:, 0] / extent[:, 1]) / _PERSON_ASPECT)))


def _look_like_corners(first: np.ndarray, second: np.ndarray, frame: np.ndarray) -> bool:
    """Whether the second pair of numbers makes better sense as right and bottom than as width and height."""
    if (valid := (second > first).all(1)).mean() < 0.98:
        return False
    first, second, extent = first[valid], second[valid], (second - first)[valid]
    steadier = len(first) > 2 and (extent.std(0) < second.std(0) / 2).any()  # people move more than they change size
    fit_better = _overflowing(first, extent, frame) < _overflowing(first, second, frame)
    return bool(steadier or fit_better or _oddness(extent) < _oddness(second) - 0.1)


def _check(boxes: np.ndarray, frame: np.ndarray, assumed: bool, options: BoxOptions, path: Path) -> None:
    """Refuses boxes that are implausible as they were read, unless the user has said how to read them."""
    corner, extent, telling = boxes[:, :2], boxes[:, 2:], len(boxes) >= _TELLING
    if not len(boxes):
        return
    doubt, as_centres = None, _overflowing(corner - extent / 2, extent, frame)
    if assumed and _look_like_corners(corner, extent, frame):
        doubt = "seem to give two corners. If so, give --box-format xyxy"
    elif telling and ((corner + extent / 2 > frame).any(1)).mean() > 0.25:
        doubt = f"lie outside the {frame[0]}×{frame[1]} frame. They may be of a larger video, or of another one"
    elif assumed and telling and not as_centres and _overflowing(corner, extent, frame) > 0.05:
        doubt = "stick out of the frame unless they give centres. If they do, give --box-format cxcywh"
    elif telling and not options.classes and not 0.1 < np.median(extent[:, 0] / extent[:, 1]) < 1.2:
        doubt = "are not shaped like people. Check the order of the columns, and --classes"
    if doubt and not options.format:
        raise UserError(f"the boxes of {path} {doubt}. To take them as they are, state their --box-format, such as mot")
    if telling and (corner + extent <= frame / 2 + 1).all():
        log.warning("The boxes of %s all lie in the top left quarter, as a smaller video's would. Use --preview.", path)


def _file_numbers(images: list[str]) -> dict[int, int]:
    """The position of each numbered frame, from 1, by the last number in its name. Other images have none."""
    parts = [re.fullmatch(r"(.*?)(\d{1,18})(\D*)\.\w+", image) for image in images]
    patterns = Counter(part.group(1, 3) for part in parts if part)
    usual, count = patterns.most_common(1)[0] if patterns else (None, 0)
    numbered = {int(part[2]): place for place, part in enumerate(parts, 1) if part and part.group(1, 3) == usual}
    return numbered if len(numbered) == count > 0.8 * len(images) else {}


def _on_frame_files(boxes: np.ndarray, images: list[str], options: BoxOptions, names: str) -> np.ndarray:
    """Turns the boxes' frames into positions in the folder.

    If a file went missing after tracking, the frames are the files' numbers. If it did before, they are positions.
    """
    if not (numbered := _file_numbers(images)):
        return boxes
    boxed, which = np.unique(boxes[:, FRAME].astype(np.int64), return_inverse=True)
    first = min(numbered)
    shifts = (first - 1,) if first <= 1 else (0, first - 1)  # frame 1 is the file numbered 1, or else the first file
    interpretations = [np.array([numbered.get(frame + shift, 0) for frame in boxed.tolist()]) for shift in shifts]
    places = max(interpretations, key=np.count_nonzero)
    could_be_positions = boxed[-1] <= len(images)
    sparse = max(numbered) - first >= 2 * (len(numbered) - 1) and not places.all()  # every n-th frame, or times
    if (places == boxed).all() or (could_be_positions and (sparse or options.format == "boxmot")):
        return boxes
    if could_be_positions and options.format != "mot":
        frame = boxed[places != boxed][0]
        raise UserError(
            f"{names} are ambiguous: frame {frame} could be the file with that number, or {images[frame - 1]}, which "
            "has that place in the folder. Give --box-format mot for the files' numbers, or boxmot for their places"
        )
    if not places.any() or (boxed[-1] > max(numbered) and not places[-1]):
        return boxes  # they run past the end, which is refused once the frames have been counted
    if missing := np.count_nonzero(places[which] == 0):
        log.warning("%s: passed over %d boxes on frames that have no file.", names, missing)
    return np.column_stack([places[which], boxes[:, 1:]])[places[which] > 0]
