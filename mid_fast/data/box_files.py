"""What trackers write: MOT's text files, tables under a header, and Ultralytics' folder of labels."""

import csv
import logging
import math
import re
from argparse import ArgumentParser
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import read_text

log = logging.getLogger(__name__)

BOX_FORMATS = "mot", "boxmot", "xyxy", "cxcywh", "ultralytics"
FRAME, TRACK = 0, 1
_NO_TRACK, _COCO_PERSON, _MOT_PERSON = -1, 0, 1
_LEAST_VISIBLE = 0.3  # a box that shows less of its person shows mostly something else
_PERSON = {"person", "pedestrian", "people", "human"}
_HEADER_ADVICE = "name the columns in a first line, such as frame,id,left,top,width,height"

# Each column's names, the surest first: MOT's own x and y are world coordinates, which come later.
_NAMES = {
    "frame": ("frame", "frameid", "framenumber", "framenum", "frameno", "frameindex", "frameidx"),
    "track": ("trackid", "trackerid", "objectid", "personid", "track", "tracker", "id"),
    "left": ("left", "x1", "xmin", "minx", "xtl", "x0"),
    "top": ("top", "y1", "ymin", "miny", "ytl", "y0"),
    "right": ("right", "x2", "xmax", "maxx", "xbr"),
    "bottom": ("bottom", "y2", "ymax", "maxy", "ybr"),
    "cx": ("cx", "xc", "xcenter", "centerx", "xcentre", "centrex", "xmid", "midx"),
    "cy": ("cy", "yc", "ycenter", "centery", "ycentre", "centrey", "ymid", "midy"),
    "x": ("x",),
    "y": ("y",),
    "width": ("width", "w"),
    "height": ("height", "h"),
    "flag": ("conf", "confidence", "score", "flag", "notignored", "considered"),
    "class": ("classid", "class", "cls", "categoryid", "category", "label"),
    "name": ("classname", "name"),
    "visibility": ("visibility", "vis"),
}
_FROM_ZERO = "frameindex", "frameidx"  # as supervision's examples name what `enumerate` gives
# The columns that can give a box, each with the format that they imply.
_GEOMETRIES = {
    ("left", "top", "width", "height"): "mot",
    ("left", "top", "right", "bottom"): "xyxy",
    ("cx", "cy", "width", "height"): "cxcywh",
    ("x", "y", "width", "height"): None,
}
_EXTRAS = "flag", "class", "visibility"


class BoxOptions(NamedTuple):
    """What the user says of a tracker's output."""

    format: str | None = None
    classes: Sequence[int] | None = None


def add_box_flags(parser: ArgumentParser, required: bool = False) -> None:
    """Those of each command that reads a tracker's output."""
    add = parser.add_argument
    add("--boxes", type=Path, metavar="FILE|FOLDER", required=required, help="a tracker's output for the footage")
    add("--box-format", choices=BOX_FORMATS, help="where the boxes themselves do not show it")
    add("--classes", type=int, metavar="N", nargs="+", help="the classes to keep; by default, the people's")
    add("--preview", type=Path, metavar="FILE.png", help="also draw one frame with its boxes, to check them")


class Table(NamedTuple):
    """A tracker's boxes of people."""

    boxes: np.ndarray  # (n, 6): frame from 1, track, left, top, width and height; by track and then frame
    assumed: bool  # nothing said that the four numbers are these, so they are yet to be checked


class _Header(NamedTuple):
    places: list[int | None]  # of the frame, the track, the box and the `_EXTRAS`
    format: str | None
    from_zero: bool
    name: int | None  # the place of the class's name


def _cells(line: str) -> list[str]:
    """They keep their spaces, which `float` allows."""
    line = line.strip(" ").lstrip("# ")
    if ";" in line or "\t" in line:  # such a spreadsheet may write decimal commas
        return re.split(r"[;\t]", line.replace(",", ".").replace('"', ""))
    if '"' in line:
        return next(csv.reader([line], delimiter="," if "," in line else " ", skipinitialspace=True))
    return line.split(",") if "," in line else line.split()


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _header(cells: list[str], where: str) -> _Header | None:
    """None for a title, or for names that we do not know and that leave the columns in MOT's order."""
    names = [re.sub(r"[\W_]|^\W*(bb(ox)?|box)", "", cell.lower()) for cell in cells]
    found = {role: names.index(name) for role, known in _NAMES.items() for name in known[::-1] if name in names}
    for roles, box_format in _GEOMETRIES.items():
        if {"frame", "track", *roles} <= found.keys():
            places = [found.get(role) for role in ("frame", "track", *roles, *_EXTRAS)]
            return _Header(
                places, box_format, names[found["frame"]] in _FROM_ZERO, found.get("name", found.get("class"))
            )
    usual = {role: place for place, role in enumerate(("frame", "track", "left", "top", "width", "height"))}
    usual |= {"x": 2, "y": 3}
    if len(list(filter(None, names))) >= 6 and any(usual.get(role, max(at, 6)) != at for role, at in found.items()):
        raise UserError(
            f"{where}: the columns must be a frame, a track id and a box, not {','.join(cells)}. "
            f"No --box-format fits, so {_HEADER_ADVICE}"
        )
    return None


