"""A search's answers with their pictures: a contact sheet, or one HTML page."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mid_fast.data.images import resized
from mid_fast.data.sheets import SHEET_MAKER, refuse_other_file, save_sheet
from mid_fast.reporting.answers import CAUTION, Answer, Ranking, printable, remarks, short_name, strip, when
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import write_text

_HEIGHT, _WIDTH, _GAP, _LINE = 144, 72, 12, 16
_CARD_WIDTH, _CARD_LINES, _COLUMNS = 3 * _WIDTH + 4, 5, 5


class Card(NamedTuple):
    """One match, or a query."""

    pictures: list[np.ndarray]
    heading: str
    name: str
    details: tuple[str, ...] = ()
    remarks: str = ""
    whole_name: str = ""


def picture_uri(pixels: np.ndarray) -> str:
    """The picture as a JPEG that a page can hold."""
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def check_sheet_path(path: Path) -> None:
    """A sheet may replace an earlier sheet, and nothing else."""
    if path.suffix.lower() not in (".png", ".html"):
        raise UserError(f"--sheet must be a .png or an .html file, not {path}")
    if path.is_file() and path.suffix.lower() == ".html":
        with path.open("rb") as file:
            if f'content="{SHEET_MAKER}"'.encode() in file.read(256):
                return
    refuse_other_file(path, "--sheet")


def _cards(ranking: Ranking) -> list[Card]:
    return [
        Card(
            [resized(picture, (_HEIGHT, _WIDTH)) for picture in strip(match)],
            f"{rank}.  score {match.score:.3f}",
            printable(short_name(match)),
            tuple(map(printable, filter(None, (match.camera, when(match))))),
            ", ".join(remarks(match, passed)),
            printable(match.id),
        )
        for rank, (match, passed) in enumerate(zip(ranking.nearest, ranking.passed, strict=True), 1)
    ]


Section = tuple[Card, list[tuple[Ranking, list[Card]]]]


def write_sheets(paths: list[Path], answers: list[Answer]) -> None:
    """Writes the answers to each path, as a page or a picture by its suffix."""
    sections: list[Section] = [
        (
            Card(
                [resized(p, (_HEIGHT, _WIDTH)) for p in strip(answer.source)],
                f"Query ({answer.modality})",
                printable(answer.name),
            ),
            [(ranking, _cards(ranking)) for ranking in answer.rankings],
        )
        for answer in answers
    ]
    for path in paths:
        check_sheet_path(path)
        (_write_page if path.suffix.lower() == ".html" else _write_picture)(path, sections)


def _write_page(path: Path, sections: list[Section]) -> None:
    from jinja2 import Environment, PackageLoader

    template = Environment(loader=PackageLoader("mid_fast.reporting", "."), autoescape=True).get_template(
        "answers.html"
    )
    write_text(
        path, template.render(sections=sections, uri=picture_uri, maker=SHEET_MAKER, caution=CAUTION), private=True
    )


def _write_picture(path: Path, sections: list[Section]) -> None:
    step_x, step_y, left = _CARD_WIDTH + _GAP, _HEIGHT + _CARD_LINES * _LINE + _GAP, _CARD_WIDTH + 3 * _GAP
    placed, notes, top = [], [(_GAP, _GAP, CAUTION)], 2 * _GAP + _LINE
    for query, groups in sections:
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
