"""The datasets, as their authors ship them. Reading a layout opens no image."""

import posixpath
import unicodedata
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from mid_fast.data.listing import entries, images_below, is_folder, located, read_ids, read_list, report_passed_over
from mid_fast.data.manifest import Row, is_guess, read_manifest
from mid_fast.runtime.errors import UserError, some
from mid_fast.settings.modality import INFRARED, MODALITY_NAMES, VISIBLE

_WRAPPERS = 2  # how many folders deep an unpacked archive may hold its dataset


class Sample(NamedTuple):
    """One image of a dataset."""

    path: str  # relative to the root, with forward slashes
    identity: str
    modality: str
    camera: int = 0  # from 1, where it is known
    track: str = ""  # tells apart the tracks of one identity, modality and camera


class Counts(NamedTuple):
    """The size of a split."""

    identities: int
    visible: int
    infrared: int

    @classmethod
    def of(cls, samples: list[Sample]) -> "Counts":
        """Counts them."""
        visible = sum(sample.modality == VISIBLE for sample in samples)
        return cls(len({sample.identity for sample in samples} - {""}), visible, len(samples) - visible)

    def __str__(self) -> str:
        return f"{self.identities:,} identities, {self.visible:,} visible and {self.infrared:,} infrared images"


class Dataset(ABC):
    """A layout of files, with its two splits."""

    name: ClassVar[str]
    recipe: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]  # any of these, as a glob, gives the layout away
    published: ClassVar[dict[str, Counts]] = {}

    def __init__(self, root: Path, trial: int = 1) -> None:
        self.root, self.trial = root, trial  # the samples' paths are relative to the root
        self.source = root  # what the user would name: the root, or a file in it

    @abstractmethod
    def train(self) -> list[Sample]:
        """The training split."""

    @abstractmethod
    def test(self) -> list[Sample]:
        """The test split."""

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
    """`cam<1 to 6>/<identity>/<images>`, split by the lists in `exp/`."""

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
    """`{Visible,Thermal}/<identity>/<images>`, split by each trial's lists in `idx/`."""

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
    """Training lists in `idx/`, and `test_{vis,nir}/cam<1 to 9>/<identity>/<images>`."""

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


class OwnDataset(Dataset):
    """One that is no benchmark. Its identities' names mean nothing elsewhere, and it may have no test split."""

    recipe = "small_plus"

    @abstractmethod
    def has_test(self) -> bool:
        """Whether it has a test split, which may yet be empty."""

    @abstractmethod
    def training_people(self) -> int:
        """How many there are, without listing their images."""


class Folders(OwnDataset):
    """`{train,test}/<identity>/{visible,infrared}/<images>`."""

    name, markers = "folders", ("[Tt]rain", "[Tt]est", "TRAIN", "TEST")

    def has_test(self) -> bool:
        return self._folder_of("test") is not None

    def training_people(self) -> int:
        return sum(entry.is_dir() for entry in entries(self.root / (self._folder_of("train") or "train")))

    def _folder_of(self, split: str) -> str | None:
        """The split's folder, in whichever case it is spelled."""
        names = [entry.name for entry in entries(self.root) if entry.name.lower() == split]
        if len(names) > 1:
            raise UserError(f"{self.root} has both {names[0]} and {names[1]}; keep one")
        return names[0] if names else None

    def _split(self, split: str) -> list[Sample]:
        samples, others = [], []
        split = self._folder_of(split) or split
        for person in entries(self.root / split):
            if not is_folder(person):
                others.append(f"{split}/{person.name}")
            identity = unicodedata.normalize("NFC", person.name)  # macOS spells accents its own way
            for entry in entries(person.path):
                folder, modality = f"{split}/{person.name}/{entry.name}", MODALITY_NAMES.get(entry.name.lower())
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


class Manifest(OwnDataset):
    """A CSV file with a row for each image; see `data/manifest.py`."""

    name = "csv"

    def __init__(self, file: Path, trial: int = 1) -> None:
        super().__init__(file.parent, trial)
        self.source = file

    @cached_property
    def rows(self) -> list[Row]:
        """Of both splits."""
        return read_manifest(self.source)

    def has_test(self) -> bool:
        return any(row.split == "test" for row in self.rows)

    def training_people(self) -> int:
        return len({row.identity for row in self.rows if row.split == "train" and not is_guess(row.identity)})

    def files(self) -> list[str]:
        return [*(row.path for row in self.rows), self.source.name]

    def _split(self, split: str) -> list[Sample]:
        cameras = {name: number for number, name in enumerate(sorted({"", *(row.camera for row in self.rows)}))}
        rows = (row for row in self.rows if row.split == split)
        return [Sample(row.path, row.identity, row.modality, cameras[row.camera], row.track) for row in rows]

    def train(self) -> list[Sample]:
        return self._split("train")

    def test(self) -> list[Sample]:
        return self._split("test")


def _find(root: Path) -> tuple[Path, type[Dataset]]:
    if root.is_file() and root.suffix.lower() in (".csv", ".tsv", ".txt"):
        return root, Manifest
    if not root.is_dir():
        raise UserError(f"data: there is no folder or .csv file {root}")
    folders = [root]
    for _ in range(1 + _WRAPPERS):
        found = {folder: layout for folder in folders if (layout := _layout_of(folder))}
        if len(found) > 1:
            raise UserError(f"data: {root} holds several datasets; name one of {some(found)}")
        if found:
            return found.popitem()
        folders = [Path(entry) for folder in folders for entry in entries(folder) if is_folder(entry)]
    raise UserError(
        f"data: {root} has no known layout. Expected {{train,test}}/<identity>/{{visible,infrared}}/, "
        "exp/test_id.txt (SYSU-MM01), idx/test_visible_1.txt (RegDB) or idx/test_id.txt (LLCM). "
        "For any other layout, give a CSV file"
    )


def _layout_of(folder: Path) -> type[Dataset] | None:
    layouts = (layout for layout in (Sysu, RegDB, Llcm, Folders) if any(any(folder.glob(m)) for m in layout.markers))
    return next(layouts, None)


def detect_layout(root: Path) -> type[Dataset]:
    """The class that `open_dataset` would give."""
    return _find(root)[1]


def open_dataset(root: Path, trial: int = 1) -> Dataset:
    """`root` is the dataset's folder, the one that its archive was unpacked into, or a CSV file."""
    root, layout = _find(root)
    if trial != 1 and layout is not RegDB:
        raise UserError(f"trial {trial} was asked for, but only RegDB has trials and {root} is not RegDB")
    return layout(located(root), trial)
