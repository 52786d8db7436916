"""Everything a run needs before its first step: checked data, and the starting weights."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from mid_fast.data.layouts import Dataset, Manifest, Sample, open_dataset
from mid_fast.data.manifest import Row
from mid_fast.data.provenance import Record
from mid_fast.data.splits import by_person, has_guesses, held_out_identities, paired_identities, split_for_training
from mid_fast.data.store import ImageStore
from mid_fast.data.synthetic import write_synthetic
from mid_fast.evaluation.protocols import Protocol, protocol_for
from mid_fast.model.pretrained import load_pretrained
from mid_fast.model.saved import SavedModel
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError
from mid_fast.settings.config import NETWORK_SETTINGS, SYNTHETIC, Config
from mid_fast.training.objective import Objective

log = logging.getLogger(__name__)

_FREE_OF_PARENT = "stripes", "gem_p", "embedding", "last_stride"  # the backbone's weights do not depend on these


@dataclass(frozen=True)
class RunData:
    """A run's images, decoded, and how it is scored."""

    dataset: Dataset
    train: list[Sample]
    protocol: Protocol | None  # what the run is scored on
    store: ImageStore
    held_out: set[str]  # the training identities that serve the descriptor alone
    guessed: bool = False  # whether linking gave any training identity, in this run or in an earlier one

    @property
    def rows(self) -> list[Row]:
        """Those of its CSV file, if it is one."""
        return self.dataset.rows if isinstance(self.dataset, Manifest) else []

    @cached_property
    def for_network(self) -> list[Sample]:
        """The training images from which batches are drawn."""
        people = paired_identities(self.train) - self.held_out
        return [sample for sample in self.train if sample.identity in people]


def load_data(config: Config, run: Path) -> RunData:
    """Decodes the images to be scored too, so that a bad one stops the run now and not at its end."""
    root = Path(config.data or SYNTHETIC)
    if config.data == SYNTHETIC:
        root = run / "figures"
        log.info("Training on synthetic people (%s). Their scores say nothing about real images.", root)
        processes.on_first(lambda: write_synthetic(root))
    dataset = open_dataset(root, config.trial)
    train, scored = split_for_training(dataset, config)
    protocol = protocol_for(dataset, scored, config.validation > 0) if scored else None
    store = ImageStore(dataset.root, (sample.path for sample in train + scored), config.size)
    if held_out := held_out_identities(train, config):
        log.info("%d training identities are held out from the network, to choose its descriptor.", len(held_out))
    return RunData(dataset, by_person(train), protocol, store, held_out, has_guesses(train))


def initialise(objective: Objective) -> list[Record]:
    """Loads the starting weights, and returns the record of whom they were trained on."""
    config = objective.config
    if not config.init:
        if config.weights != "random":
            load_pretrained(objective.network.backbone, config)
        return []

    parent = SavedModel.load(config.init)
    for name in (name for name in NETWORK_SETTINGS if name not in _FREE_OF_PARENT):
        if (theirs := getattr(parent.config, name)) != getattr(config, name):
            raise UserError(f"init: {config.init} has {name} {theirs}, so this run cannot have {getattr(config, name)}")
    loaded: list[str] = []
    new: list[str] = []
    parts = {"network.backbone": objective.network.backbone, "network.head": objective.network.head}
    for prefix, module in (parts | {"agent": objective.agent} if objective.agent else parts).items():
        saved = parent.part(prefix)
        fits = {k: v.shape for k, v in saved.items()} == {k: v.shape for k, v in module.state_dict().items()}
        if fits or module is objective.network.backbone:
            module.load_state_dict(saved)
        (loaded if fits else new).append(prefix.removeprefix("network."))
    log.info("Loaded from %s: %s. New: %s.", config.init, ", ".join(loaded), ", ".join([*new, "classifiers"]))
    return parent.trained_on


def weights_to_blend(objective: Objective) -> dict[str, torch.Tensor]:
    """A copy of the backbone as it starts, if the settings blend it into the result. Random weights never are."""
    config = objective.config
    if not config.blend or config.descriptor == "head" or (config.weights == "random" and not config.init):
        return {}
    state = objective.network.backbone.state_dict(prefix="network.backbone.")
    return {name: tensor.clone() for name, tensor in state.items() if tensor.is_floating_point()}


def new_objective(config: Config, train: list[Sample]) -> Objective:
    """With the random weights of `config.seed`."""
    torch.manual_seed(config.seed)
    return Objective(config, max(len({sample.identity for sample in train}), 1))