def _named_row(cells: list[str], header: _Header) -> list[float]:
    """With whether the class's name is a person's, in a last column."""
    texts = [
        cells[place] if place is not None and place < len(cells) else "" for place in (*header.places, header.name)
    ]
    texts[TRACK] = texts[TRACK].strip() or str(_NO_TRACK)
    name = texts.pop().strip().lower()
    return [*map(_number, texts), name in _PERSON if name and math.isnan(_number(name)) else math.nan]


def _fault(row: list[float], line: str) -> str | None:
    if not math.isfinite(sum(row[:6])):
        return f"expected the numbers frame,id,left,top,width,height, not {line.strip()[:80]!r}"
    if row[FRAME] % 1 or row[TRACK] % 1 or abs(row[FRAME]) + abs(row[TRACK]) >= 2**53:
        return (
            f"the frame and the id must be whole numbers, not {row[FRAME]:g} and {row[TRACK]:g}. For --box-format "
            f"ultralytics, give the whole folder of labels. For other columns, {_HEADER_ADVICE}"
        )
    return None


def _rows(path: Path) -> tuple[np.ndarray, _Header | None]:
    """Ten numbers for each line, with NaN for those that it lacks: its first ten, or those that its header names."""
    values, header, blank = array("d"), None, [math.nan] * 10
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _cells(line)
        try:
            row = _named_row(cells, header) if header else [*map(float, cells), *blank][:10]
        except ValueError:
            row = [*map(_number, cells), *blank][:10]
        fault, comment = _fault(row, line), line.lstrip().startswith("#")
        if not fault and not comment:
            if row[FRAME] < (header is None):
                advice = (
                    "MOT files count frames from 1; add 1 to each" if header is None else "Frames count from 0 or 1"
                )
                raise UserError(f"{path}, line {number}: there is no frame {row[FRAME]:.0f}. {advice}")
            values.extend(row)
        elif not values and np.isnan([_number(cell) for cell in (cells if header else cells[:1])]).all():  # a title
            header = _header(cells, f"{path}, line {number}") or header
        elif not comment and "".join(cells).strip():
            raise UserError(f"{path}, line {number}: {fault}")
    return np.frombuffer(values).reshape(-1, 10).copy(), header


def _of_classes(classes: np.ndarray, asked: Sequence[int] | None, person: int | None, path: Path) -> np.ndarray:
    """Which rows to keep. `person` is the people's class, if the format says which it is."""
    present = some(f"{number:g}" for number in np.unique(classes))
    if asked is None and (person is None or person not in classes):
        raise UserError(f"{path} has the classes {present}. Say with --classes which are people")
    if not (kept := np.isin(classes, person if asked is None else asked)).any():  # type: ignore[arg-type]
        raise UserError(f"{path} has no box of --classes {some(asked or ())}; its classes are {present}")
    return kept


def _people(rows: np.ndarray, header: _Header | None, options: BoxOptions, path: Path) -> np.ndarray:
    """Which rows show a person. The seventh to ninth columns mean different things in each tool's files."""
    flags, classes, visibility, last = rows[:, 6:].T
    classes = np.where(np.isfinite(classes), classes, -1)
    has_classes = not (classes % 1).any() and classes.max() >= 0  # MOT's results have -1 there, or a position
    are_flags = bool(np.isin(flags, (0, 1)).all() and flags.any()) and options.format != "boxmot"
    are_shares = bool(((visibility >= 0) & (visibility <= 1)).all())
    from_zero = has_classes and 0 in classes
    ground_truth = are_shares and (
        bool(header) or (are_flags and has_classes and np.isnan(last).all() and not from_zero)
    )

    kept = np.ones(len(rows), bool)
    if header and not np.isnan(last).any() and not (has_classes and options.classes):  # the classes have names
        kept = last == 1
        if not kept.any():
            raise UserError(f"{path} has no class named {' or '.join(sorted(_PERSON))}. Give numbers with --classes")
    elif has_classes and (header or np.isnan(last).all() or options.classes or np.ptp(classes)):
        person: int | None = _COCO_PERSON
        if ground_truth or (are_flags and not from_zero):  # MOT's own flag none but people, and other tools' may differ
            person = _MOT_PERSON if (classes[flags != 0] == _MOT_PERSON).all() else None
        elif not (header or np.isnan(last).all() or options.format == "boxmot"):
            person = None
        kept = _of_classes(classes, options.classes, person, path)
    elif options.classes:
        raise UserError(f"{path} has no column of classes, so leave out --classes")

    if are_flags and not from_zero and flags[kept].any():  # a class that is asked for may be ignored as a whole
        kept &= flags == 1
    if ground_truth and visibility.any():
        kept &= visibility >= _LEAST_VISIBLE
    return kept


