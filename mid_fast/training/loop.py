"""The training loop: steps, validation, logging, checkpoints and callbacks."""

import copy
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from mid_fast.data.batches import Batches
from mid_fast.evaluation.results import Metrics
from mid_fast.ops.autotune.autotuner import Autotuner
from mid_fast.ops.autotune.cache import fingerprint
from mid_fast.ops.autotune.dispatch import has_triton, use_kernels
from mid_fast.runtime import processes
from mid_fast.training.divergence import DivergenceCheck
from mid_fast.training.extra_losses import Loss
from mid_fast.training.feed import Feed
from mid_fast.training.interruptions import deliver, held_signals, interruptible
from mid_fast.training.logger import Callback, RunLogger
from mid_fast.training.run import Run
from mid_fast.training.step import Stepper

log = logging.getLogger(__name__)

_MOST_UNSAVED_SECONDS = 600
_SAVE_NOW = 1  # below every signal that stops a run, so that the processes can agree by taking the largest


class Loop:
    """Takes a run from the step that it has reached to its end."""

    def __init__(self, run: Run, losses: Mapping[str, Loss] | None = None) -> None:
        self.run, self.config, self.progress, device = run, run.config, run.progress, run.device
        tuner, self._gpu = Autotuner(self.config.kernels), fingerprint(device) if has_triton(device) else "none"
        tuner.choices = dict(self.progress.kernels.get(self._gpu, {}))
        feed = Feed(Batches.from_store(run.data.store, run.data.for_network, self.config, device))
        self.stepper = Stepper(run.objective, feed, tuner, losses=losses)
        if self.progress.step:
            self.stepper.restore(run.resumed, self.progress.loss_scale)
        run.weights, run.resumed = self.stepper.model_tensors(), {}
        self._total_steps = self.config.epochs * self.stepper.steps_per_epoch
        self._advance(0)
        self.logger = RunLogger(run.folder, self.stepper, self.progress.step)
        self.divergence = DivergenceCheck(self.stepper, self.progress.step)

    def _advance(self, steps: int) -> None:
        self.progress.step += steps
        epochs, rest = divmod(self.progress.step, self.stepper.steps_per_epoch)
        self.run.epoch = round(epochs + rest / self.stepper.steps_per_epoch, 3) if rest else epochs

    def train(self, callbacks: Sequence[Callback] = ()) -> Metrics | None:
        """The whole loop. It trains to the last epoch, and returns the scores if there is anything to score."""
        run, config, progress, stepper = self.run, self.config, self.progress, self.stepper
        if extended := progress.step < self._total_steps:
            run.fitted = {}
        with ExitStack() as held:
            with stepper.prepared(), held_signals() as signals:
                self._note_kernels()
                logger, request = held.enter_context(self.logger), 0
                saved_at = self._clock = time.monotonic()
                while progress.step < self._total_steps and request <= _SAVE_NOW:
                    stepper.train_step(progress.step)
                    self._advance(1)
                    self.divergence.after(progress.step)
                    logger.step_done(self.divergence.loss)

                    overdue = time.monotonic() - saved_at > _MOST_UNSAVED_SECONDS
                    request = processes.largest(max(signals, default=_SAVE_NOW * overdue))
                    epoch, into_epoch = divmod(progress.step, stepper.steps_per_epoch)
                    if not into_epoch:
                        self._settle()
                        progress.log.append(logger.epoch_done(epoch, progress.epoch_seconds, self._validate(epoch)))
                        progress.epoch_seconds, self._clock = 0, time.monotonic()
                        stepper.totals.zero_()
                        self.divergence.restart(progress.step)
                    if request or (not into_epoch and (epoch % config.save_every == 0 or epoch == config.epochs)):
                        self.save()
                        saved_at = self._clock = time.monotonic()
                    if callbacks and not into_epoch:
                        self._call_back(callbacks)
                stopped_by = processes.largest(max(signals, default=0))  # also during the last save or callback
            if stopped_by:
                log.info("Saved at step %d. Continue with --resume --out %s", progress.step, run.folder)
                deliver(stopped_by)

            with use_kernels(stepper.plan.tuner):
                metrics = run.conclude(bool(stepper.feed.batches.config.invert), self.save, extended)
            if metrics:
                logger.scored(metrics)
            return metrics

    def _note_kernels(self) -> None:
        tuner = self.stepper.tuner
        if tuner.choices:
            self.progress.kernels = {self._gpu: tuner.choices}
            summary = tuner.summary() if self.stepper.plan.tuner is tuner else "the whole step runs on cuDNN"
            log.info("Kernels (%s): %s.", self.config.kernels, summary)

    def _validate(self, epoch: int) -> float | None:
        """The validation mAP, if that epoch is to be scored."""
        if not self.config.validation or epoch % self.config.validate_every:
            return None
        with use_kernels(self.stepper.plan.tuner):
            return self.run.score().metrics["results"]["validation/infrared_to_visible"]["mAP"]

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
        self.divergence.check_state(self.progress.step, self.stepper.tensors())
        self.progress.epoch_seconds += time.monotonic() - self._clock
        self.stepper.share_statistics()

    def save(self) -> None:
        """Writes the checkpoint, the model and the log as they now stand."""
        if self.progress.step % self.stepper.steps_per_epoch:
            self._settle()
        self.progress.loss_scale = self.stepper.loss_scale()
        self.run.save(self.stepper.tensors())
