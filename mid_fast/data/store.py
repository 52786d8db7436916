"""A dataset's images, decoded once into a file in the user's cache and read through a memory map."""

import hashlib
import mmap
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from mid_fast.data.images import DECODING_VERSION, all_or_error, decode_each, resized
from mid_fast.data.layouts import Sample
from mid_fast.data.provenance import SIGNATURE, signature
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import cache_folder, file_stamp, remove_partial, replacing

# Of the picture as it was decoded, and of the pixels here.
_MARKS = np.dtype([("signature", SIGNATURE), ("checksum", "<u4")])


def _hash(lines: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for line in lines:
        hashed.update(ascii(line).encode())
    return hashed.hexdigest()[:16]


def files_stamp(files: Iterable[str]) -> str:
    """Changes with any of the files, or with the pixels that decoding gives for them."""
    return _hash([DECODING_VERSION, *((file, file_stamp(file)) for file in files)])


class ImageStore:
    """The file holds each image's (H, W, 3) bytes in the order of the sorted paths, then each one's `_MARKS`."""

    def __init__(self, root: Path, paths: Iterable[str], size: tuple[int, int], test_only: bool = False) -> None:
        self._rows = {path: row for row, path in enumerate(sorted(set(paths)))}
        files = [f"{root}/{path}" for path in self._rows]
        folder = cache_folder("images")
        # One slot for a dataset and size. It keeps two versions, since a validation run leaves out the test images.
        slot = _hash([str(root), size, *["test"] * test_only])  # scoring must not push a run's store out
        self.path = folder / f"{slot}-{files_stamp(files)}.bin"
        shape = len(files), *size, 3
        self.nbytes = int(np.prod(shape))
        with FileLock(folder / f"{slot}.lock"):
            if not self.path.exists() or self.path.stat().st_size != self.nbytes + _MARKS.itemsize * len(files):
                remove_partial(folder, f"{slot}-*")
                for old in sorted(folder.glob(f"{slot}-*.bin"), key=lambda file: file.stat().st_mtime)[:-1]:
                    old.unlink()
                self._build(files, size)
            with self.path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._pixels = np.frombuffer(self._map, np.uint8, self.nbytes).reshape(shape)
        marks = np.frombuffer(self._map, _MARKS, offset=self.nbytes)
        self._signatures, self.checksums = marks["signature"], marks["checksum"]

    def _build(self, files: list[str], size: tuple[int, int]) -> None:
        marks = np.empty(len(files), _MARKS)
        pictures = all_or_error(decode_each(files, lambda picture: (resized(picture, size), signature(picture))))
        with replacing(self.path, private=True) as scratch, scratch.open("wb") as out:
            decoded = tqdm(pictures, "Decoding", len(files), leave=False, disable=None, unit="image")
            try:
                for row, (pixels, known_as) in enumerate(decoded):
                    out.write(pixels.data)
                    marks[row] = known_as, zlib.crc32(pixels.data)
                out.write(marks.tobytes())
            except OSError as error:
                raise UserError(
                    f"cannot write {self.path}: {error.strerror}. Set MID_FAST_CACHE to a roomier folder"
                ) from None

    def rows(self, paths: Iterable[str]) -> np.ndarray:
        """Where those images lie in the store."""
        return np.fromiter((self._rows[path] for path in paths), np.int64)

    def signatures(self, samples: list[Sample]) -> np.ndarray:
        """Each one's `provenance.signature`."""
        return self._signatures[self.rows(sample.path for sample in samples)]

    def pixels(self, paths: Iterable[str]) -> Iterator[np.ndarray]:
        """Those images, read a few at a time."""
        rows = self.rows(paths)
        for start in range(0, len(rows), 64):
            yield from self.read(rows[start : start + 64])

    def read(self, rows: np.ndarray) -> np.ndarray:
        """A copy of those images. The pages go back to the system's cache, so that this process stays small."""
        pixels = self._pixels[rows]
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return pixels
