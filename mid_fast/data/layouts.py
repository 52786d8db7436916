"""The datasets, as their authors ship them. Reading a layout opens no image."""

import posixpath
import unicodedata
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from mid_fast.data.listing import entries, images_below, read_ids, read_list, report_passed_over
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import MODALITIES

VISIBLE, INFRARED = MODALITIES
FOLDER_NAMES = dict.fromkeys(("visible", "vis", "rgb", "colour", "color"), VISIBLE)
FOLDER_NAMES |= dict.fromkeys(("infrared", "ir", "nir", "lwir", "thermal"), INFRARED)
_WRAPPERS = 2  # how many folders deep an unpacked archive may hold its dataset


class Sample(NamedTuple):
    path: str  # relative to the root, with forward slashes
    identity: str
    modality: str
    camera: int = 0


class Counts(NamedTuple):
    identities: int
    visible: int
    infrared: int

    @classmethod
    def of(cls, samples: list[Sample]) -> "Counts":
        visible = sum(sample.modality == VISIBLE for sample in samples)
        return cls(len({sample.identity for sample in samples}), visible, len(samples) - visible)

    def __str__(self) -> str:
        return f"{self.identities:,} identities, {self.visible:,} visible and {self.infrared:,} infrared images"


class Dataset(ABC):
    name: ClassVar[str]
    recipe: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]  # any of these, as a glob, gives the layout away
    published: ClassVar[dict[str, Counts]] = {}

    def __init__(self, root: Path, trial: int = 1) -> None:
        self.root, self.trial = root, trial

    @abstractmethod
    def train(self) -> list[Sample]: ...

    @abstractmethod
    def test(self) -> list[Sample]: ...

    def files(self) -> list[str]:
        """The images of both splits, and the lists and draws that say what they are."""
        lists = (f"{folder}/{entry.name}" for folder in ("exp", "idx") for entry in entries(self.root / folder))
        return [*(sample.path for sample in self.train() + self.test()), *lists]

    def _camera_folders(self, ids: list[int], cameras: list[tuple[str, int, str]]) -> list[Sample]:
        """The images of `<folder>/<identity>/` for each (folder, camera, modality), by identity and then camera."""
        others: list[str] = []
        samples = [
            Sample(path, f"{identity:04d}", modality, camera)
            for identity in ids
            for folder, camera, modality in cameras
            for path in images_below(self.root, f"{folder}/{identity:04d}", others)
        ]
        report_passed_over(self.root, others)
        return samples


class Sysu(Dataset):
    name, recipe, markers = "SYSU-MM01", "sysu", ("exp/test_id.txt",)
    published: ClassVar = {"train": Counts(395, 22258, 11909), "test": Counts(96, 6775, 3803)}

    def _split(self, *lists: str) -> list[Sample]:
        ids = sorted({identity for name in lists for identity in read_ids(self.root / f"exp/{name}_id.txt")})
        return self._camera_folders(ids, [(f"cam{c}", c, INFRARED if c in (3, 6) else VISIBLE) for c in range(1, 7)])

    def train(self) -> list[Sample]:
        return self._split("train", "val")

    def test(self) -> list[Sample]:
        return self._split("test")


class RegDB(Dataset):
    name, recipe, markers = "RegDB", "regdb", ("idx/test_visible_*.txt",)
    published: ClassVar = dict.fromkeys(("train", "test"), Counts(206, 2060, 2060))

    def _split(self, split: str) -> list[Sample]:
        # Labels start from 0 in both splits of every trial, so only the folder says who a person is.
        return [
            Sample(path, posixpath.basename(posixpath.dirname(path)), modality)
            for word, modality in (("visible", VISIBLE), ("thermal", INFRARED))
            for path, _ in read_list(self.root / f"idx/{split}_{word}_{self.trial}.txt")
        ]

    def train(self) -> list[Sample]:
        return self._split("train")

    def test(self) -> list[Sample]:
        return self._split("test")


class Llcm(Dataset):
    name, recipe, markers = "LLCM", "llcm", ("idx/test_id.txt",)
    published: ClassVar = {"train": Counts(713, 16946, 13975), "test": Counts(351, 8680, 7166)}
    _words = ("vis", VISIBLE), ("nir", INFRARED)

    def train(self) -> list[Sample]:
        # Training labels and test folders are numbered apart, so equal numbers are not one person.
        return [
            Sample(path, f"label {label:04d}", modality)
            for word, modality in self._words
            for path, label in read_list(self.root / f"idx/train_{word}.txt")
        ]

    def test(self) -> list[Sample]:
        cameras = [(f"test_{word}/cam{c}", c, modality) for word, modality in self._words for c in range(1, 10)]
        return self._camera_folders(read_ids(self.root / "idx/test_id.txt"), cameras)


class Folders(Dataset):
    """`{train,test}/<identity>/{visible,infrared}/<images>`."""

    name, recipe, markers = "folders", "small_plus", ("[Tt]rain", "[Tt]est", "TRAIN", "TEST")

    def folder_of(self, split: str) -> str | None:
        """The split's folder, in whichever case it is spelled."""
        names = [entry.name for entry in entries(self.root) if entry.name.lower() == split]
        if len(names) > 1:
            raise UserError(f"{self.root} has both {names[0]} and {names[1]}; keep one")
        return names[0] if names else None

    def _split(self, split: str) -> list[Sample]:
        samples, others = [], []
        split = self.folder_of(split) or split
        for person in entries(self.root / split):
            if not person.is_dir():
                others.append(f"{split}/{person.name}")
            identity = unicodedata.normalize("NFC", person.name)  # macOS spells accents its own way
            for entry in entries(person.path):
                folder, modality = f"{split}/{person.name}/{entry.name}", FOLDER_NAMES.get(entry.name.lower())
                if modality:
                    samples += [Sample(path, identity, modality) for path in images_below(self.root, folder, others)]
                else:
                    others.append(folder)
        report_passed_over(self.root, others)
        return samples

    def train(self) -> list[Sample]:
        return self._split("train")

    def test(self) -> list[Sample]:
        return self._split("test")


def _find(root: Path) -> tuple[Path, type[Dataset]]:
    if not root.is_dir():
        raise UserError(f"data: there is no folder {root}")
    folders = [root]
    for _ in range(1 + _WRAPPERS):
        found = {folder: layout for folder in folders if (layout := _layout_of(folder))}
        if len(found) > 1:
            raise UserError(f"data: {root} holds several datasets; name one of {some(found)}")
        if found:
            return found.popitem()
        folders = [Path(entry) for folder in folders for entry in entries(folder) if entry.is_dir()]
    raise UserError(
        f"data: {root} has no known layout. Expected {{train,test}}/<identity>/{{visible,infrared}}/, "
        "exp/test_id.txt (SYSU-MM01), idx/test_visible_1.txt (RegDB) or idx/test_id.txt (LLCM)"
    )


def _layout_of(folder: Path) -> type[Dataset] | None:
    layouts = (layout for layout in (Sysu, RegDB, Llcm, Folders) if any(any(folder.glob(m)) for m in layout.markers))
    return next(layouts, None)


def detect_layout(root: Path) -> type[Dataset]:
    return _find(root)[1]


def open_dataset(root: Path, trial: int = 1) -> Dataset:
    """`root` is the dataset's folder, or the one that its archive was unpacked into."""
    root, layout = _find(root)
    if trial != 1 and layout is not RegDB:
        raise UserError(f"trial {trial} was asked for, but only RegDB has trials and {root} is not RegDB")
    return layout(root.resolve(), trial)
