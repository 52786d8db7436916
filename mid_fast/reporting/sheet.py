"""A search's answers with their pictures: a contact sheet, or one HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mid_fast.data.footage import cropped
from mid_fast.data.images import read_picture, resized
from mid_fast.data.sheets import SHEET_MAKER, refuse_other_file, save_sheet
from mid_fast.gallery.entries import Entry
from mid_fast.reporting.answers import CAUTION, Answer, Ranking, printable, remarks, short_name, whereabouts
from mid_fast.reporting.pages import write_page
from mid_fast.runtime.errors import UserError

_HEIGHT, _WIDTH, _GAP, _LINE = 144, 72, 12, 16
_CARD_WIDTH, _CARD_LINES, _COLUMNS = 3 * _WIDTH + 4, 5, 5
_STRIP, _SCENE = 3, 640  # the frames shown of a track, and the longer side of a whole one


class Card(NamedTuple):
    """One match, or a query."""

    pictures: list[np.ndarray]
    scene: np.ndarray | None  # of footage: a whole frame, with its box
    heading: str
    name: str
    details: tuple[str, ...] = ()
    remarks: str = ""
    whole_name: str = ""


def check_sheet_path(path: Path) -> None:
    """A sheet may replace an earlier sheet, and nothing else."""
    if path.suffix.lower() not in (".png", ".html"):
        raise UserError(f"--sheet must be a .png or an .html file, not {path}")
    if path.is_file() and path.suffix.lower() == ".html":
        with path.open("rb") as file:
            if f'content="{SHEET_MAKER}"'.encode() in file.read(256):
                return
    refuse_other_file(path, "--sheet")


def _scene(picture: np.ndarray, box: list[int]) -> np.ndarray:
    image = Image.fromarray(read_picture(picture)).convert("RGB")
    image.thumbnail((_SCENE, _SCENE))
    left, top, right, bottom = (round(edge * image.width / picture.shape[1]) for edge in box)
    ImageDraw.Draw(image).rectangle((left - 3, top - 3, right + 2, bottom + 2), outline="lime", width=3)
    return np.asarray(image)


def _card(entry: Entry | None, heading: str, name: str, notes: Sequence[str] = ()) -> Card:
    try:
        views = entry.views(_STRIP) if entry else []
    except UserError:  # they can no longer be read
        views = []
    crops = [resized(cropped(picture, box) if box else picture, (_HEIGHT, _WIDTH)) for picture, box in views]
    scene = next((_scene(picture, box) for picture, box in views[len(views) // 2 :] if box), None)
    whole_name = printable(entry.id) if entry else ""
    return Card(crops, scene, heading, printable(name), whereabouts(entry), ", ".join(notes), whole_name)


def _cards(ranking: Ranking) -> list[Card]:
    return [
        _card(match, f"{rank}.  score {match.score:.3f}", short_name(match), remarks(match, passed))
        for rank, (match, passed) in enumerate(zip(ranking.nearest, ranking.passed, strict=True), 1)
    ]


Section = tuple[Card, str, list[tuple[Ranking, list[Card]]]]  # a query, its scope, and its matches


def write_sheets(paths: list[Path], answers: list[Answer]) -> None:
    """Writes the answers to each path, as a page or a picture by its suffix."""
    sections: list[Section] = [
        (
            _card(answer.source, f"Query ({answer.modality})", answer.name),
            answer.scope,
            [(ranking, _cards(ranking)) for ranking in answer.rankings],
        )
        for answer in answers
    ]
    for path in paths:
        check_sheet_path(path)
        (_write_page if path.suffix.lower() == ".html" else _write_picture)(path, sections)


def _write_page(path: Path, sections: list[Section]) -> None:
    write_page(path, "answers.html", sections=sections, maker=SHEET_MAKER, caution=CAUTION)


def _write_picture(path: Path, sections: list[Section]) -> None:
    step_x, step_y, left = _CARD_WIDTH + _GAP, _HEIGHT + _CARD_LINES * _LINE + _GAP, _CARD_WIDTH + 3 * _GAP
    placed, notes, top = [], [(_GAP, _GAP, CAUTION)], 2 * _GAP + _LINE
    for query, scope, groups in sections:
        if scope:
            notes.append((left, top, scope))
            top += _LINE
        placed.append((_GAP, top + 2 * _LINE, query))
        for ranking, cards in groups:
            notes.append((left, top + 8, f"Among the {ranking.modality} entries. {ranking.note}"))
            top += 2 * _LINE
            placed += [
                (left + i % _COLUMNS * step_x, top + i // _COLUMNS * step_y, card) for i, card in enumerate(cards)
            ]
            top += -(-len(cards) // _COLUMNS) * step_y
        top += _GAP if groups else step_y + 2 * _LINE

    font = ImageFont.load_default(13)
    right = max(*(x + step_x for x, _, _ in placed), *(x + round(font.getlength(text)) + _GAP for x, _, text in notes))
    sheet = Image.new("RGB", (right, top), "white")
    draw = ImageDraw.Draw(sheet)
    for x, y, text in notes:
        draw.text((x, y), text, "black", font)
    for x, y, card in placed:
        for index, picture in enumerate(card.pictures):
            sheet.paste(Image.fromarray(picture), (x + index * (_WIDTH + 2), y))
        if not card.pictures:
            draw.rectangle((x, y, x + _WIDTH, y + _HEIGHT), "gainsboro")
            draw.text((x + _WIDTH / 2, y + _HEIGHT / 2), "no picture", "dimgrey", font, anchor="mm")
        lines = [(text, "black") for text in (card.heading, card.name, *card.details)] + [(card.remarks, "firebrick")]
        for index, (text, colour) in enumerate(lines):
            draw.text((x, y + _HEIGHT + 2 + index * _LINE), _ending(text, font), colour, font)
    save_sheet(sheet, path)


def _ending(text: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> str:
    """As much of the end of `text` as fits under a card."""
    candidates = (text if cut == 0 else f"...{text[cut:]}" for cut in range(len(text) + 1))
    return next(candidate for candidate in candidates if font.getlength(candidate) <= _CARD_WIDTH)
