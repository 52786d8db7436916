"""A dataset's CSV file: a row for each image, as a script or a spreadsheet saves it."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.listing import clean_path
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import read_text
from mid_fast.settings.modality import MODALITY_NAMES

log = logging.getLogger(__name__)

SPLITS = "train", "test"
_REQUIRED, _OPTIONAL = ("path", "identity", "modality", "split"), ("camera", "track")
# Passing over one of these would change the scores without a word.
_OTHER_NAMES = dict.fromkeys(("cam", "camid", "cameraid", "cameras"), "camera")
_OTHER_NAMES |= dict.fromkeys(("trackid", "tracklet", "trackletid", "tracks"), "track")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows, since a title or notes may come first
_WHOLE_NUMBER = re.compile(r"'?(\d{1,30}|[1-9]\d{0,2}(?:[\s,.']\d{3}){1,9})(?:[.,]0{1,2})?")
_NO_VALUE = re.compile(r"nan|n/a|null|none|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)


class Row(NamedTuple):
    """One image. `camera` and `track` are empty where the file gives none."""

    split: str
    identity: str
    modality: str
    path: str  # relative to the file's folder
    camera: str = ""
    track: str = ""


def _records(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _column_name(cell: str) -> str:
    name = re.sub(r"[\W_]", "", cell.lower())
    return _OTHER_NAMES.get(name, name)


def _table(file: Path) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header's names, and the rows below it. The delimiter is whichever makes a row the header."""
    text, fewest_missing = read_text(file), list(_REQUIRED)
    for delimiter in _DELIMITERS:
        records = _records(text, delimiter, file)
        for _, (_, cells) in zip(range(_HEADER_WITHIN), records, strict=False):
            names = [_column_name(cell) for cell in cells]
            if not (missing := [name for name in _REQUIRED if name not in names]):
                if twice := [name for name in _REQUIRED + _OPTIONAL if names.count(name) > 1]:
                    raise UserError(f"{file} has two columns for {twice[0]}")
                return names, records
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UserError(f"{file} needs a header with the columns {', '.join(_REQUIRED)}; it lacks {some(fewest_missing)}")


def _label(cell: str) -> str:
    """One spelling for a name, and for a number that a spreadsheet may save as 7, 007, 7.0 or 1,203."""
    if _NO_VALUE.fullmatch(cell):
        raise ValueError(f"{cell} stands for a missing value, and would make one of all the rows that have it")
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", cell):
        raise ValueError(f"{cell} is a number that a spreadsheet may have rounded. Format the column as text")
    if whole := _WHOLE_NUMBER.fullmatch(cell):
        return f"{int(''.join(filter(str.isdecimal, whole[1]))):04d}"
    return unicodedata.normalize("NFC", cell)


def _row(cells: dict[str, str], folder: Path) -> Row:
    """Raises ValueError with the reason."""
    if empty := [name for name in _REQUIRED if not cells.get(name)]:
        raise ValueError(f"its {empty[0]} is empty")
    if any("\n" in cells.get(name, "") or "\0" in cells.get(name, "") for name in _REQUIRED + _OPTIONAL):
        raise ValueError("a cell holds a line break or a zero byte. Is a quotation mark left open?")
    if not (modality := MODALITY_NAMES.get(cells["modality"].lower())):
        raise ValueError(f"the modality must be visible or infrared, not {cells['modality']!r}")
    if (split := cells["split"].lower()) not in SPLITS:
        raise ValueError(
            f"the split must be train or test, not {cells['split']!r}. Each modality of the test rows queries the "
            "other, and --validation holds people out of the train rows"
        )
    path = clean_path(cells["path"])
    path = os.path.relpath(path, folder) if path.startswith("/") else path
    return Row(split, _label(cells["identity"]), modality, path, *(_label(cells.get(name, "")) for name in _OPTIONAL))


def _refuse_second_spelling(row: Row, cells: dict[str, str], spellings: dict[tuple[str, str], str]) -> None:
    """A spreadsheet writes a whole column in one way, so 1.001 beside 1001 may well be another label."""
    for name, plural in ("identity", "identities"), ("camera", "cameras"), ("track", "tracks"):
        if whole := _WHOLE_NUMBER.fullmatch(cells.get(name, "")):
            written = whole[1] if name == "identity" else whole[1].lstrip("0")
            if (first := spellings.setdefault((name, getattr(row, name)), written)) != written:
                one = "person" if name == "identity" else name
                raise ValueError(f"the {plural} {first} and {written} may be one {one} or two. Add a letter to either")


def read_manifest(file: Path) -> list[Row]:
    """Its rows, sorted, so that their order in the file changes nothing."""
    names, records = _table(file)
    if others := [name for name in names if name and name not in _REQUIRED + _OPTIONAL]:
        log.info("%s: passed over the columns %s.", file.name, some(others))
    width = max(place for place, name in enumerate(names, 1) if name)
    rows: dict[str, tuple[Row, int]] = {}
    spellings: dict[tuple[str, str], str] = {}
    for line, values in records:
        cells = dict(zip(names, values, strict=False))
        try:
            if any(values[width:]):
                raise ValueError("it has more cells than the header. Put quotation marks round a path with a comma")
            row = _row(cells, file.parent)
            if row.path in rows:
                raise ValueError(f"{row.path} is on line {rows[row.path][1]} too")
            _refuse_second_spelling(row, cells, spellings)
        except ValueError as fault:
            raise UserError(f"{file}, line {line}: {fault}") from None
        rows[row.path] = row, line
    if not rows:
        raise UserError(f"{file} lists no image")
    for split in SPLITS:
        for name in _OPTIONAL:
            lines = {bool(getattr(row, name)): line for row, line in reversed(rows.values()) if row.split == split}
            if len(lines) > 1:
                raise UserError(f"{file}, line {lines[False]}: its {name} is empty, unlike that of line {lines[True]}")
    return sorted(row for row, _ in rows.values())
