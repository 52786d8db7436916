"""What a run trains on and is scored on, checked before any work starts."""

import logging
from collections import defaultdict

from mid_fast.data.layouts import Counts, Dataset, OwnDataset, Sample
from mid_fast.data.manifest import is_guess, person_of
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.config import Config
from mid_fast.settings.modality import MODALITIES

log = logging.getLogger(__name__)

_LEAST_HELD_OUT, _MOST_HELD_OUT, _RUN = 12, 64, 4


def announced(dataset: Dataset, split: str, samples: list[Sample]) -> list[Sample]:
    """Logs the split's counts, and the published ones where they differ."""
    counts, published = Counts.of(samples), dataset.published.get(split)
    differs = f" (this differs from the published {published})" if published not in (None, counts) else ""
    log.info(
        "%s, %s: %s%s", dataset.source.name if isinstance(dataset, OwnDataset) else dataset.name, split, counts, differs
    )
    if split != "train" and (lacking := _lacking_a_modality(samples)):
        log.warning("These identities cannot be matched, and serve only as distractors: %s", some(lacking))
    return samples


def split_for_training(dataset: Dataset, config: Config) -> tuple[list[Sample], list[Sample]]:
    """The training images, and those to score: the validation identities if there are any, else the test set."""
    train = announced(dataset, "train", dataset.train())
    lacking, guessed = _lacking_a_modality(train), has_guesses(train)
    if lacking and not train[0].track:
        raise UserError(f"every training identity needs both modalities; in {dataset.source}: {some(lacking, 50)}")
    if train and (absent := set(MODALITIES) - {sample.modality for sample in train}):
        raise UserError(f"{dataset.source} has no {absent.pop()} images to train on; it needs both modalities")
    if lacking and not guessed:
        log.warning("The network cannot train on these identities, which serve only the metric: %s", some(lacking))

    names = sorted(name for name in paired_identities(train) if not (guessed and is_guess(name)))
    if config.validation:
        # The last names, not a random draw: every seed gets the same split, and neighbours often share a scene.
        count = round(config.validation * len(names))
        if count < 2:
            raise UserError(f"validation {config.validation} holds out {count} of {len(names)} identities; it needs 2")
        names, held = names[:-count], set(names[-count:])
        scored = announced(dataset, "validation", [sample for sample in train if sample.identity in held])
        train = [sample for sample in train if person_of(sample.identity) not in held]
    elif isinstance(dataset, OwnDataset) and not dataset.has_test():
        advice = "That needs labelled people" if guessed else "--validation 0.2 would score it"
        log.warning("%s has no test split, so this run will not be scored. %s.", dataset.source, advice)
        scored = []
    elif not (scored := announced(dataset, "test", dataset.test())):
        raise UserError(f"{dataset.source} has no test images")

    if both := sorted({person_of(sample.identity) for sample in train} & {sample.identity for sample in scored}):
        raise UserError(f"these identities are in both train and test of {dataset.source}: {some(both)}")
    if len(names) < config.identities and not guessed:
        raise UserError(
            f"a batch needs {config.identities} identities, but {dataset.source} has {len(names)} to train on; "
            "add more, or lower --identities"
        )
    return train, scored


def held_out_identities(train: list[Sample], config: Config) -> set[str]:
    """Those on whom the descriptor is chosen; none if they would be too few, or if any identity is guessed.

    They are short runs of names, spread evenly: neighbours often share a scene, and a set may be sorted by viewpoint.
    """
    names = sorted(paired_identities(train))
    count = min(round(config.holdout * len(names)), _MOST_HELD_OUT, len(names) - config.identities)
    if config.descriptor == "head" or count < _LEAST_HELD_OUT or has_guesses(train):
        return set()
    return {names[index + index // _RUN * (len(names) - count) // -(-count // _RUN)] for index in range(count)}


def by_person(train: list[Sample]) -> list[Sample]:
    """Gives a track that was linked to a known identity that identity's own name."""
    return [sample._replace(identity=person_of(sample.identity)) if sample.track else sample for sample in train]


def has_guesses(train: list[Sample]) -> bool:
    """Whether any track's identity is guessed, or is still to be."""
    return any(sample.track and is_guess(sample.identity) for sample in train)


def paired_identities(samples: list[Sample]) -> set[str]:
    """Those that have images of both modalities."""
    first, second = ({sample.identity for sample in samples if sample.modality == m} for m in MODALITIES)
    return first & second - {""}


def _lacking_a_modality(samples: list[Sample]) -> list[str]:
    seen = defaultdict(set)
    for sample in samples:
        seen[sample.identity].add(sample.modality)
    return [f"{name} has no {m} image" for name, has in seen.items() for m in MODALITIES if m not in has]
