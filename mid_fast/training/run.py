"""What a run does before its first step and after its last, and the files that it keeps."""

import json
import logging
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path

import torch

from mid_fast.data.images import DECODING_VERSION
from mid_fast.data.polarity import inversion_chance
from mid_fast.data.provenance import refuse_leak, training_record
from mid_fast.evaluation import calibration
from mid_fast.evaluation.evaluator import EvaluationSet, Scored, embed, score_encoder
from mid_fast.evaluation.results import Metrics
from mid_fast.inference.encoder import Encoder
from mid_fast.model.descriptor import Tensors
from mid_fast.model.saved import SavedModel
from mid_fast.reporting.links import Linked, write_links
from mid_fast.runtime import processes
from mid_fast.runtime.files import write_json, write_text
from mid_fast.runtime.run_folder import CONFIG_FILE, LINKS_FILE, LOG_FILE, METRICS_FILE, REPORT_FILE
from mid_fast.runtime.tensorfile import under
from mid_fast.settings.config import NETWORK_SETTINGS, Config
from mid_fast.settings.recipes import to_yaml
from mid_fast.training import checkpoint, guessing, resume
from mid_fast.training.descriptor_choice import fit_descriptor
from mid_fast.training.start import initialise, load_data, new_objective, weights_to_blend

log = logging.getLogger(__name__)

_LEAST_BATCHES = 3  # of linked people; on fewer, the network only forgets what it knew


