"""Several methods' CMC curves in one figure."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from matplotlib.figure import Figure

from mid_fast.evaluation.results import Metrics
from mid_fast.reporting.figures import catalogue, charts
from mid_fast.reporting.figures.subject import COLUMN_WIDTH
from mid_fast.reporting.table import setting_title
from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import read_text
from mid_fast.runtime.run_folder import METRICS_FILE

Run = Metrics | str | os.PathLike[str]


def plot_cmc(
    runs: Mapping[str, Run | Sequence[Run]], file: str | os.PathLike[str], settings: Sequence[str] = ()
) -> None:
    """Draws a CMC curve for each method, with a panel for each evaluation setting.

    Args:
        runs: for each name in the legend, a run's folder, a `metrics.json` or what `score` returned. A list of
            them, such as one for each seed, is averaged.
        file: a .pdf or .png. It replaces only an earlier figure.
        settings: the keys of `results` to draw. The default is every one that some run has.

    Example:
        plot_cmc({"MID": ["runs/seed_0", "runs/seed_1"], "Ours": score(model, "RegDB")}, "cmc.pdf")
    """
    path = Path(file).expanduser()
    if path.suffix.lower() not in (".pdf", ".png"):
        raise UserError(f"{path} must end in .pdf or .png")
    if not catalogue.may_replace(path):
        raise UserError(f"{path} exists and is not one of mid_fast's figures; choose another name")
    results = {
        name: [_metrics(run)["results"] for run in (given if isinstance(given, list | tuple) else [cast("Run", given)])]
        for name, given in runs.items()
    }
    known = list(dict.fromkeys(setting for each in results.values() for run in each for setting in run))
    wanted = [settings] if isinstance(settings, str) else list(settings) or known
    if not wanted or set(wanted) - set(known):
        raise UserError(f"the runs have the settings [{some(known)}], so {wanted} cannot be drawn")

    columns, rows = min(len(wanted), 2), (len(wanted) + 1) // 2
    with catalogue.style():
        figure = Figure((COLUMN_WIDTH * columns, 2.7 * rows), layout="constrained")
        for place, setting in enumerate(wanted, 1):
            axes = figure.add_subplot(rows, columns, place, title=setting_title(setting))
            axes.spines[["top", "right"]].set_visible(False)
            found = {name: [run[setting] for run in each if setting in run] for name, each in results.items()}
            charts.draw_cmc(axes, {name: each for name, each in found.items() if each})
        catalogue.save(figure, path)


def _metrics(run: Run) -> Metrics:
    if not isinstance(run, str | os.PathLike):
        return run
    path = Path(run).expanduser()
    path = path / METRICS_FILE if path.is_dir() else path
    text = read_text(path)
    try:
        metrics = json.loads(text)
        if all("cmc" in result for result in metrics["results"].values()):
            return cast("Metrics", metrics)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} does not hold scores, as a run's {METRICS_FILE} does")
