"""A run's guessed links: a page on which to check them, and a dataset's CSV file in which to correct them."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mid_fast.data.footage import spread
from mid_fast.data.manifest import Row
from mid_fast.data.spreadsheet import write_table
from mid_fast.evaluation.evaluator import PixelSource
from mid_fast.reporting.pages import write_page
from mid_fast.runtime.run_folder import LINKS_FILE, LINKS_PAGE

log = logging.getLogger(__name__)

_COLUMNS = "identity", "certainty", "track", "camera", "modality", "split", "recording", "start", "end", "path"
_MOST_SHOWN, _STRIP = 300, 3


class Linked(NamedTuple):
    """Each track's rows and identity, and the links, as two tracks' numbers and a certainty."""

    tracks: list[list[Row]]
    identities: list[str]
    links: Sequence[tuple[int, int, float]]

    def rows(self) -> Iterator[tuple[Row, float | str]]:
        """With each track's weakest link. A person's tracks are together, and the least certain person is first."""
        weakest = {end: certainty for *ends, certainty in sorted(self.links, key=lambda x: -x[2]) for end in ends}
        of_person = {self.identities[end]: weakest[end] for end in sorted(weakest, key=lambda end: -weakest[end])}
        order = sorted(enumerate(self.identities), key=lambda item: (of_person.get(item[1], math.inf), item[1]))
        for number, identity in order:
            first, *others = self.tracks[number]  # one cell holds for the track, so that one edit corrects it
            yield first._replace(identity=identity), weakest.get(number, "")
            yield from ((row, "") for row in others)


def write_links(run: Path, linked: Linked, root: Path, every_row: list[Row], pixels: PixelSource) -> None:
    """The file also has those of the dataset's rows that are in no track of `linked`. Their paths start at `root`."""

    def side(number: int) -> dict[str, object]:
        rows = linked.tracks[number]
        pictures = list(pixels([rows[place].path for place in spread(len(rows), _STRIP)]))
        return {"row": rows[0], "identity": linked.identities[number], "pictures": pictures}

    doubtful = sorted(linked.links, key=lambda link: link[2])[:_MOST_SHOWN]
    shown = [(certainty, side(first), side(second)) for first, second, certainty in doubtful]
    write_page(run / LINKS_PAGE, "links.html", shown=shown, total=len(linked.links), file=LINKS_FILE)

    in_tracks = {row.path for rows in linked.tracks for row in rows}
    rows = [*linked.rows(), *((row, "") for row in every_row if row.path not in in_tracks)]
    cells = (row._asdict() | {"path": root / row.path, "certainty": certainty} for row, certainty in rows)
    write_table(run / LINKS_FILE, [_COLUMNS, *([each[name] for name in _COLUMNS] for each in cells)])
    log.info("Check the links in %s. To correct them, edit %s and train on it.", run / LINKS_PAGE, run / LINKS_FILE)
