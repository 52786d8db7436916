"""A search as one picture: a row for each query, followed by its matches."""

from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from mid_fast.data.images import load_pixels
from mid_fast.errors import UserError
from mid_fast.files import replacing

_HEIGHT, _WIDTH, _GAP, _CAPTION = 160, 80, 8, 22
_MAKER = "mid_fast contact sheet"


def check_sheet_path(path: Path) -> None:
    """A sheet may replace an earlier sheet, and nothing else."""
    if path.suffix.lower() != ".png":
        raise UserError(f"--sheet must be a .png file, not {path}")
    with suppress(OSError), Image.open(path) as earlier:
        if earlier.info.get("Software") == _MAKER:
            return
    if path.exists():
        raise UserError(f"--sheet: {path} exists and is not a contact sheet; choose another name")


def write_sheet(path: Path, answers: list[tuple[str, list[tuple[str, float]]]]) -> None:
    """`answers` holds each query's path, with the paths and scores of its matches."""
    step_x, step_y = _WIDTH + _GAP, _HEIGHT + _CAPTION + _GAP
    columns = 1 + max(1, *(len(matches) for _, matches in answers))
    sheet = Image.new("RGB", (columns * step_x + 3 * _GAP, len(answers) * step_y + _GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, (query, matches) in enumerate(answers):
        top = _GAP + row * step_y
        cells = [
            (query, f"query {row + 1}"),
            *((p, f"{rank}: {score:.3f}") for rank, (p, score) in enumerate(matches, 1)),
        ]
        for column, (image, caption) in enumerate(cells):
            left = _GAP + column * step_x + 2 * _GAP * bool(column)
            try:
                sheet.paste(Image.fromarray(load_pixels(image, (_HEIGHT, _WIDTH))), (left, top))
            except UserError:  # an index outlives its images
                draw.text((left + _WIDTH / 2, top + _HEIGHT / 2), "file gone", "grey", font, anchor="mm")
            draw.text((left + _WIDTH / 2, top + _HEIGHT + 4), caption, "black", font, anchor="ma")
        if not matches:
            draw.text((3 * _GAP + step_x, top + _HEIGHT / 2), "no match", "black", font, anchor="lm")
    info = PngInfo()
    info.add_text("Software", _MAKER)
    with replacing(path, private=True) as scratch:
        sheet.save(scratch, "PNG", pnginfo=info)
