"""A CSV file with a header, as a script or a spreadsheet saves it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import read_text, write_text

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows, since a title or notes may come first
_FORMULA = re.compile(r"'*(?!-\d+$)[-=+@]")  # a spreadsheet would run such a cell, unless an apostrophe comes first


class Table(NamedTuple):
    """`names` are the header's cells in lower case, with only their letters and digits."""

    names: list[str]
    rows: Iterator[tuple[int, list[str]]]  # each that holds anything, with the number of its last line
    top: list[list[str]]  # the header as it is written, after any rows above it
    delimiter: str


def _records(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield reader.line_num, [c[1:] if c[:1] == "'" and _FORMULA.match(c) else c for c in cells]
    except csv.Error as error:
        raise UserError(f"{file}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def read_table(file: Path, required: Sequence[str], synonyms: Mapping[str, str]) -> Table:
    """The delimiter is whichever makes a row a header with the `required` columns."""
    text, fewest_missing = read_text(file), list(required)
    for delimiter in _DELIMITERS:
        records, top = _records(text, delimiter, file), []
        for _, cells in islice(records, _HEADER_WITHIN):
            top.append(cells)
            names = [synonyms.get(name := re.sub(r"[\W_]", "", cell.lower()), name) for cell in cells]
            if not (missing := [name for name in required if name not in names]):
                return Table(names, records, top, delimiter)
            fewest_missing = min(fewest_missing, missing, key=len)
    raise UserError(f"{file} needs a header with the columns {', '.join(required)}; it lacks {some(fewest_missing)}")


def write_table(file: Path, rows: Iterable[Sequence[object]], delimiter: str = ",", private: bool = True) -> None:
    """Text stays text in a spreadsheet, which the byte-order mark tells that it is UTF-8."""
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in map(str, row)] for row in rows)
    write_text(file, "\ufeff" + text.getvalue(), private)
