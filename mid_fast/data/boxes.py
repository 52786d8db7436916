"""A tracker's boxes, in the MOT Challenge's text format."""

import csv
import logging
import math
import re
from array import array
from pathlib import Path

import numpy as np

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import read_text

log = logging.getLogger(__name__)

FRAME, TRACK = 0, 1
_FORMAT = "frame,id,left,top,width,height"
# Each column's names, the surest first: MOT's own x and y are world coordinates, which come later.
_NAMES = [
    ("frame", "frameid", "framenumber"),
    ("trackid", "trackerid", "objectid", "track", "id"),
    ("left", "x1", "xmin", "x"),
    ("top", "y1", "ymin", "y"),
    ("width", "w"),
    ("height", "h"),
]
_CORNERS = {"x2", "xmax", "right"}
_NO_TRACK = -1


def _cells(line: str) -> list[str]:
    """They keep their spaces, which `float` allows."""
    line = line.strip().lstrip("# ")
    if ";" in line or "\t" in line:  # such a spreadsheet may write decimal commas
        return re.split(r"[;\t]", line.replace(",", ".").replace('"', ""))
    if '"' in line:
        return next(csv.reader([line], delimiter="," if "," in line else " ", skipinitialspace=True))
    return line.split(",") if "," in line else line.split()


def _numbers(cells: list[str]) -> list[float] | None:
    try:
        return list(map(float, cells[:6]))
    except ValueError:
        return None


def _fault(row: list[float] | None, line: str) -> str | None:
    if row is None or len(row) < 6 or not math.isfinite(sum(row)):
        return f"expected the numbers {_FORMAT}, not {line.strip()[:80]!r}"
    if row[FRAME] % 1 or row[TRACK] % 1 or row[FRAME] + abs(row[TRACK]) >= 2**53:
        return f"the frame and the id must be whole numbers, not {row[FRAME]:g} and {row[TRACK]:g}"
    if row[FRAME] < 1:
        return f"there is no frame {row[FRAME]:.0f}. MOT files count frames from 1; add 1 to each"
    return None


def _named_columns(cells: list[str], where: str) -> list[int] | None:
    """Where a header puts the six columns. None for a title, or for names that leave them in the usual order."""
    names = [re.sub(r"[\W_]|^\W*bb(ox)?", "", cell.lower()) for cell in cells]
    places = [next((names.index(name) for name in known if name in names), None) for known in _NAMES]
    if None not in places:
        return [place for place in places if place is not None]
    misplaced = any(place not in (None, usual) for usual, place in enumerate(places))
    if len(list(filter(None, names))) >= 6 and (misplaced or _CORNERS & set(names)):
        raise UserError(f"{where}: the columns must be {_FORMAT}, not {','.join(cells)}")
    return None


def read_boxes(path: Path) -> np.ndarray:
    """(n, 6) rows of frame, track, left, top, width and height, by track and then frame. Frames count from 1."""
    values, columns = array("d"), None
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _cells(line)
        row = _numbers([cells[place] for place in columns if place < len(cells)] if columns else cells)
        fault, comment = _fault(row, line), line.lstrip().startswith("#")
        if row and not fault and not comment:
            values.extend(row)
        elif not values and _numbers(cells[:1]) is None:  # a title or a header
            columns = _named_columns(cells, f"{path}, line {number}") or columns
        elif not comment and "".join(cells).strip():
            raise UserError(f"{path}, line {number}: {fault}")

    boxes = np.frombuffer(values).reshape(-1, 6)
    if untracked := np.count_nonzero(boxes[:, TRACK] == _NO_TRACK):
        log.warning("%s: passed over %d boxes with id -1, which belong to no track.", path, untracked)
    boxes = np.unique(boxes[boxes[:, TRACK] != _NO_TRACK][:, [TRACK, FRAME, 2, 3, 4, 5]], axis=0)[:, [1, 0, 2, 3, 4, 5]]
    if not len(boxes):
        raise UserError(f"{path} has no boxes{' with a track id: run a tracker on these detections' * bool(untracked)}")
    if len(twice := boxes[1:][(boxes[1:, :2] == boxes[:-1, :2]).all(1)]):
        raise UserError(f"{path} gives track {twice[0, TRACK]:.0f} two boxes on frame {twice[0, FRAME]:.0f}")
    return boxes


def tracks_within(boxes: np.ndarray, size: tuple[int, int], path: Path) -> dict[int, np.ndarray]:
    """Each track's rows of frame, left, top, right and bottom, in whole pixels and clipped to a frame of that size."""
    corners = np.rint(np.hstack([boxes[:, 2:4], boxes[:, 2:4] + boxes[:, 4:]])).clip(0, 2 * size[::-1])
    kept = (corners[:, 2:] > corners[:, :2]).all(1) & (boxes[:, 4:] >= 1).all(1)
    if not kept.any():
        raise UserError(f"{path}: every box is empty or outside the {size[1]}×{size[0]} frame. They must be in pixels")
    if not kept.all():
        log.warning("%s: passed over %d boxes that are empty or outside the frame.", path, np.count_nonzero(~kept))
    rows = np.column_stack([boxes[kept, FRAME], corners[kept]]).astype(np.int64)
    tracks, starts = np.unique(boxes[kept, TRACK].astype(np.int64), return_index=True)
    return dict(zip(tracks.tolist(), np.split(rows, starts[1:]), strict=True))
