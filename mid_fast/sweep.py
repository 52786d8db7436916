"""Run a table of the paper or your own, over seeds and GPUs, and give each score's mean and standard deviation."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from mid_fast.data.layouts import detect_layout
from mid_fast.experiments.jobs import Job, data_stamp, run_jobs
from mid_fast.experiments.rows import read_rows
from mid_fast.experiments.tables import RECIPE_AS_GIVEN, TABLES, Row
from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError
from mid_fast.settings import recipes
from mid_fast.settings.config import SYNTHETIC, Config
from mid_fast.training import resolving

log = logging.getLogger("mid_fast")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m mid_fast.sweep", description=__doc__)
    add = parser.add_argument
    add("--out", metavar="DIR", required=True, help="Holds the runs. Give it again to skip the finished ones.")
    add("--table", type=int, choices=list(TABLES), help="A table of the paper. With no table, the recipe as given.")
    add("--rows", metavar="FILE.yaml", help="Your own table: a name and its settings for each row.")
    add("--seeds", type=int, nargs="+", metavar="N", help="Each row runs once for each.")
    add("--trials", type=int, nargs="+", metavar="N", help="RegDB's trials; the default is all ten.")
    add("--gpus", type=str, nargs="+", metavar="ID", help="One run at a time goes to each.")
    add("--config", action="append", metavar="NAME|FILE", help="As for training. Several are merged, for every row.")
    return recipes.add_settings(parser)


def _rows(flags: dict[str, Any]) -> list[Row]:
    if flags["table"] and flags["rows"]:
        raise UserError("give --table or --rows, not both")
    if flags["rows"]:
        return read_rows(Path(flags["rows"]).expanduser())
    if flags["table"]:
        return TABLES[flags["table"]]
    configs, built_in = flags["config"] or [], recipes.recipe_names() + recipes.override_names()
    if sum(name not in built_in for name in configs) < 2:
        return [RECIPE_AS_GIVEN]
    log.warning("%s are merged into one row. To compare them, give each a row in --rows FILE.", " and ".join(configs))
    return [RECIPE_AS_GIVEN._replace(label=" + ".join(Path(name).stem for name in configs))]


def _config(row: Row, configs: list[str], flags: dict[str, Any]) -> Config:
    try:
        return resolving.resolve([*configs, row.recipe] if row.recipe else configs, flags | row.changes()).config
    except UserError as error:
        raise UserError(f"row {row.label!r}: {error}") from None


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    flags = recipes.parse_flags(_parser(), argv)
    own = {name: flags.pop(name, None) for name in ("out", "table", "rows", "seeds", "trials", "gpus", "config")}
    out, configs = Path(own["out"]).expanduser(), own["config"] or []
    rows = _rows(own)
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
            _config(row, configs, flags | recipes.typed({"trial": trial, "seed": seed})),
            stamps[trial],
        )
        for row in rows
        for trial in dict.fromkeys(trials)
        for seed in dict.fromkeys(own["seeds"] or [common.seed])
    ]
    run_jobs(jobs, [gpu for given in own["gpus"] or [] for gpu in given.split(",")])

    from mid_fast.experiments.summary import write_summary

    print(write_summary(jobs, layout, out / (f"table_{own['table']}" if own["table"] else "summary")))


if __name__ == "__main__":
    cli.run(main)
