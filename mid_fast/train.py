"""Train MID. With no arguments, trains a small demo on synthetic people."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from mid_fast.evaluation.results import Metrics
from mid_fast.runtime import cli
from mid_fast.settings import recipes
from mid_fast.training.trainer import Trainer


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m mid_fast.train", description=__doc__)
    parser.add_argument(
        "--config",
        action="append",
        metavar="NAME|FILE",
        help=f"A recipe ({', '.join(recipes.recipe_names())}), an override ({', '.join(recipes.override_names())}) "
        "or a YAML file; may be repeated. The default suits the dataset and the machine.",
    )
    parser.add_argument("--out", metavar="RUN", help="The run's folder. The default is a new one under runs/.")
    parser.add_argument("--resume", action="store_true", help="Continue the run in --out.")
    return recipes.add_settings(parser)


def main(argv: Sequence[str] | None = None) -> Metrics | None:
    """Runs the command, and returns what `Trainer.fit` does."""
    trainer = Trainer(**recipes.parse_flags(_parser(), argv))
    metrics = trainer.fit()
    if cli.is_first_process():
        from mid_fast.reporting.table import before_and_after, score_table

        lines = [score_table(metrics), *before_and_after(metrics)] if metrics else []
        print(*lines, f"The run is in {trainer.out}", sep="\n")
    return metrics


if __name__ == "__main__":
    cli.run(main)
