"""A training run, from its checked settings to its scores."""

import copy
import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mid_fast.data.feed import Feed
from mid_fast.data.images import DECODING_VERSION
from mid_fast.data.provenance import refuse_leak, training_record
from mid_fast.model.saved import SavedModel
from mid_fast.ops.choice.cache import fingerprint
from mid_fast.ops.choice.dispatch import has_triton, use_kernels
from mid_fast.ops.choice.tuner import Tuner
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import write_json, write_text
from mid_fast.runtime.run_folder import CHECKPOINT_FILE, CONFIG_FILE, LOG_FILE, METRICS_FILE, REPORT_FILE
from mid_fast.runtime.tensorfile import under
from mid_fast.scoring.results import Metrics
from mid_fast.serving.encoder import Encoder
from mid_fast.serving.evaluation import EvaluationSet, Scored, score_encoder
from mid_fast.settings.config import Config
from mid_fast.settings.recipes import to_yaml
from mid_fast.training import checkpoint
from mid_fast.training.descriptor_choice import fit_descriptor
from mid_fast.training.extra_losses import Loss
from mid_fast.training.footprint import refuse_too_large
from mid_fast.training.health import Health
from mid_fast.training.interruptions import deliver, held_signals, interruptible
from mid_fast.training.journal import Callback, Journal, refuse_loss_names
from mid_fast.training.start import initialise, load_data, new_objective, weights_to_blend
from mid_fast.training.stepper import Stepper

log = logging.getLogger(__name__)

_MOST_UNSAVED_SECONDS = 600
_SAVE_NOW = 1  # below every signal that stops a run, so that the processes can agree by taking the largest


