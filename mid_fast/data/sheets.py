"""The pictures that we draw for a person to look at. They are marked, since they may be saved among the crops."""

import os
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import replacing

SHEET_MAKER = "mid_fast contact sheet"


def is_sheet(path: str | Path) -> bool:
    """Whether `save_sheet` wrote that file."""
    if not os.fspath(path).lower().endswith(".png"):
        return False
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return b"Software\0" + SHEET_MAKER.encode() in file.read(256)  # the text comes straight after the header
    except OSError:
        return False


def refuse_other_file(path: Path, flag: str) -> None:
    """Raises if a sheet at `path` would replace anything but an earlier one."""
    if path.exists() and not is_sheet(path):
        raise UserError(f"{flag}: {path} exists and is not a contact sheet or a preview; choose another name")


def save_sheet(picture: Image.Image, path: Path) -> None:
    """As a PNG that is private to the user."""
    info = PngInfo()
    info.add_text("Software", SHEET_MAKER)
    with replacing(path, private=True) as scratch:
        picture.save(scratch, "PNG", pnginfo=info)
