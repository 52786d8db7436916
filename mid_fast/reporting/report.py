"""`report.html`: one file with a run's scores, figures and curves."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from mid_fast.reporting import table
from mid_fast.reporting.figures import catalogue, charts, pictures
from mid_fast.reporting.figures.subject import COLUMN_WIDTH, Subject
from mid_fast.reporting.pages import write_page
from mid_fast.runtime.run_folder import REPORT_FILE
from mid_fast.settings.config import SYNTHETIC
from mid_fast.settings.departures import departures

_SCREEN_DPI = 170


class Panel(NamedTuple):
    """A figure as the page shows it. Without a picture, the caption says why."""

    title: str
    caption: str
    picture: str = ""
    wide: bool = False


def _panel(title: str, caption: str, figure: Figure, form: str = "png") -> Panel:
    content = base64.b64encode(catalogue.rendered(figure, form, _SCREEN_DPI)).decode()
    return Panel(title, caption, f"data:image/{form};base64,{content}", figure.get_figwidth() > COLUMN_WIDTH)


def _figures(subject: Subject) -> Iterator[Panel]:
    for kind, figure in catalogue.drawn(subject):
        if isinstance(figure, Figure):
            yield _panel(kind.title, kind.caption, figure, "jpeg" if kind.shows_people else "png")
        else:
            yield Panel(kind.title, f"Left out, since {figure}.")


def _curves(log: list[dict[str, Any]], extra_losses: Sequence[str], agent: bool) -> Iterator[Panel]:
    def of(*keys: str) -> dict[str, charts.Points]:
        return {key: [(line["epoch"], line[key]) for line in log if key in line] for key in keys}

    curves = [
        ("Network losses", "Each epoch's means.", of("identity_loss", "triplet_loss", *extra_losses)),
        ("Learning rate", "The head's, at each epoch's last step.", of("lr")),
        ("Validation mAP (%)", "On the people who were held out of training.", of("validation_mAP")),
    ]
    if agent and log:
        regions = range(len(log[0]["ratios"]))
        shares = {f"region {g + 1}": [(line["epoch"], line["ratios"][g]) for line in log] for g in regions}
        curves += [
            ("Agent losses", "Eq. 9 and Eq. 10.", of("actor_loss", "critic_loss")),
            ("Reward", "What a mixed image adds, and the share of pairs with any reward.", of("reward", "rewarded")),
            ("Visible share", "The actor's mean choice for each region, from the top down.", {**shares}),
            ("Spread of the ratios", "Their standard deviation over a batch's pairs.", of("ratio_std")),
        ]
    for title, caption, lines in curves:
        if all(lines.values()):
            yield _panel(title, caption, charts.curves("epoch", "", lines))


def write_report(run: Path, subject: Subject, log: list[dict[str, Any]], extra_losses: Sequence[str] = ()) -> None:
    """`subject` has the run's model, and `log` the lines of its log."""
    assert subject.model
    config, metrics = subject.model.config, subject.scored.metrics if subject.scored else None
    with catalogue.style():
        figures, curves = list(_figures(subject)), list(_curves(log, extra_losses, config.mixup == "agent"))
    write_page(
        run / REPORT_FILE,
        "report.html",
        name=run.resolve().name,
        synthetic=config.data == SYNTHETIC,
        metrics=metrics,
        table=table,
        figures=figures,
        queries=[subject.samples[query].path for query in pictures.example_queries(subject)] if metrics else [],
        curves=curves,
        departures=departures(config),
        settings=asdict(config),
    )
