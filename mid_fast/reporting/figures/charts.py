"""Figures of numbers: the CMC, the scores' histograms, a t-SNE, and a run's curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

from mid_fast.evaluation.results import Result
from mid_fast.reporting.figures.subject import BLUE, COLUMN_WIDTH, GREEN, ORANGE, PURPLE, RED, SKY, Subject, evenly
from mid_fast.reporting.table import setting_title
from mid_fast.runtime.errors import needs
from mid_fast.settings.modality import MODALITIES

_MARKERS = "os^Dv<>"
_MOST_QUERIES, _MOST_GALLERY = 1000, 4000  # of the histograms
_TSNE_PEOPLE, _TSNE_IMAGES = 20, 10  # of each person and modality

Points = Sequence[tuple[float, float]]


def _chart(across: str, up: str, height: float = 2.5) -> tuple[Figure, Axes]:
    figure = Figure((COLUMN_WIDTH, height))
    axes = figure.add_axes((0.16, 0.42 / height, 0.81, 1 - 0.5 / height), xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves(across: str, up: str, lines: Mapping[str, Points]) -> Figure:
    """A line for each name, over whole numbers."""
    figure, axes = _chart(across, up)
    _draw_lines(axes, lines, "best")
    return figure


def _draw_lines(axes: Axes, lines: Mapping[str, Points], legend: Any) -> None:
    colours = cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, SKY, "black"], marker=list(_MARKERS))
    axes.set_prop_cycle(cycler(linestyle=["-", "--", ":"]) * colours)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), markersize=2.5 * (len(points) <= 30), linewidth=1, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.legend(axes.lines, list(lines), loc=legend, ncols=1 + len(lines) // 7)  # named, or _mine would be left out


def draw_cmc(axes: Axes, results: Mapping[str, Sequence[Result]]) -> None:
    """A curve for each name: the mean of its results."""
    means = {name: np.mean([result["cmc"] for result in each], 0).tolist() for name, each in results.items()}
    lines = {
        f"{name} (mAP {np.mean([result['mAP'] for result in results[name]]):.1f})": list(enumerate(curve, 1))
        for name, curve in means.items()
    }
    _draw_lines(axes, lines, "lower right" if min(curve[4] for curve in means.values()) > 45 else "best")
    axes.set(xlabel="rank", ylabel="matching rate (%)", ylim=(0, 102), xticks=[1, 5, 10, 15, 20])


def cmc(subject: Subject) -> Figure:
    """Each setting's matching rate against the rank."""
    assert subject.scored
    figure, axes = _chart("", "")
    draw_cmc(axes, {setting_title(name): [result] for name, result in subject.scored.metrics["results"].items()})
    return figure


def histograms(subject: Subject) -> Figure:
    """The cosines of the first setting's pairs, under its camera rule."""
    assert subject.protocol
    setting, ids = subject.protocol.settings[0], subject.protocol.identities()
    queries, gallery = setting.trials[0]
    queries = np.array(evenly(queries[np.isin(ids[queries], ids[gallery])].tolist(), _MOST_QUERIES))
    gallery = np.array(evenly(gallery.tolist(), _MOST_GALLERY))
    cosines, same = subject.features[queries] @ subject.features[gallery].T, ids[queries, None] == ids[gallery]
    kept, edges = setting.kept(ids, queries, gallery), np.histogram_bin_edges(cosines.astype(float), 50)

    figure, axes = _chart(f"cosine: {setting_title(setting.name)}", "density")
    for label, pairs, colour in ("different people", ~same, ORANGE), ("same person", same, BLUE):
        if len(values := cosines[pairs & kept]):
            density = np.histogram(values, edges, density=True)[0]
            axes.stairs(density, edges, fill=True, color=colour, alpha=0.55, label=f"{label}, mean {values.mean():.2f}")
            axes.axvline(values.mean(), ymax=0.8, color=colour, linestyle="--", linewidth=1)
    axes.set_ylim(top=1.25 * axes.get_ylim()[1])
    axes.legend(loc="upper right")
    return figure


def tsne(subject: Subject) -> Figure:
    """Some people's embeddings in two dimensions: a colour for each person, and a marker for each modality."""
    with needs("figures", "the t-SNE"):
        from sklearn.manifold import TSNE

    assert subject.scored
    groups: dict[tuple[str, str], list[int]] = {
        (who, m): [] for who in subject.people(_TSNE_PEOPLE) for m in MODALITIES
    }
    for row, sample in enumerate(subject.samples):
        groups.get((sample.identity, sample.modality), []).append(row)
    chosen = [evenly(rows, _TSNE_IMAGES) for rows in groups.values()]
    features = subject.scored.features[np.concatenate(chosen)]
    start = "pca" if min(features.shape) > 2 else "random"
    layout = TSNE(perplexity=min(30, len(features) / 3), metric="cosine", init=start, max_iter=500, random_state=0)
    places = np.split(layout.fit_transform(features), np.cumsum([len(rows) for rows in chosen])[:-1])

    figure = Figure((COLUMN_WIDTH, COLUMN_WIDTH))
    axes = figure.add_axes((0.02, 0.09, 0.96, 0.89), xticks=[], yticks=[])
    markers = dict(zip(MODALITIES, "ox", strict=True))
    for number, ((_, modality), points) in enumerate(zip(groups, places, strict=True)):
        person = number // len(MODALITIES)
        colour = colormaps["tab20"](2 * person % 20 + person // 10)  # the strong shades first
        axes.plot(*points.T, markers[modality], color=colour, markersize=3.5, markerfacecolor="none")
    keys = [Line2D([], [], linestyle="", marker=m, color="black", markerfacecolor="none") for m in markers.values()]
    figure.legend(keys, MODALITIES, loc="lower center", ncols=2, frameon=False)
    return figure
