"""A tracker's boxes, in the MOT Challenge's text format."""

import logging
import math
import re
from array import array
from pathlib import Path

import numpy as np

from mid_fast.errors import UserError
from mid_fast.files import read_text

log = logging.getLogger(__name__)

FRAME, TRACK = 0, 1
_FORMAT = "frame,id,left,top,width,height"
_CORNERS = {"x2", "xmax", "x_max", "right", "bb_right"}
_NO_TRACK = -1


def _cells(line: str) -> list[str]:
    if ";" in line or "\t" in line.strip():  # such a spreadsheet may write decimal commas
        cells = re.split(r"[;\t]", line.replace(",", "."))
    else:
        cells = line.split(",") if "," in line else line.split()
    return [cell.strip().strip("\"'").strip() for cell in cells]


def _numbers(cells: list[str]) -> list[float] | None:
    try:
        return [float(cell) for cell in cells[:6]]
    except ValueError:
        return None


def _check_header(cells: list[str], where: str) -> None:
    names = [cell.lower().lstrip("#< ") for cell in cells[:6]]
    if len(names) == 6 and (_CORNERS & set(names) or any(name.startswith("frame") for name in names[1:])):
        raise UserError(f"{where}: the columns must begin {_FORMAT}, not {','.join(cells[:6])}")


def read_boxes(path: Path) -> np.ndarray:
    """(n, 6) rows of frame, track, left, top, width and height, by track and then frame. Frames count from 1."""
    values = array("d")
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells, where = _cells(line.lstrip("# ")), f"{path}, line {number}"
        if not any(cells) or (line.lstrip().startswith("#") and (values or _numbers(cells))):
            continue
        row = _numbers(cells)
        if not values and _numbers(cells[:1]) is None:  # a title or a header
            _check_header(cells, where)
            continue
        if row is None or len(row) < 6 or not all(map(math.isfinite, row)):
            raise UserError(f"{where}: expected the numbers {_FORMAT}, not {line.strip()[:80]!r}")
        if not all(value.is_integer() and abs(value) < 2**53 for value in row[:2]):
            raise UserError(f"{where}: the frame and the id must be whole numbers, not {cells[0]} and {cells[1]}")
        if row[FRAME] < 1:
            raise UserError(
                f"{where}: there is no frame {row[FRAME]:.0f}. MOT files count frames from 1; add 1 to each"
            )
        values.extend(row)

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
