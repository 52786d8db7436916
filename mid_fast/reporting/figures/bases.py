"""The figure of each modality's learned bases."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mid_fast.model.layers import MACDConv2d
from mid_fast.reporting.figures.subject import PAGE_WIDTH, Subject
from mid_fast.settings.modality import MODALITIES

_MOST_BASES = 9


def decomposed_layers(subject: Subject) -> list[MACDConv2d]:
    """The model's, from its input on."""
    layers = subject.model.network.modules() if subject.model else ()
    return [layer for layer in layers if isinstance(layer, MACDConv2d)]


def _tiles(axes: Axes, bases: np.ndarray, numbers: np.ndarray, names: list[str]) -> None:
    """(M, K, height, width) as M rows of K tiles, on one scale about 0."""
    _, _, height, width = bases.shape
    padded = np.pad(bases, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    sheet, limit = np.block([list(row) for row in padded])[:-1, :-1], np.abs(bases).max() or 1
    image = axes.imshow(sheet, cmap="PuOr_r", vmin=-limit, vmax=limit, interpolation="nearest")
    axes.set_facecolor("0.55")
    axes.set_xticks(np.arange(len(numbers)) * (width + 1) + (width - 1) / 2, map(str, numbers + 1))
    axes.set_yticks(np.arange(len(bases)) * (height + 1) + (height - 1) / 2, names)
    axes.tick_params(length=0)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.025, 1)), ticks=[-limit, 0, limit], format="%.2g")


def bases(subject: Subject) -> Figure:
    """Of the first and the last decomposed convolution, the bases in which the modalities differ most."""
    assert subject.model
    layers, names = decomposed_layers(subject), [*MODALITIES, *["mixed"] * (subject.model.config.mixup != "none")]
    shown = sorted({0, len(layers) - 1})
    figure = Figure((PAGE_WIDTH, 1.3 * len(shown)))
    for row, index in enumerate(shown):
        own = layers[index].bases.detach().numpy()[: len(names)]
        # All modalities start from the same bases, so what they learned shows only once their mean is taken off.
        apart = own - own.mean(0)
        numbers = np.sort(np.argsort(-np.square(apart).sum((0, 2, 3)), kind="stable")[:_MOST_BASES])
        title = f"convolution {index + 1} of {len(layers)}, {own.shape[2]}×{own.shape[3]}"
        for left, values, heading in (0.075, own, f"Bases of {title}"), (0.565, apart, "Less the modalities' mean"):
            axes = figure.add_axes((left, (len(shown) - row - 0.86) / len(shown), 0.34, 0.68 / len(shown)))
            axes.set_title(heading, fontsize=8)
            _tiles(axes, values[:, numbers], numbers, names)
    return figure
