"""Training batches: decoded once, sampled P×K and augmented on the device.

A step's draws depend on the seed, the process and the step's number alone, so there is no random state to save.
"""

import operator
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from mid_fast import ops
from mid_fast.data.augmentation import draw_colour, draw_geometry, normalisation
from mid_fast.data.layouts import Sample, open_dataset
from mid_fast.data.polarity import inversion_chance
from mid_fast.data.provenance import refuse_leak, training_record
from mid_fast.data.sampler import Sampler
from mid_fast.data.splits import by_person, paired_identities, split_for_training
from mid_fast.data.store import ImageStore
from mid_fast.data.synthetic import dataset_root
from mid_fast.runtime import processes
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.hardware import pick_device
from mid_fast.settings import recipes
from mid_fast.settings.config import Config
from mid_fast.settings.groups import AugmentationSettings
from mid_fast.settings.modality import MODALITIES, PIXEL_MEAN, PIXEL_STD

Arrays = dict[str, np.ndarray]

_STORE_SHARE = 0.4  # of the GPU's free memory; the rest is for the step
_UPLOAD_ROWS = 512
_NO_AUGMENTATION: dict[str, Any] = {field.name: 0 for field in fields(AugmentationSettings)}
_KEYWORDS = [*_NO_AUGMENTATION, "trial", "validation", "store"]


class ImageBatch(NamedTuple):
    """Images, and a row for each in the other tensors. All are on the device.

    Attributes:
        images: (n, 3, H, W) float32, normalised and channels-last.
        labels: (n,) int64, from 0; -1 for an image that has no identity.
        modality: (n,) int64: 0 for visible and 1 for infrared.
        cameras: (n,) int64, from 1; 0 where the dataset does not say.
        indices: (n,) int64: each image's place in `Batches.paths`.
    """

    images: Tensor
    labels: Tensor
    modality: Tensor
    cameras: Tensor
    indices: Tensor


