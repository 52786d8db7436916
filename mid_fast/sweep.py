"""Run a table of the paper, RegDB's trials or several seeds, and print the mean and spread of the scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from jsonargparse import ArgumentParser

from mid_fast.data.layouts import detect_layout
from mid_fast.experiments.jobs import Job, data_stamp, run_jobs, summarise
from mid_fast.experiments.tables import RECIPE_AS_GIVEN, TABLES
from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import write_json
from mid_fast.scoring.results import Metrics
from mid_fast.settings import recipes
from mid_fast.settings.config import SYNTHETIC
from mid_fast.training import resolving


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m mid_fast.sweep", description=__doc__)
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="Holds the runs. Give it again to skip the finished ones.")
    add("--table", type=int, choices=list(TABLES), help="A table of the paper; without it, the recipe as given.")
    add("--seeds", type=int, nargs="+", metavar="N", help="Each row runs once for each.")
    add("--trials", type=int, nargs="+", metavar="N", help="RegDB's trials; the default is all ten.")
    add("--gpus", type=str, nargs="+", metavar="ID", help="One run at a time goes to each.")
    add("--config", action="append", metavar="NAME|FILE", help="As for training; applied to every row.")
    return recipes.add_settings(parser)


def _text(summary: list[dict[str, Any]]) -> str:
    from tabulate import tabulate

    from mid_fast.reporting.table import conditions

    def spread(value: dict[str, Any]) -> str:
        return f"{value['mean']:.2f}" + ("" if value["std"] is None else f" ± {value['std']:.2f}")

    rows = [
        {name: entry[name] for name in ("row", "setting", "runs")}
        | {name: spread(entry[name]) for name in ("rank1", "mAP", "mINP")}
        | {f"paper {name}": f"{value:.2f}" for name, value in (entry["paper"] or {}).items()}
        for entry in summary
    ]
    table = tabulate(rows, "keys", disable_numparse=True)
    return f"Scores in percent; {conditions(cast('Metrics', summary[0]))}.\n{table}"


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    flags = _parser().parse_args(argv, defaults=False).as_dict()
    own = {name: flags.pop(name, None) for name in ("out", "table", "seeds", "trials", "gpus", "config")}
    out, configs = Path(own["out"]).expanduser(), own["config"] or []
    common = resolving.resolve(configs, flags)[1]
    layout = "demo" if common.data == SYNTHETIC else detect_layout(Path(str(common.data))).recipe
    if own["trials"] and layout != "regdb":
        raise UserError("--trials is for RegDB, the only dataset that trains once for each trial")
    trials = own["trials"] or (range(1, 11) if layout == "regdb" and "trial" not in flags else [common.trial])

    stamps = {trial: data_stamp(replace(common, trial=trial)) for trial in trials}
    jobs = [
        Job(
            row,
            out / row.name / (f"trial_{trial}-seed_{seed}" if layout == "regdb" else f"seed_{seed}"),
            resolving.resolve(configs, flags | row.changes() | {"trial": trial, "seed": seed})[1],
            stamps[trial],
        )
        for row in TABLES.get(own["table"], [RECIPE_AS_GIVEN])
        for trial in dict.fromkeys(trials)
        for seed in dict.fromkeys(own["seeds"] or [common.seed])
    ]
    run_jobs(jobs, [gpu for given in own["gpus"] or [] for gpu in given.split(",")])
    summary = summarise(jobs, layout)
    write_json(out / (f"table_{own['table']}.json" if own["table"] else "summary.json"), summary)
    print(_text(summary))


if __name__ == "__main__":
    cli.run(main)
