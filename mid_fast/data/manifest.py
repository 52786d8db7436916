"""A dataset's CSV file: a row for each image. Tracks for training need no identity."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.listing import clean_path
from mid_fast.data.spreadsheet import Table, read_table
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import MODALITY_NAMES

log = logging.getLogger(__name__)

SPLITS = "train", "test"
# An identity that starts so was guessed by linking, and is never scored. The second is followed by a given one.
GUESS, GUESS_OF = "guess-", "guess-of-"
_REQUIRED, _OF_SOURCE, _OF_TIME = ("path", "modality"), ("camera", "track"), ("recording", "start", "end")
_READ = (*_REQUIRED, "identity", "split", *_OF_SOURCE)
# Passing over one of these would change the scores without a word.
_OTHER_NAMES = dict.fromkeys(("cam", "camid", "cameraid", "cameras"), "camera")
_OTHER_NAMES |= dict.fromkeys(("trackid", "tracklet", "trackletid", "tracks"), "track")
# These may or may not be the column that a file lacks.
_LOOKALIKES = {
    "identity": {"id", "ids", "identities", "pid", "person", "personid", "label", "subject", "name"},
    "split": {"set", "subset", "splits", "partition", "phase", "fold"},
}
_WHOLE_NUMBER = re.compile(r"'?(\d{1,30}|[1-9]\d{0,2}(?:[\s,.']\d{3}){1,9})(?:[.,]0{1,2})?")
_NO_VALUE = re.compile(r"nan|n/a|null|none|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)


class Row(NamedTuple):
    """One image. What the file does not give is empty."""

    split: str
    identity: str
    modality: str
    path: str  # relative to the file's folder
    camera: str = ""
    track: str = ""
    recording: str = ""
    start: str = ""
    end: str = ""

    @property
    def track_key(self) -> tuple[str, ...]:
        """Equal for the rows of one track, if their identities are."""
        return self.modality, self.camera, self.recording, self.track

    def span(self) -> tuple[str | None, float, float] | None:
        """Its track's clock, start and end. Dates share the clock None, and numbers count within their recording."""
        if not (texts := [text for text in (self.start, self.end) if text]):
            return None
        if all(re.fullmatch(r"\d+(\.\d*)?", text) for text in texts):
            return self.recording, float(texts[0]), float(texts[-1])
        try:
            return None, *(datetime.fromisoformat(texts[end]).timestamp() for end in (0, -1))  # type: ignore[return-value]
        except (ValueError, OverflowError):
            example = "2027-01-02T21:30:00"
            raise ValueError(
                f"start and end must be frame numbers, or times such as {example}: {some(texts)}"
            ) from None


def is_guess(identity: str) -> bool:
    """Whether no person has confirmed it. That includes none at all."""
    return not identity or identity.startswith(GUESS)


def person_of(identity: str) -> str:
    """The given identity that a track is guessed to have, or else `identity` itself."""
    return identity.removeprefix(GUESS_OF)


def open_table(file: Path) -> Table:
    """A dataset's CSV file, with its header checked."""
    names = (table := read_table(file, _REQUIRED, _OTHER_NAMES)).names
    if twice := [name for name in _READ if names.count(name) > 1]:
        raise UserError(f"{file} has two columns for {twice[0]}")
    for name, lookalikes in _LOOKALIKES.items():
        if name not in names and (found := sorted(lookalikes.intersection(names))):
            raise UserError(f"{file}: it lacks {name}. Rename {found[0]} if that is it, or else add an empty column")
    if "identity" not in names and "track" not in names:
        raise UserError(f"{file} needs a column for identity or for track")
    return table


def check_name(name: str) -> None:
    """Raises ValueError, with the reason, unless a file can hold that name of a camera."""
    if not name.strip() or not name.isprintable():
        raise ValueError(f"{name!r} is empty, or is not plain text")
    _label(name.strip())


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
    if any("\n" in cells.get(name, "") or "\0" in cells.get(name, "") for name in _READ):
        raise ValueError("a cell holds a line break or a zero byte. Is a quotation mark left open?")
    if not (modality := MODALITY_NAMES.get(cells["modality"].lower())):
        raise ValueError(f"the modality must be visible or infrared, not {cells['modality']!r}")
    if (split := cells.get("split", "").lower()) not in (*SPLITS, ""):
        raise ValueError(
            f"the split must be train or test, not {cells['split']!r}. Each modality of the test rows queries the "
            "other, and --validation holds people out of the train rows"
        )
    path = clean_path(cells["path"])
    path = os.path.relpath(path, folder) if path.startswith("/") else path
    identity, camera, track = (_label(cells.get(name, "")) for name in ("identity", *_OF_SOURCE))
    return Row(split, identity, modality, path, camera, track, *(cells.get(name, "") for name in _OF_TIME))


def _completed(rows: dict[int, Row], file: Path) -> dict[int, Row]:
    """By line. An identity or a split that is given on one row of a track holds for its others."""
    tracks = defaultdict(list)
    for line, row in rows.items():
        tracks[row.track_key if row.track else line].append(line)
    for lines in tracks.values():
        for name in "identity", "split":
            given = {getattr(rows[line], name): line for line in reversed(lines)}
            if (empty := given.pop("", None)) is None:
                continue
            if len(given) > 1 or (name == "identity" and not rows[empty].track):
                others = f", and its track has several, on lines {some(sorted(given.values()))}" if given else ""
                raise UserError(f"{file}, line {empty}: its {name} is empty{others}")
            value = next(iter(given), "train" if name == "split" else "")
            rows |= {line: rows[line]._replace(**{name: value}) for line in lines}
    return rows


def _refuse_unusable(rows: dict[int, Row], file: Path) -> None:
    guessing = any(is_guess(row.identity) for row in rows.values())
    for line, row in rows.items() if guessing else ():
        try:
            row.span()
            if row.split == "test" and is_guess(row.identity):
                what = f"is {row.identity}, a guess" if row.identity else "is empty"
                raise ValueError(f"its identity {what}, but a test row needs one that a person has checked")
        except ValueError as fault:
            raise UserError(f"{file}, line {line}: {fault}") from None
    for split in SPLITS:
        for name in _OF_SOURCE:
            lines = {bool(getattr(row, name)): line for line, row in reversed(rows.items()) if row.split == split}
            if len(lines) > 1:
                raise UserError(f"{file}, line {lines[False]}: its {name} is empty, unlike that of line {lines[True]}")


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
    names, records, *_ = open_table(file)
    if others := [name for name in names if name and name not in (*_READ, *_OF_TIME, "certainty")]:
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
    by_line = _completed({line: row for row, line in rows.values()}, file)
    _refuse_unusable(by_line, file)
    return sorted(by_line.values())