def _table(rows: np.ndarray, people: np.ndarray, box_format: str | None, path: Path) -> Table:
    if not people.all():
        log.info("%s: left out %d boxes that are not of people, are ignored or are hidden.", path, (~people).sum())
    boxes = rows[people, :6]
    if box_format == "xyxy":
        boxes[:, 4:] -= boxes[:, 2:4]
    elif box_format in ("cxcywh", "ultralytics"):
        boxes[:, 2:4] -= boxes[:, 4:] / 2
    if untracked := np.count_nonzero(boxes[:, TRACK] == _NO_TRACK):
        log.warning("%s: passed over %d boxes with id -1 or none, which belong to no track.", path, untracked)
    tracked, track_first = boxes[:, TRACK] != _NO_TRACK, [TRACK, FRAME, 2, 3, 4, 5]
    boxes = np.unique(boxes[tracked].take(track_first, 1), axis=0).take(track_first, 1)
    if not len(boxes):
        raise UserError(f"{path} has no boxes{' with a track id: run a tracker on these detections' * bool(untracked)}")
    if len(twice := boxes[1:][(boxes[1:, :2] == boxes[:-1, :2]).all(1)]):
        raise UserError(
            f"{path} gives track {twice[0, TRACK]:.0f} two boxes on frame {twice[0, FRAME]:.0f}. If its columns are "
            f"not those of any --box-format, {_HEADER_ADVICE}"
        )
    return Table(boxes, box_format is None)


def read_table(path: Path, options: BoxOptions) -> Table:
    """From a text file with a line for each box."""
    if options.format == "ultralytics":
        raise UserError(f"--box-format ultralytics needs the whole folder of labels, and {path} is not a folder")
    rows, header = _rows(path)
    if not len(rows):
        raise UserError(f"{path} has no boxes")
    box_format = "mot" if options.format == "boxmot" else options.format
    if header:
        if header.format and box_format not in (None, header.format):
            raise UserError(f"the header of {path} says --box-format {header.format}, not {options.format}")
        box_format = box_format or header.format
        rows[:, FRAME] += header.from_zero or rows[:, FRAME].min() == 0
    elif not box_format and np.median(rows[:, 6]) > 2:
        raise UserError(
            f"the seventh column of {path} is no confidence, so its columns may be shifted. If they are not, give "
            f"--box-format mot. If they are, {_HEADER_ADVICE}"
        )
    return _table(rows, _people(rows, header, options, path), box_format, path)


def _label_files(folder: Path, source: Path, images: list[str], insist: bool) -> Iterator[tuple[int, Path]]:
    """Each frame's number and file: `VIDEO_NUMBER.txt`, or the name of one of the `images`."""
    files = sorted(file for file in folder.glob("*.txt") if not file.name.startswith("."))
    if source.is_dir():
        numbers = {Path(image).stem: number for number, image in enumerate(images, 1)}
        if len(numbers) < len(images):
            raise UserError(f"{source} has several frames of one name, so the labels in {folder} are ambiguous")
        yield from ((numbers[file.stem], file) for file in files if file.stem in numbers)
        return
    named = [(found[1], int(found[2]), file) for file in files if (found := re.fullmatch(r"(.*)_(\d{1,9})", file.stem))]
    videos = sorted({video for video, _, _ in named})
    if videos and source.stem not in videos and not (insist and len(videos) == 1):
        advice = " If it was renamed, give --box-format ultralytics." * (len(videos) == 1)
        raise UserError(f"{folder} has the labels of {some(videos)}, and none of {source.stem}.{advice}")
    yield from ((number, file) for video, number, file in named if video == source.stem or len(videos) == 1)


def read_labels(folder: Path, source: Path, images: list[str], size: tuple[int, int], options: BoxOptions) -> Table:
    """From what `yolo track save_txt=True` writes: class, centre, size, perhaps a confidence, and the track."""
    if options.format not in (None, "ultralytics"):
        raise UserError(f"{folder} is a folder, which only --box-format ultralytics reads")
    folder = folder / "labels" if (folder / "labels").is_dir() else folder
    values = array("d")
    for frame, file in _label_files(folder, source, images, insist=bool(options.format)):
        if frame < 1:
            raise UserError(f"{file}: Ultralytics counts frames from 1")
        for number, line in enumerate(read_text(file).splitlines(), 1):
            row = list(map(_number, line.split()))
            if row and not (5 <= len(row) <= 7 and math.isfinite(sum(row)) and max(row[1:5]) <= 2):
                raise UserError(
                    f"{file}, line {number}: --box-format ultralytics expects a class, a normalised centre and size, "
                    f"and a track id, not {line.strip()[:80]!r}"
                )
            values.extend([frame, *row, math.nan, math.nan][:8] if row else ())
    if not values:
        raise UserError(f"{folder} has no Ultralytics labels for {source}")
    labels = np.frombuffer(values).reshape(-1, 8)
    ids = labels[:, 6] if np.isnan(labels[:, 7]).all() else labels[:, 7]
    tracked = ids % 1 == 0 if not (ids % 1 > 0).any() else np.zeros(len(ids), bool)  # fractions are confidences
    rows = np.column_stack([labels[:, 0], np.where(tracked, ids, _NO_TRACK), labels[:, 2:6] * (2 * size[::-1])])
    return _table(rows, _of_classes(labels[:, 1], options.classes, _COCO_PERSON, folder), "ultralytics", folder)
