"""Resuming a run: which settings it takes, which checkpoint it loads, and what must not have changed.

Importing this does not import torch, so that other settings are refused at once.
"""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.run_folder import CHECKPOINT_FILE, CONFIG_FILE
from mid_fast.settings import recipes
from mid_fast.settings.config import Config, config_from_json
from mid_fast.settings.groups import RunningSettings

if TYPE_CHECKING:
    from torch import Tensor

    from mid_fast.training.checkpoint import Progress

# These do not change what is being trained, so a resumed run may set them anew.
# The checkpoint has its own record of the extra losses.
_FREE_ON_RESUME = {"data", "extra_losses", *(field.name for field in fields(RunningSettings))} - {
    "precision",
    "kernels",
}


def earlier_settings(run: Path | None, configs: list[str], has_flags: bool) -> tuple[Config | None, list[str]]:
    """The settings that the run began with, or None if it is still to begin; and the configs to apply over them."""
    if run is None:
        raise UserError("--resume needs --out, the run to continue")
    before = recipes.saved_config(run / CONFIG_FILE)
    if not before and (run / CONFIG_FILE).exists():  # the user's own file, put there to start the run
        configs = configs or [str(run / CONFIG_FILE)]
    if not (before or configs or has_flags):
        raise UserError(f"there is no run to resume in {run}")
    return before, configs


def resumed(run: Path, fresh: "Progress") -> tuple["dict[str, Tensor]", "Progress"]:
    """The tensors and the progress to go on from. With no checkpoint, they are none and `fresh`."""
    from mid_fast.training.checkpoint import load_checkpoint

    if not (run / CHECKPOINT_FILE).exists():
        return {}, fresh
    tensors, saved = load_checkpoint(run)
    _refuse_other_run(run, saved, fresh)
    return tensors, replace(saved, config=fresh.config, data=fresh.data, decoding=fresh.decoding)


def refuse_other_settings(run: Path, before: Config, now: Config) -> None:
    """Raises unless a run that began with the settings `before` may go on with those of `now`."""
    old, new = asdict(before), asdict(now)
    # Under the step schedule a longer run passes through the shorter one's every state, so it may be extended.
    free = _FREE_ON_RESUME | {"epochs"} if now.schedule == "step" and now.epochs > before.epochs else _FREE_ON_RESUME
    if changed := [
        f"{name} was {old[name]} and is now {new[name]}" for name in old if name not in free and old[name] != new[name]
    ]:
        raise UserError(f"cannot resume {run} with other settings: {'; '.join(changed)}")


def _refuse_other_run(run: Path, saved: "Progress", now: "Progress") -> None:
    """Raises, naming the difference, unless `now` would continue the very run that was `saved`."""
    refuse_other_settings(run, config_from_json(saved.config), config_from_json(now.config))
    if saved.processes != now.processes:
        raise UserError(
            f"cannot resume {run} with {now.processes} processes: it began with {saved.processes}, which set its batch"
        )
    if saved.extra_losses != now.extra_losses:
        raise UserError(
            f"cannot resume {run} with the extra losses {now.extra_losses}: it began with {saved.extra_losses}. "
            "Give mid_fast.Trainer the same losses, and resume=True"
        )
    # Another decoder may rightly give other pixels for the same files, and then only their counts can be compared.
    compared = slice(None if saved.decoding == now.decoding else 1)
    differences = {
        "new identities": now.data.keys() - saved.data.keys(),
        "missing identities": saved.data.keys() - now.data.keys(),
        "identities whose images changed": {
            n for n in now.data.keys() & saved.data.keys() if now.data[n][compared] != saved.data[n][compared]
        },
    }
    if found := [f"{kind}: {some(sorted(names))}" for kind, names in differences.items() if names]:
        raise UserError(f"cannot resume {run} with other training data ({now.config['data']}); {'; '.join(found)}")
