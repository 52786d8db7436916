"""Telling infrared from visible pictures by their pixels."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

import cv2
import numpy as np

from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import INFRARED, MODALITY_NAMES, VISIBLE

log = logging.getLogger(__name__)

# In grey levels. Thermal video stays under 0.7, and the dullest colour crops at night are above 2.
_GREY, _DIVIDE, _COLOURFUL = 0.8, 1.4, 3.0
_STEEPEST_TINT = 0.3  # of chroma for each level of brightness
_STRAYS = 0.05  # a colour camera may see this share of crops that are all grey


def colourfulness(picture: np.ndarray) -> float:
    """How much the chroma varies, beyond a tint that is constant or grows with the brightness.

    Infrared cameras often have such a tint, which can be stronger than all the colour of a street at night.
    """
    if picture.ndim == 2:
        return 0.0
    step = max(min(picture.shape[:2]) // 48, 1)  # a whole frame need not be read
    small = cv2.resize(np.ascontiguousarray(picture[::step, ::step]), (8, 16), interpolation=cv2.INTER_AREA)
    rgb = small.reshape(-1, 3).astype(np.float32)
    rgb -= rgb.mean(0)
    brightness, chroma = rgb.mean(1), rgb[:, ::2] - rgb[:, 1:2]
    tint = (brightness @ chroma / (brightness @ brightness + 1)).clip(-_STEEPEST_TINT, _STEEPEST_TINT)
    return float(np.sqrt(np.square(chroma - brightness[:, None] * tint).sum(1).mean()))


def modality_of(colour: float) -> str:
    """What a picture of that `colourfulness` is taken for."""
    return VISIBLE if colour > _DIVIDE else INFRARED


def named_modality(path: str) -> str | None:
    """What the folder at `path` says that it holds, or else its parent."""
    names = (MODALITY_NAMES.get(name.lower()) for name in PurePath(path).parts[:-3:-1])
    return next(filter(None, names), None)


def check_stated(stated: str, source: str, seen: Iterable[tuple[str, str, float]]) -> None:
    """Refuses a modality that a folder's name, or part of the pictures, plainly contradicts.

    `seen` holds each picture's name, folder and colourfulness. Where all contradict it, the camera may be a monochrome
    one or have a palette, which only the user can know.
    """
    verdicts, against = Counter[str | None](), []
    for name, folder, colour in seen:
        if (named := named_modality(folder)) not in (None, stated):
            raise UserError(f"{folder} is named as holding {named} images, not {stated}. State {named}, or rename it")
        plain = named or (None if _GREY < colour < _COLOURFUL else modality_of(colour))
        verdicts[plain] += 1
        against += [name] * (plain not in (None, stated))
    if not against:
        return
    look, total = "have no colour" if stated == VISIBLE else "are in colour", verdicts.total()
    finding = (
        f"{len(against)} of the {total} pictures of {source} {look}, though stated to be {stated}: {some(against, 4)}"
    )
    if min(len(against), verdicts[stated]) > _STRAYS * total:
        raise UserError(f"{finding}. With the modality `auto`, each is told from its pixels")
    log.warning("%s. They are taken as %s. If they are not, the answers will be wrong: use `auto`.", finding, stated)
