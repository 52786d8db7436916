"""HTML pages that hold their own pictures."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mid_fast.runtime.files import write_text


def _picture_uri(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fills one of this folder's templates, in which `uri(pixels)` gives a picture. The file is private to the user."""
    from jinja2 import Environment, PackageLoader

    templates = Environment(loader=PackageLoader("mid_fast.reporting", "."), autoescape=True)
    write_text(path, templates.get_template(template).render(uri=_picture_uri, **values), private=True)
