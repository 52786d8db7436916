"""What a run tells its user: the opening lines, the progress bar, and each epoch's numbers."""

import logging
import time
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from mid_fast.evaluation.results import SCORE_NAMES, Metrics
from mid_fast.runtime import hardware, processes
from mid_fast.runtime.errors import UserError
from mid_fast.settings.departures import departures
from mid_fast.training.objective import STEP_METRICS
from mid_fast.training.optimisers import lr_factor
from mid_fast.training.step import Stepper

log = logging.getLogger(__name__)

Callback = Callable[[dict[str, Any]], object]  # is given each epoch's line of the log

_SECONDS_BETWEEN_LINES = 30  # where there is no terminal for a progress bar
_SECONDS_TO_FIRST_LINE = 10

_LOGGED = {
    *("epoch", "steps", "step", "train_seconds", "images_per_second", "peak_gib", "validation_mAP", "loss", "ratios"),
    "lr",
    *STEP_METRICS,
}


def refuse_loss_names(names: Iterable[object]) -> None:
    """An extra loss is logged under its name, which must therefore be free."""
    if bad := [name for name in names if not isinstance(name, str) or not name or name in _LOGGED]:
        raise UserError(f"a loss cannot be named {bad[0]!r}: choose a text that the log does not use already")


class RunLogger:
    """Open it with `with` for as long as the run takes steps and is scored."""

    def __init__(self, run: Path, stepper: Stepper, step: int) -> None:
        self._run, self._stepper, self._first_step = run, stepper, step
        config = self._config = stepper.objective.config
        self._images = config.identities * config.instances * stepper.objective.loss.modalities * processes.count()
        where = f"{hardware.describe(stepper.device)}, {str(stepper.dtype).removeprefix('torch.')}"
        log.info(
            "Run %s on %s; %d process(es), a global batch of %d images.", run, where, processes.count(), self._images
        )
        log.info("%d epochs of %d steps, from step %d.", config.epochs, stepper.steps_per_epoch, step)
        log.info("Departures from the paper's text: %s.", "; ".join(departures(config)) or "none")

    def __enter__(self) -> Self:
        steps, first = self._stepper.steps_per_epoch, processes.number() == 0
        self._board = None
        if first and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            # The purge hides epochs that a killed run logged after its last checkpoint.
            self._board = SummaryWriter(str(self._run / "tensorboard"), purge_step=self._first_step // steps + 1)
        total, done = self._config.epochs * steps * self._images, self._first_step * self._images
        self._bar = tqdm(total=total, initial=done, unit=" images", disable=None if first else True, dynamic_ncols=True)
        self._step, self._reported = self._first_step, (self._first_step, time.monotonic())
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        if self._board:
            self._board.close()

    def _peak_memory_gib(self) -> float:
        return hardware.peak_memory(self._stepper.device) / 2**30

    def step_done(self, loss: float) -> None:
        """Moves the progress bar or, with no terminal, prints a line now and then."""
        if self._step == self._first_step:  # later steps need no more, and asking takes time
            self._peak_gib = self._peak_memory_gib()
        self._bar.set_postfix_str(f"loss {loss:.3f}, {self._peak_gib:.1f} GiB at most", refresh=False)
        self._bar.update(self._images)
        self._step += 1
        if self._bar.n == self._bar.total:  # before the scoring prints anything
            self._bar.close()
            return
        (since, then), now = self._reported, time.monotonic()
        wait = (
            min(_SECONDS_BETWEEN_LINES, _SECONDS_TO_FIRST_LINE) if since == self._first_step else _SECONDS_BETWEEN_LINES
        )
        if self._bar.disable and now - then >= wait:
            total, pace = self._config.epochs * self._stepper.steps_per_epoch, (now - then) / (self._step - since)
            left = tqdm.format_interval(pace * (total - self._step))
            speed = f"{self._images / pace:.1f} images/s, {self._peak_memory_gib():.1f} GiB at most"
            log.info("step %d/%d: loss %.3f, %s, %s left", self._step, total, loss, speed, left)
            self._reported = self._step, now

    def epoch_done(self, epoch: int, seconds: float, validation_map: float | None) -> dict[str, Any]:
        """Reports the stepper's totals, and returns the epoch's line of log.jsonl."""
        steps, epochs = self._stepper.steps_per_epoch, self._config.epochs
        means = self._stepper.by_name(self._stepper.totals / steps)
        loss, speed, ratios = means["loss"], steps * self._images / seconds, means.pop("ratios")
        scalars = {"train_seconds": seconds, "images_per_second": speed, **means}
        scalars["lr"] = self._config.lr * lr_factor(self._config, epoch * steps - 1, steps)
        scalars["peak_gib"] = self._peak_gib = self._peak_memory_gib()
        text = f"epoch {epoch}/{epochs}: loss {loss:.3f}, lr {scalars['lr']:.3g}, {speed:.0f} images/s"
        text += f", {scalars['peak_gib']:.1f} GiB at most"
        text += "".join(f", {name} {means[name]:.3g}" for name in self._stepper.extra_losses.names)
        if validation_map is not None:
            scalars["validation_mAP"] = validation_map
            text += f", validation mAP {validation_map:.1f}"
        if self._config.mixup == "none":
            ratios = []

        self._reported = self._step, time.monotonic()
        with tqdm.external_write_mode():
            log.info("%s, %s left", text, tqdm.format_interval(seconds * (epochs - epoch)))
        if self._board:
            for name, value in (scalars | {f"ratio/region_{g}": ratio for g, ratio in enumerate(ratios, 1)}).items():
                self._board.add_scalar(name, value, epoch)
        return {"epoch": epoch, "steps": steps, "step": epoch * steps, **scalars, "ratios": ratios}

    def scored(self, metrics: Metrics) -> None:
        """Gives TensorBoard the final scores, and those from before training as epoch 0's."""
        if not self._board:
            return
        for epoch, results in (0, metrics.get("untrained", {})), (self._config.epochs, metrics["results"]):
            for setting, result in results.items():
                for name in SCORE_NAMES:
                    self._board.add_scalar(f"{setting}/{name}", result[name], epoch)
