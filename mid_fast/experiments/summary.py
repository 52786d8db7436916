"""A sweep's scores, as the mean and standard deviation over each row's runs: text, JSON, CSV, LaTeX and a CMC plot."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, cast

from tabulate import tabulate

from mid_fast.data.spreadsheet import write_table
from mid_fast.evaluation.results import Metrics
from mid_fast.experiments.jobs import Job
from mid_fast.reporting.table import conditions, setting_title
from mid_fast.runtime.files import read_text, write_json, write_text
from mid_fast.runtime.run_folder import METRICS_FILE

Summary = list[dict[str, Any]]  # an entry for each row and evaluation setting

_SCORES = {"rank1": "Rank-1", "mAP": "mAP", "mINP": "mINP"}
_CONDITIONS = "epoch", "flip", "rerank"
_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "\n": " "}


def write_summary(jobs: list[Job], layout: str, stem: Path) -> str:
    """Writes the files whose names begin with `stem`, and returns the table as text. The jobs must be finished."""
    from mid_fast.reporting.figures.comparison import plot_cmc  # imports matplotlib

    runs: dict[str, list[Metrics]] = defaultdict(list)
    for job in jobs:
        runs[job.row.label].append(json.loads(read_text(job.folder / METRICS_FILE)))
    papers = {job.row.label: (job.row.paper or {}).get(layout, {}) for job in jobs}
    summary = [
        _entry(label, setting, members, papers[label].get(setting))
        for label, members in runs.items()
        for setting in members[0]["results"]
    ]
    write_json(stem.with_suffix(".json"), summary)
    write_table(stem.with_suffix(".csv"), _csv_rows(summary), private=False)
    write_text(stem.with_suffix(".tex"), _latex(summary))
    for form in "pdf", "png":
        plot_cmc(runs, stem.with_name(f"{stem.name}_cmc.{form}"))
    return _text(summary)


def _entry(label: str, setting: str, runs: list[Metrics], paper: tuple[float, float] | None) -> dict[str, Any]:
    plain = cast("list[dict[str, Any]]", runs)
    entry = {"row": label, "setting": setting, "runs": len(runs)} | {name: plain[0][name] for name in _CONDITIONS}
    for name in _SCORES:
        values = [metrics["results"][setting][name] for metrics in plain]
        entry[name] = {"mean": fmean(values), "std": stdev(values) if len(values) > 1 else None}
    return entry | {"paper": paper and dict(zip(("rank1", "mAP"), paper, strict=True))}


def _spread(score: dict[str, Any]) -> str:
    return f"{score['mean']:.2f}" + ("" if score["std"] is None else f" ± {score['std']:.2f}")


def _text(summary: Summary) -> str:
    described = [conditions(cast("Metrics", entry)) for entry in summary]
    differ = len(set(described)) > 1
    rows = [
        {name: entry[name] for name in ("row", "setting", "runs")}
        | {name: _spread(entry[name]) for name in _SCORES}
        | {f"paper {name}": f"{value:.2f}" for name, value in (entry["paper"] or {}).items()}
        | ({"conditions": words} if differ else {})
        for entry, words in zip(summary, described, strict=True)
    ]
    return f"Scores in percent{'' if differ else f'; {described[0]}'}.\n{tabulate(rows, 'keys', disable_numparse=True)}"


def _csv_rows(summary: Summary) -> list[list[object]]:
    plain = "row", "setting", "runs", *_CONDITIONS
    scores = [(name, part) for name in _SCORES for part in ("mean", "std")]
    rows = [
        [*(entry[name] for name in plain), *("" if (v := entry[name][part]) is None else v for name, part in scores)]
        for entry in summary
    ]
    return [[*plain, *map("_".join, scores)], *rows]


def _latex(summary: Summary) -> str:
    """A `tabular` for the booktabs package, with a block of rows for each evaluation setting."""

    def line(*cells: str) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    lines = [r"\begin{tabular}{llccc}", r"\toprule", line("Method", "Setting", *_SCORES.values())]
    for setting in dict.fromkeys(entry["setting"] for entry in summary):
        lines.append(r"\midrule")
        for entry in (entry for entry in summary if entry["setting"] == setting):
            lines.append(line(entry["row"], setting_title(setting), *(_spread(entry[name]) for name in _SCORES)))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