class Batches:
    """A dataset's training images, for a loop of your own. `batches[step]` is that step's `ImageBatch`.

    A batch has P·K visible and then P·K infrared images, with the same labels in both halves. Count steps from 0
    through the whole run; `len(batches)` is the number in an epoch. Each process of `torchrun` draws other batches.

    Args:
        data: a dataset's folder or CSV file, or `synthetic`.
        height, width: of the images.
        identities, instances: P and K.
        seed: of the sampling and the augmentation.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` is this process's GPU, if there is one.
        mean, std: of the normalisation, for pixels from 0 to 1. The defaults are ImageNet's.
        **settings: the augmentation settings in docs/settings.md, and `trial`, `validation` and `store`.

    Attributes:
        paths: of all the training images, relative to the dataset's root.
        labels, modality, cameras: a NumPy array each, in the order of `paths`.
        classes: the highest label, plus 1.
        device: where the batches are.

    Example:
        batches = Batches("SYSU-MM01", channel_exchange=0.5, erase=0.5)
        for step in range(80 * len(batches)):
            batch = batches[step]
            loss = F.cross_entropy(model(batch.images), batch.labels)
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        height: int = 288,
        width: int = 144,
        identities: int = 8,
        instances: int = 4,
        seed: int = 0,
        device: str | torch.device = "auto",
        *,
        mean: Sequence[float] = PIXEL_MEAN,
        std: Sequence[float] = PIXEL_STD,
        **settings: Any,
    ) -> None:
        if unknown := sorted(settings.keys() - _KEYWORDS):
            raise UserError(f"Batches has no setting {unknown[0]}; it takes {', '.join(_KEYWORDS)}")
        settings |= {"height": height, "width": width, "identities": identities, "instances": instances, "seed": seed}
        config, norm, device = Config(**recipes.typed(settings)), normalisation(mean, std), pick_device(str(device))
        dataset = open_dataset(dataset_root(data), config.trial)
        train, scored = split_for_training(dataset, config)
        # With the images to be scored, as a run's: the two then share one file, and a bad image is found now.
        store = ImageStore(dataset.root, (sample.path for sample in train + scored), config.size)
        if scored:
            record = training_record(dataset, train, store.signatures(train))
            refuse_leak([record], dataset, scored, store.signatures(scored))
        self._prepare(store, by_person(train), config, norm.to(device), processes.rank())

    @classmethod
    def from_store(cls, store: ImageStore, samples: list[Sample], config: Config, device: torch.device) -> Self:
        """For a run, which has read and decoded its dataset already."""
        batches = cls.__new__(cls)
        batches._prepare(store, samples, config, normalisation().to(device), processes.number())
        return batches

    def _prepare(self, store: ImageStore, samples: list[Sample], config: Config, norm: Tensor, rank: int) -> None:
        if config.invert == "auto":
            if not (paired := paired_identities(samples)):
                raise UserError("invert auto needs identities with images of both modalities; give a number")
            config = replace(config, invert=inversion_chance(store, [s for s in samples if s.identity in paired]))
        self.config, self.device, self._norm, self._rank = config, norm.device, norm, rank
        self.paths = [sample.path for sample in samples]
        self.modality = np.array([MODALITIES.index(sample.modality) for sample in samples])
        self.cameras = np.array([sample.camera for sample in samples])
        numbers = {name: number for number, name in enumerate(sorted({sample.identity for sample in samples} - {""}))}
        self.relabel([numbers.get(sample.identity, -1) for sample in samples])
        self._steps = _steps_per_epoch(samples, config)

        self._store, self._rows = store, store.rows(self.paths)
        self._resident: dict[str, Tensor] = {}
        has_room = self.device.type == "cuda" and store.nbytes < _STORE_SHARE * torch.cuda.mem_get_info(self.device)[0]
        if config.store == "device" or (config.store == "auto" and has_room):
            pixels = torch.empty(len(samples), *config.size, 3, dtype=torch.uint8, device=self.device)
            for start in range(0, len(samples), _UPLOAD_ROWS):
                part = slice(start, start + _UPLOAD_ROWS)
                pixels[part] = torch.from_numpy(store.read(self._rows[part]))
            self._resident = {"pixels": pixels}

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, step: int) -> ImageBatch:
        return self._delivered(*self.draw(self.generator(step)))

    def __iter__(self) -> NoReturn:
        # Python's own rule would never end, and starting again at step 0 would make every epoch the same.
        raise TypeError("Batches needs to know the epoch: write `for batch in batches.epoch(number)`")

    def epoch(self, number: int) -> Iterator[ImageBatch]:
        """The batches of that epoch, counted from 0."""
        return (self[step] for step in range(number * len(self), (number + 1) * len(self)))

    def fetch(self, indices: Sequence[int] | np.ndarray | Tensor, step: int | None = None) -> ImageBatch:
        """The images at those places in `paths`, for a sampler of your own or for clustering.

        Args:
            indices: in any order and of any modalities. One may be repeated, and is then augmented anew each time.
            step: seeds the augmentation. Without it there is none.
        """
        indices = _whole_numbers("indices", indices)
        if not len(indices) or indices.min() < 0 or indices.max() >= len(self.paths):
            raise UserError(f"indices must be one or more numbers from 0 to {len(self.paths) - 1}")
        config = self.config if step is not None else replace(self.config, **_NO_AUGMENTATION)
        return self._delivered(indices, self._parameters(indices, config, self.generator(step or 0)))

    def relabel(self, labels: Sequence[int] | np.ndarray | Tensor) -> None:
        """Samples by these labels from now on, such as a clustering's. The length of an epoch stays as it is.

        Args:
            labels: one for each of `paths`, from 0. Images with -1, or with a label that only one modality has,
                are left out of the batches. `fetch` still gives them.
        """
        labels = _whole_numbers("labels", labels)
        if len(labels) != len(self.paths) or labels.min() < -1:
            raise UserError(f"labels must be {len(self.paths)} numbers, one for each image, and none below -1")
        labels.flags.writeable = False  # the sampler would not see the change
        self.labels, self.classes = labels, int(labels.max()) + 1
        self._sampler = Sampler(labels, self.modality, self.config.identities, self.config.instances)

    # The trainer calls the three methods below separately, since a CUDA graph needs its inputs in fixed tensors.

    def generator(self, step: int) -> np.random.Generator:
        """The source of that step's random numbers, in this process."""
        if operator.index(step) < 0:
            raise IndexError(f"steps are counted from 0, so there is no step {step}")
        return np.random.default_rng([self.config.seed, self._rank, operator.index(step)])

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Arrays]:
        """A batch's indices, and the arrays that `augment` needs on the device."""
        indices = self._sampler.draw(rng)
        return indices, self._parameters(indices, self.config, rng)

    def augment(self, drawn: dict[str, Tensor], dtype: torch.dtype, op: Callable[..., Tensor] = ops.augment) -> Tensor:
        """The images, from the arrays of `draw`."""
        drawn = drawn | self._resident
        return op(drawn["pixels"], drawn["rows"], drawn["geometry"], drawn["colour"], self._norm, dtype)

    def _parameters(self, indices: np.ndarray, config: Config, rng: np.random.Generator) -> Arrays:
        geometry = draw_geometry(config, len(indices), rng)
        arrays = {
            "rows": indices,
            "geometry": geometry,
            "colour": draw_colour(config, self.modality[indices] == 0, rng),
        }
        if self._resident:
            return arrays
        return arrays | {"pixels": self._store.read(self._rows[indices]), "rows": np.arange(len(indices))}

    def _delivered(self, indices: np.ndarray, arrays: Arrays) -> ImageBatch:
        arrays["columns"] = np.stack([self.labels[indices], self.modality[indices], self.cameras[indices], indices])
        drawn = {name: staged(array, self.device).to(self.device, non_blocking=True) for name, array in arrays.items()}
        return ImageBatch(self.augment(drawn, torch.float32), *drawn["columns"])


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """The array as a tensor that can be copied to `device` without waiting for it."""
    return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)


def _steps_per_epoch(samples: list[Sample], config: Config) -> int:
    images: Counter[str] = Counter()
    for (modality, _), count in Counter((sample.modality, sample.identity) for sample in samples).items():
        images[modality] += max(count, config.least_images)
    return config.steps_per_epoch or max(images.values()) // (config.identities * config.instances) + 1


def _whole_numbers(name: str, values: Sequence[int] | np.ndarray | Tensor) -> np.ndarray:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UserError(f"{name} must be a list of whole numbers, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int64)
