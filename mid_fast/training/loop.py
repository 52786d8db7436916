"""A run's steps, epoch by epoch, with its checkpoints and callbacks."""

import copy
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from mid_fast.data.batches import Batches
from mid_fast.evaluation.results import Metrics
from mid_fast.ops.autotune.autotuner import Tuner
from mid_fast.ops.autotune.cache import fingerprint
from mid_fast.ops.autotune.dispatch import has_triton, use_kernels
from mid_fast.runtime import processes
from mid_fast.training.extra_losses import Loss
from mid_fast.training.feed import Feed
from mid_fast.training.health import Health
from mid_fast.training.interruptions import deliver, held_signals, interruptible
from mid_fast.training.journal import Callback, Journal
from mid_fast.training.run import Run
from mid_fast.training.stepper import Stepper

log = logging.getLogger(__name__)

_MOST_UNSAVED_SECONDS = 600
_SAVE_NOW = 1  # below every signal that stops a run, so that the processes can agree by taking the largest


class Loop:
    """Takes a run from the step that it has reached to its end."""

    def __init__(self, run: Run, losses: Mapping[str, Loss] | None = None) -> None:
        self.run, self.config, self.progress, device = run, run.config, run.progress, run.device
        tuner, self._card = Tuner(self.config.kernels), fingerprint(device) if has_triton(device) else "none"
        tuner.choices = dict(self.progress.kernels.get(self._card, {}))
        feed = Feed(Batches.from_store(run.data.store, run.data.for_network, self.config, device))
        self.stepper = Stepper(run.objective, feed, tuner, losses=losses)
        if self.progress.step:
            self.stepper.restore(run.resumed, self.progress.loss_scale)
        run.weights, run.resumed = self.stepper.model_tensors(), {}
        self._total_steps = self.config.epochs * self.stepper.steps_per_epoch
        self._advance(0)
        self.journal = Journal(run.folder, self.stepper, self.progress.step)
        self.health = Health(self.stepper, self.progress.step)

    def _advance(self, steps: int) -> None:
        self.progress.step += steps
        epochs, rest = divmod(self.progress.step, self.stepper.steps_per_epoch)
        self.run.epoch = round(epochs + rest / self.stepper.steps_per_epoch, 3) if rest else epochs

    def train(self, callbacks: Sequence[Callback] = ()) -> Metrics | None:
        """Trains to the last epoch, and returns the scores if there is anything to score."""
        if extended := self.progress.step < self._total_steps:
            self.run.fitted = {}
        with ExitStack() as held:
            with self.stepper.prepared(), held_signals() as caught:
                self._note_kernels()
                held.enter_context(self.journal)
                stopped_by = self._take_steps(caught, callbacks)
            if stopped_by:
                log.info("Saved at step %d. Continue with --resume --out %s", self.progress.step, self.run.folder)
                deliver(stopped_by)
            with use_kernels(self.stepper.route.tuner):
                metrics = self.run.conclude(bool(self.stepper.feed.batches.config.invert), self.save, extended)
            if metrics:
                self.journal.scored(metrics)
            return metrics

    def _note_kernels(self) -> None:
        tuner = self.stepper.tuner
        if tuner.choices:
            self.progress.kernels = {self._card: tuner.choices}
            summary = tuner.summary() if self.stepper.route.tuner is tuner else "the whole step runs on the library"
            log.info("Kernels (%s): %s.", self.config.kernels, summary)

    def _take_steps(self, caught: list[int], callbacks: Sequence[Callback]) -> int:
        """Returns the signal that stopped it, or 0."""
        config, progress = self.config, self.progress
        saved_at = self._clock = time.monotonic()
        while progress.step < self._total_steps:
            self.stepper.step(progress.step)
            self._advance(1)
            self.health.after(progress.step)
            self.journal.step_done(self.health.loss)

            overdue = time.monotonic() - saved_at > _MOST_UNSAVED_SECONDS
            request = processes.largest(max(caught, default=_SAVE_NOW * overdue))
            epoch, into_epoch = divmod(progress.step, self.stepper.steps_per_epoch)
            if not into_epoch:
                self._end_epoch(epoch)
            if request or (not into_epoch and (epoch % config.save_every == 0 or epoch == config.epochs)):
                self.save()
                saved_at = self._clock = time.monotonic()
            if callbacks and not into_epoch:
                self._call_back(callbacks)
            if request > _SAVE_NOW:
                return request
        return processes.largest(max(caught, default=0))  # during the last save or callback

    def _call_back(self, callbacks: Sequence[Callback]) -> None:
        """In the first process. An exception is how a callback stops a run early, so the run is saved first."""
        error = None
        try:
            with interruptible():
                for callback in callbacks if processes.number() == 0 else ():
                    callback(copy.deepcopy(self.progress.log[-1]))
        except BaseException as raised:  # `sys.exit` and Ctrl-C too
            error = raised
        if processes.largest(int(error is not None)):
            self.save()
            raise error or InterruptedError("a callback in the first process stopped the run")
        self._clock = time.monotonic()

    def _settle(self) -> None:
        """Waits for the device, checks the state and books the time spent on steps."""
        self.health.vouch_for(self.progress.step, self.stepper.tensors())
        self.progress.epoch_seconds += time.monotonic() - self._clock
        self.stepper.share_statistics()

    def _end_epoch(self, epoch: int) -> None:
        self._settle()
        progress, validation_map = self.progress, None
        if self.config.validation and epoch % self.config.validate_every == 0:
            with use_kernels(self.stepper.route.tuner):
                validation_map = self.run.score().metrics["results"]["validation/infrared_to_visible"]["mAP"]
        progress.log.append(self.journal.epoch_done(epoch, progress.epoch_seconds, validation_map))
        progress.epoch_seconds = 0
        self.stepper.totals.zero_()
        self.health.restart(progress.step)
        self._clock = time.monotonic()

    def save(self) -> None:
        """Writes the checkpoint, the model and the log as they now stand."""
        if self.progress.step % self.stepper.steps_per_epoch:
            self._settle()
        self.progress.loss_scale = self.stepper.loss_scale()
        self.run.save(self.stepper.tensors())
