"""Telling infrared from visible pictures by their pixels."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import cv2
import numpy as np

from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import INFRARED, MODALITY_NAMES, VISIBLE

log = logging.getLogger(__name__)

# In grey levels. Thermal video stays under 0.7, and nearly all colour crops are above 2. But a colour camera gives 0.9
# to 1.4 for someone in grey on grey ground, so a crop between the first value and the last is doubtful.
_GREY, _DIVIDE, _COLOURFUL = 0.8, 1.4, 3.0
_STEEPEST_TINT = 0.3  # of chroma for each level of brightness
_STRAYS = 0.05  # a colour camera may see this share of crops that are all grey
_ENOUGH = 32  # crops in a folder, for it to be judged without the folders around it
TYPICAL = {INFRARED: 0.0, VISIBLE: _COLOURFUL}  # stands for the colourfulness of a crop that is not read again


class Seen(NamedTuple):
    """A picture that has been read."""

    name: str
    folder: str
    colour: float  # its `colourfulness`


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


def is_doubtful(colour: float) -> bool:
    """Whether a picture of that `colourfulness` could be of either modality."""
    return _GREY < colour < _COLOURFUL


def modalities_among(doubtful: Sequence[Seen], seen: Sequence[Seen]) -> list[str]:
    """The modality of each doubtful picture, from its folder's name or from all the pictures `seen` there."""
    by_folder, below = defaultdict(list), defaultdict(list)
    for picture in seen:
        by_folder[picture.folder].append(picture.colour)
    for folder, colours in by_folder.items():
        for around in _outwards(folder):
            below[around].append(colours)

    around_divides: dict[str, float] = {}
    divides = {}
    for folder in {picture.folder for picture in doubtful}:
        divide = _divide(np.array(by_folder[folder]))
        if divide is None:  # such as the folder of one person in grey
            around = next((f for f in _outwards(folder) if sum(map(len, below[f])) >= _ENOUGH), _outwards(folder)[-1])
            if around not in around_divides:
                around_divides[around] = _divide(np.concatenate(below[around]), alone=False) or _DIVIDE
            divide = around_divides[around]
        divides[folder] = divide
    return [named_modality(p.folder) or (VISIBLE if p.colour > divides[p.folder] else INFRARED) for p in doubtful]


def _outwards(folder: str) -> list[str]:
    return [folder, *map(str, PurePath(folder).parents)]


def _divide(colours: np.ndarray, alone: bool = True) -> float | None:
    """The colourfulness above which a doubtful picture among these is visible. None if too few of them are plain.

    Unless they are one folder's `alone`, they may be from several cameras, and only a unanimous colour counts.
    """
    grey, colourful = colours[colours <= _GREY], np.count_nonzero(colours >= _COLOURFUL)
    if 2 * (len(grey) + colourful) <= len(colours):
        return None
    if len(grey) <= _STRAYS * len(colours):
        return _GREY
    if not alone:
        return None
    if colourful <= _STRAYS * len(colours):
        return _COLOURFUL
    # A camera that switches: its infrared pictures show how much colour its noise can give.
    return float(np.clip(2 * np.percentile(grey, 95), _GREY, _DIVIDE))


def named_modality(path: str) -> str | None:
    """What the folder at `path` says that it holds, or else its parent."""
    names = (MODALITY_NAMES.get(name.lower()) for name in PurePath(path).parts[:-3:-1])
    return next(filter(None, names), None)


def check_stated(stated: str, source: str, seen: Iterable[Seen]) -> None:
    """Refuses a modality that a folder's name, or part of the pictures, plainly contradicts.

    Where all contradict it, the camera may be a monochrome one or have a palette, which only the user can know.
    """
    verdicts, against = Counter[str | None](), []
    for name, folder, colour in seen:
        if (named := named_modality(folder)) not in (None, stated):
            raise UserError(f"{folder} is named as holding {named} images, not {stated}. State {named}, or rename it")
        plain = named or (None if is_doubtful(colour) else modality_of(colour))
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