class Run:
    """The caller must have claimed `folder`. A checkpoint in it is resumed. `losses` names the extra ones."""

    def __init__(self, config: Config, folder: Path, device: torch.device, losses: Collection[str] = ()) -> None:
        self.config, self.folder, self.device = config, folder, device
        data = self.data = load_data(config, folder)
        fingerprint = checkpoint.data_fingerprint(data.store, data.train)
        fresh = checkpoint.Progress(asdict(config), fingerprint, processes.count(), [], DECODING_VERSION)
        self.resumed, self.progress = resume.resumed(folder, replace(fresh, extra_losses=sorted(losses)))
        self._begin()
        if data.protocol:
            samples = data.protocol.samples
            refuse_leak(self.progress.trained_on, data.dataset, samples, data.store.signatures(samples))
        processes.on_first(lambda: write_text(folder / CONFIG_FILE, to_yaml(config)))
        if not all(sample.identity for sample in data.train):
            self._link()
        if (config.score_untrained or config.init) and data.protocol and not self.progress.step:
            self.progress.untrained = self.score(self._before_training()).metrics["results"]

    def _before_training(self) -> SavedModel:
        """The model that is being fine-tuned, at this run's input size, or else the starting weights."""
        if not self.config.init:
            return replace(self.model(), tensors=self.weights)
        parent = SavedModel.load(self.config.init)
        return replace(parent, config=replace(self.config, **{n: getattr(parent.config, n) for n in NETWORK_SETTINGS}))

    def _begin(self) -> None:
        """Makes the network and the agent, with a class for each person who is to be trained on."""
        data, resumed = self.data, self.resumed
        if self.progress.guesses:
            self.data = guessing.with_identities(data, self.progress.guesses["identities"])
        self.objective = new_objective(self.config, self.data.for_network)
        if resumed:
            self.objective.load_state_dict({name: resumed[name] for name in self.objective.state_dict()})
        ancestors = self.progress.trained_on[:-1] if resumed else initialise(self.objective)
        self.progress.trained_on = [
            *ancestors,
            training_record(data.dataset, data.train, data.store.signatures(data.train)),
        ]
        self.weights: Tensors = self.objective.state_dict()  # with `epoch`, kept up to date by whoever takes the steps
        self.epoch: float = 0
        self._start = under(resumed, "start") if resumed else weights_to_blend(self.objective)
        self.fitted = under(resumed, "fitted")  # fitted again, its bits could differ, and void the model's indexes

    def _link(self) -> None:
        progress = self.progress
        if not progress.guesses:
            progress.guesses = processes.on_first(
                lambda: guessing.guess_identities(self.model(), self.data, self.device)
            )
            self._begin()
            self.save(self.weights)
        data, linked = self.data, Linked(guessing.tracks_of(self.data), **progress.guesses)
        if processes.on_first(lambda: not (self.folder / LINKS_FILE).exists()):  # or a person may have corrected it
            processes.on_first(
                lambda: write_links(self.folder, linked, data.dataset.root, data.rows, data.store.pixels)
            )

    def _has_enough_people(self) -> bool:
        people = len({sample.identity for sample in self.data.for_network})
        return people >= self.config.identities * (_LEAST_BATCHES if self.data.guessed else 1)

    @property
    def takes_steps(self) -> bool:
        """If not, it is complete with `conclude`."""
        return self.config.epochs > 0 and self._has_enough_people()

    def model(self) -> SavedModel:
        """What a user would get if the run ended now."""
        return SavedModel(self.config, self.weights | self.fitted, self.epoch, self.progress.trained_on)

    def score(self, model: SavedModel | None = None) -> Scored:
        """The scores of that model, or else the run's, on the validation or the test people."""
        data = self.data
        assert data.protocol
        encoder = Encoder(model or self.model(), str(self.device), flip=self.config.test_flip)
        return score_encoder(EvaluationSet(data.dataset, data.protocol), encoder, data.store.pixels)

    def save(self, state: Tensors) -> None:
        """Writes the checkpoint, with all that training changes in `state`, and then the model and the log."""
        others = {"start": self._start, "fitted": self.fitted}
        tensors = state | {f"{prefix}.{name}": t for prefix, part in others.items() for name, t in part.items()}
        processes.on_first(lambda: checkpoint.save_checkpoint(self.folder, tensors, self.progress))
        self._write_results()

    def _write_results(self, thresholds: calibration.Calibration | None = None) -> None:
        lines = "".join(json.dumps(entry) + "\n" for entry in self.progress.log)
        processes.on_first(lambda: replace(self.model(), calibration=thresholds or {}).save(self.folder))
        processes.on_first(lambda: write_text(self.folder / LOG_FILE, lines))

    def without_steps(self) -> Metrics | None:
        """Fits a descriptor to the starting weights."""
        if self.config.epochs:
            log.info("Too few people are linked between the modalities to train on, so only the metric is fitted.")
        thermal = self.config.invert
        if thermal == "auto":
            thermal = inversion_chance(self.data.store, self.data.for_network, not self._has_enough_people())
        return self.conclude(bool(thermal), lambda: self.save(self.weights))

    def conclude(self, thermal: bool, save: Callable[[], None], extended: bool = False) -> Metrics | None:
        """Fits the descriptor, scores the model, and writes what follows. An `extended` run has just taken steps."""
        if (self.config.descriptor != "head" or not self.epoch) and not self.fitted:
            fit = self.model(), self._start if self.epoch else {}, self.data, thermal, self.device
            self.fitted = processes.on_first(lambda: fit_descriptor(*fit))
            save()
        scored = self.score() if self.data.protocol else None
        self._write_results(scored.calibration if scored else self._calibration_from_tracks())
        if extended:  # only now, so that an extension that fails costs nothing
            processes.on_first(self._remove_old_scores)
        if scored:
            if self.progress.untrained:
                scored.metrics["untrained"] = self.progress.untrained
            processes.on_first(lambda: write_json(self.folder / METRICS_FILE, scored.metrics))
        if self.config.report:
            processes.on_first(lambda: self.write_report(scored))
        return scored.metrics if scored else None

    def _calibration_from_tracks(self) -> calibration.Calibration:
        train = self.data.train
        if not train[0].track:
            return {}
        samples = [train[row] for row in calibration.calibration_rows(train)]
        features = embed(Encoder(self.model(), str(self.device)), samples, self.data.store.pixels)
        return calibration.calibrate(samples, features, guessed=True)

    def write_report(self, scored: Scored | None) -> None:
        """It shows the people who were scored or, if there are none, some who were trained on."""
        from mid_fast.reporting.figures.subject import Subject
        from mid_fast.reporting.report import write_report  # imports matplotlib

        data = self.data
        samples = data.protocol.samples if data.protocol else data.train
        subject = Subject(samples, data.store.pixels, self.model(), data.protocol, scored)
        write_report(self.folder, subject, self.progress.log, self.progress.extra_losses)

    def _remove_old_scores(self) -> None:
        """Those that will not be written again, and would pass for the longer run's."""
        for name, rewritten in (METRICS_FILE, self.data.protocol), (REPORT_FILE, self.config.report):
            if not rewritten:
                (self.folder / name).unlink(missing_ok=True)