class Loop:
    """The caller must have claimed `folder`. A checkpoint in it is resumed."""

    def __init__(
        self, config: Config, folder: Path, device: torch.device, losses: Mapping[str, Loss] | None = None
    ) -> None:
        refuse_loss_names(losses or {})
        self.config, self.folder, self.device = config, folder, device
        if config.kernels == "custom" and device.type == "cuda" and not has_triton(device):
            raise UserError("kernels custom needs Triton, which cannot run here; use --kernels auto")
        refuse_too_large(config, device)
        data = self.data = load_data(config, folder)
        objective = new_objective(config, data.for_network)
        self.progress = checkpoint.Progress(
            asdict(config), checkpoint.data_fingerprint(data.store, data.train), processes.count(), [], DECODING_VERSION
        )
        self.progress.extra_losses = sorted(losses or {})
        tensors = None
        if (folder / CHECKPOINT_FILE).exists():
            tensors, saved = checkpoint.load_checkpoint(folder)
            checkpoint.refuse_other_run(folder, saved, self.progress)
            self.progress = replace(saved, config=asdict(config), data=self.progress.data, decoding=DECODING_VERSION)
            ancestors = saved.trained_on[:-1]
        else:
            ancestors = initialise(objective)
        self._start = under(tensors, "start") if tensors else weights_to_blend(objective)
        self._fitted: dict[str, torch.Tensor] = {}  # what `fit_descriptor` gave, after the last step
        self.progress.trained_on = [*ancestors, training_record(data.dataset, data.train, data.signatures(data.train))]
        if data.protocol:
            refuse_leak(
                self.progress.trained_on, data.dataset, data.protocol.samples, data.signatures(data.protocol.samples)
            )

        tuner, self._card = Tuner(config.kernels), fingerprint(device) if has_triton(device) else "none"
        tuner.choices = dict(self.progress.kernels.get(self._card, {}))
        self.stepper = Stepper(objective, Feed(data.store, data.for_network, config, device), tuner, losses=losses)
        if tensors:
            self.stepper.restore(tensors, self.progress.loss_scale)
            if self.progress.step == self._total_steps:  # fitted again, its bits could differ, and void its indexes
                self._fitted = under(tensors, "fitted")
        self.journal = Journal(folder, self.stepper, self.progress.step)
        self.health = Health(self.stepper, self.progress.step)

    @property
    def _total_steps(self) -> int:
        return self.config.epochs * self.stepper.steps_per_epoch

    def train(self, callbacks: Sequence[Callback] = ()) -> Metrics | None:
        """Trains to the last epoch, and returns the scores if there is anything to score."""
        processes.on_first(lambda: write_text(self.folder / CONFIG_FILE, to_yaml(self.config)))
        extended = self.progress.step < self._total_steps
        if (self.config.score_untrained or self.config.init) and self.data.protocol and not self.progress.step:
            parent = SavedModel.load(self.config.init).descriptor if self.config.init else {}
            self.progress.untrained = self.score(self.model().with_descriptor(parent)).metrics["results"]
        with ExitStack() as held:
            with self.stepper.prepared(), held_signals() as caught:
                self._note_kernels()
                held.enter_context(self.journal)
                stopped_by = self._take_steps(caught, callbacks)
            if stopped_by:
                log.info("Saved at step %d. Continue with --resume --out %s", self.progress.step, self.folder)
                deliver(stopped_by)
            if not extended:  # it may have been killed between its last checkpoint and these
                processes.on_first(self._write_results)
            return self._conclude(extended)

    def _conclude(self, extended: bool) -> Metrics | None:
        """Scores the trained model, and writes what follows from the scores."""
        if self.config.descriptor != "head" and not self._fitted:
            fit = self.model(), self._start, self.data, bool(self.stepper.feed.config.invert), self.device
            self._fitted = processes.on_first(lambda: fit_descriptor(*fit))
            self.save()
        scored = self.score() if self.data.protocol else None
        if scored and scored.calibration:
            processes.on_first(lambda: replace(self.model(), calibration=scored.calibration).save(self.folder))
        if extended:  # only now, so that an extension that fails costs nothing
            processes.on_first(self._remove_old_scores)
        if scored:
            if self.progress.untrained:
                scored.metrics["untrained"] = self.progress.untrained
            processes.on_first(lambda: write_json(self.folder / METRICS_FILE, scored.metrics))
            self.journal.scored(scored.metrics)
        if self.config.report:
            processes.on_first(lambda: self.write_report(scored))
        return scored.metrics if scored else None

    def write_report(self, scored: Scored | None) -> None:
        """It shows the people who were scored or, if there are none, some who were trained on."""
        from mid_fast.reporting.figures.subject import Subject
        from mid_fast.reporting.report import write_report  # imports matplotlib

        data = self.data
        samples = data.protocol.samples if data.protocol else data.train
        subject = Subject(samples, data.pixels, self.model(), data.protocol, scored)
        write_report(self.folder, subject, self.progress.log, self.progress.extra_losses)

    def _note_kernels(self) -> None:
        tuner = self.stepper.tuner
        if tuner.choices:
            self.progress.kernels = {self._card: tuner.choices}
            summary = tuner.summary() if self.stepper.route.tuner is tuner else "the whole step runs on the library"
            log.info("Kernels (%s): %s.", self.config.kernels, summary)

    def _remove_old_scores(self) -> None:
        """Those that will not be written again, and would pass for the longer run's."""
        for name, rewritten in (METRICS_FILE, self.data.protocol), (REPORT_FILE, self.config.report):
            if not rewritten:
                (self.folder / name).unlink(missing_ok=True)

    def _take_steps(self, caught: list[int], callbacks: Sequence[Callback]) -> int:
        """Returns the signal that stopped it, or 0."""
        config, progress = self.config, self.progress
        saved_at = self._clock = time.monotonic()
        while progress.step < self._total_steps:
            self.stepper.step(progress.step)
            progress.step += 1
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
            validation_map = self.score().metrics["results"]["validation/infrared_to_visible"]["mAP"]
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
        others = {"start": self._start, "fitted": self._fitted}
        tensors = self.stepper.tensors() | {f"{k}.{name}": t for k, part in others.items() for name, t in part.items()}
        processes.on_first(lambda: checkpoint.save_checkpoint(self.folder, tensors, self.progress))
        processes.on_first(self._write_results)

    def _write_results(self) -> None:
        self.model().save(self.folder)
        write_text(self.folder / LOG_FILE, "".join(json.dumps(entry) + "\n" for entry in self.progress.log))

    def model(self) -> SavedModel:
        """What a user would get if the run ended now."""
        epochs, steps = divmod(self.progress.step, self.stepper.steps_per_epoch)
        epoch = round(epochs + steps / self.stepper.steps_per_epoch, 3) if steps else epochs
        return SavedModel(self.config, self.stepper.model_tensors() | self._fitted, epoch, self.progress.trained_on)

    def score(self, model: SavedModel | None = None) -> Scored:
        """The scores of that model, or else the run's, on the validation or the test people."""
        data = self.data
        assert data.protocol
        encoder = Encoder(model or self.model(), str(self.device), flip=self.config.test_flip)
        with use_kernels(self.stepper.route.tuner):
            return score_encoder(EvaluationSet(data.dataset, data.protocol), encoder, data.pixels)
