"""Which figures there are, what each needs, and writing them."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from mid_fast.data.sheets import SHEET_MAKER
from mid_fast.reporting.figures import bases, charts, pictures
from mid_fast.reporting.figures.subject import Subject
from mid_fast.runtime.errors import MissingExtra, UserError
from mid_fast.runtime.files import replacing

log = logging.getLogger(__name__)

# The maker's name marks a file as one that may be replaced, and keeps its pictures out of any index.
_METADATA = {"png": {"Software": SHEET_MAKER}, "pdf": {"Creator": SHEET_MAKER, "CreationDate": None}}
_PRINT_DPI = 300


class Kind(NamedTuple):
    """One of the figures."""

    name: str  # of its files
    title: str
    caption: str
    draw: Callable[[Subject], Figure]
    suits: Callable[[Subject], object]
    shows_people: bool = False


KINDS = [
    Kind(
        "cmc",
        "CMC",
        "The share of queries with a true match at or above each rank.",
        charts.cmc,
        lambda subject: subject.scored,
    ),
    Kind(
        "histograms",
        "Same and different people",
        "The cosines between queries and the gallery. The less the two overlap, the better a threshold works.",
        charts.histograms,
        lambda subject: subject.scored,
    ),
    Kind(
        "tsne",
        "t-SNE",
        "A colour is a person. Where the modalities are bridged, each colour's circles and crosses lie together.",
        charts.tsne,
        lambda subject: subject.scored,
    ),
    Kind(
        "ranking",
        "Ranked results",
        "Evenly spaced queries, each with its nearest gallery images and their cosines, without re-ranking.",
        pictures.ranking,
        lambda subject: subject.scored and subject.pixels,
        shows_people=True,
    ),
    Kind(
        "activations",
        "Activation maps",
        "Where the backbone's last maps are strongest (red) and weakest (blue) in each image.",
        pictures.activations,
        lambda subject: subject.model and subject.pixels,
        shows_people=True,
    ),
    Kind(
        "mixup",
        "Mixed images",
        "Each pair and its mix. The numbers are each region's share of the visible image.",
        pictures.mixup,
        lambda subject: subject.model and subject.model.config.mixup != "none" and subject.pixels,
        shows_people=True,
    ),
    Kind(
        "bases",
        "Learned bases",
        "Each modality's spatial bases, and what sets them apart. Those that differ most are shown, by number.",
        bases.bases,
        bases.decomposed_layers,
    ),
]


def style() -> AbstractContextManager[None]:
    """Draw and render inside this. It sets the user's own style aside, and makes a `$` in a name just text."""
    sizes = {"font.size": 8, "axes.titlesize": 8, "legend.fontsize": 6.5, "xtick.labelsize": 7, "ytick.labelsize": 7}
    ours: Any = sizes | {"text.parse_math": False, "pdf.fonttype": 42}  # publishers refuse Type 3 fonts
    return matplotlib.style.context(["default", ours])


def drawn(subject: Subject) -> Iterator[tuple[Kind, Figure | MissingExtra]]:
    """Each figure that `subject` has the makings of, or the error that names the package it lacks."""
    for kind in (kind for kind in KINDS if kind.suits(subject)):
        try:
            yield kind, kind.draw(subject)
        except MissingExtra as error:
            yield kind, error


def rendered(figure: Figure, form: str, dpi: int) -> bytes:
    """The content of a file of that format."""
    for image in (image for axes in figure.axes for image in axes.images if image.get_interpolation() != "nearest"):
        image.set_interpolation("none" if form == "pdf" else "bilinear")  # a PDF then holds the pixels as they are
    quickly: Any = {"pil_kwargs": {"compress_level": 1}} if form == "png" else {}
    figure.savefig(content := io.BytesIO(), format=form, dpi=dpi, metadata=_METADATA.get(form), **quickly)
    return content.getvalue()


def _files(folder: Path) -> list[Path]:
    return [folder / f"{kind.name}.{form}" for kind in KINDS for form in _METADATA]


def may_replace(path: Path) -> bool:
    """Whether nothing is there, or an earlier figure."""
    return not path.exists() or (path.is_file() and SHEET_MAKER.encode() in path.read_bytes())


def save(figure: Figure, path: Path, private: bool = False) -> None:
    """For print, as PDF or PNG."""
    with replacing(path, private) as scratch:
        scratch.write_bytes(rendered(figure, path.suffix[1:].lower(), _PRINT_DPI))


def check_folder(folder: Path) -> None:
    """Figures may replace earlier figures, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--figures: {folder} is not a folder")
    for path in _files(folder):
        if not may_replace(path):
            raise UserError(f"--figures: {path} exists and is not one of mid_fast's figures; choose another folder")


def write_figures(folder: Path, subject: Subject) -> None:
    """Writes each as PDF and PNG. Earlier figures that this subject has none of go, or they would pass for its own."""
    check_folder(folder)
    written = []
    with style():
        for kind, figure in drawn(subject):
            if isinstance(figure, MissingExtra):
                log.warning("Left out: %s", figure)
                continue
            for form in _METADATA:
                written.append(folder / f"{kind.name}.{form}")
                save(figure, written[-1], kind.shows_people)
    for path in set(_files(folder)) - set(written):
        path.unlink(missing_ok=True)
    log.info("%s has, as PDF and PNG: %s.", folder, ", ".join(dict.fromkeys(path.stem for path in written)))
