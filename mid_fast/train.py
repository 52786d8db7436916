"""Train MID. With no arguments, trains a small demo on synthetic figures."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from jsonargparse import ArgumentParser

from mid_fast.runtime import cli
from mid_fast.runtime.errors import UserError, out_of_memory
from mid_fast.runtime.run_folder import CONFIG_FILE, claim, new_folder
from mid_fast.settings import recipes
from mid_fast.settings.config import refuse_other_settings
from mid_fast.training import resolving

log = logging.getLogger("mid_fast")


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


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parser().parse_args(argv, defaults=False).as_dict()
    configs, out, resume = flags.pop("config", None) or [], flags.pop("out", None), flags.pop("resume", False)
    folder = Path(out).expanduser() if out else None
    before = None
    if resume:
        if folder is None:
            raise UserError("--resume needs --out, the run to continue")
        before = recipes.saved_config(folder / CONFIG_FILE)
        if not before and (folder / CONFIG_FILE).exists():  # the user's own file, put there to start the run
            configs = configs or [str(folder / CONFIG_FILE)]
        if not before and not configs and not flags:
            raise UserError(f"there is no run to resume in {folder}")
    resolved = resolving.resolve(configs, flags, before)
    if folder and before:
        refuse_other_settings(folder, before, resolved.config)
    _train(resolved, folder, resume)


def _train(resolved: resolving.Resolved, out: Path | None, resume: bool) -> None:
    name, config, origin = resolved
    with ExitStack() as held:
        if out and os.environ.get("RANK", "0") == "0":
            held.callback(claim(out, resume).release)
        log.info("%s; learning rate %g.", origin, config.lr)

        from mid_fast.reporting.table import before_and_after, score_table
        from mid_fast.runtime import hardware, processes
        from mid_fast.training.footprint import advice
        from mid_fast.training.loop import Run

        device = hardware.pick_device(config.device)
        hardware.keep_freed_memory()
        held.enter_context(processes.joined(device))
        folder = processes.on_first(lambda: out or new_folder(name))
        if not out and processes.number() == 0:
            held.callback(claim(folder, resume).release)

        try:
            metrics = Run(config, folder, device).finish()
        except (MemoryError, RuntimeError) as error:
            if not (what := out_of_memory(error)):
                raise
            images = ", or keep the images off it with --store disk" * (
                device.type == "cuda" and config.store != "disk"
            )
            raise UserError(f"{what}. {advice(config)}{images}") from None
        if processes.number() == 0:
            lines = [score_table(metrics), *before_and_after(metrics)] if metrics else []
            print(*lines, f"The run is in {folder}", sep="\n")


if __name__ == "__main__":
    cli.run(main)
