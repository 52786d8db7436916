"""The one way an image becomes the network's pixels, in training and in search alike."""

import hashlib
import io
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from mid_fast.data.stretching import stretched
from mid_fast.runtime.errors import UserError

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

DECODING_VERSION = 3  # raise it when this module gives other pixels for the same file
MOST_PIXELS = 40_000_000  # far beyond any crop, and below the size at which Pillow starts to warn
BLANK = 0  # the digest of any image of one colour, which shows no one
_WHITE_IS_ZERO = 0  # of a TIFF's photometric interpretations
_CHUNK = 16  # images for each task of the pool


def decode(image: ImageLike, stretch: bool = True) -> np.ndarray:
    """Upright and at its own size: (H, W) or (H, W, 3) uint8. Raises ValueError or OSError with the reason.

    Without `stretch`, a grey image of more than 8 bits keeps its own values.
    """
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:  # noqa: PTH123 (a Path for each image would show in a large set's start)
            values = _from_file(file.read())
    else:
        values = _from_pillow(image) if isinstance(image, Image.Image) else _from_array(image)
    return _levels(values, stretch)


def resized(picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A decoded picture as (H, W, 3) at `size`, which is (H, W)."""
    if picture.shape == (*size, 3):
        return np.ascontiguousarray(picture)
    return np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR).convert("RGB"))


def digest(picture: np.ndarray) -> int:
    """64 bits that know a decoded picture again, whatever its file's name, format and metadata."""
    rgb = np.ascontiguousarray(picture if picture.ndim == 3 else picture[..., None].repeat(3, 2))
    if (rgb[-1, -1] == rgb[0, 0]).all() and (rgb == rgb[0, 0]).all():
        return BLANK
    return int.from_bytes(hashlib.sha256(repr(rgb.shape).encode() + rgb.data).digest()[:8])


def read_picture(image: ImageLike, stretch: bool = True) -> np.ndarray:
    """`decode`, with an error that names the image."""
    picture = _attempt(lambda picture: picture, 0, _snapshot(image), stretch)
    if isinstance(picture, UserError):
        raise picture
    return picture


def load_pixels(image: ImageLike, size: tuple[int, int]) -> np.ndarray:
    """(H, W, 3) uint8 at `size`, which is (H, W)."""
    return resized(read_picture(image), size)


def several(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    """One image or many, as many. Each is copied as it is drawn."""
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if len(shape := tuple(getattr(images, "shape", ()))) in (2, 3):
        raise UserError(f"an array of shape {shape} could be one image or several: pass a list")
    return map(_snapshot, images)


def load_many(images: Iterable[ImageLike], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """`load_pixels` of each, on every core. Raises at the end, naming every bad image."""
    return all_or_error(decode_each(images, partial(resized, size=size)))


def decode_each[T](images: Iterable[ImageLike], finish: Callable[[np.ndarray], T]) -> Iterator[T | UserError]:
    """`finish` of each decoded picture, or why there is none: on every core, in order, a little ahead of the reader."""

    def work(chunk: list[tuple[int, ImageLike]]) -> list[T | UserError]:
        return [_attempt(finish, *numbered) for numbered in chunk]

    source: Iterator[tuple[int, ImageLike]] = enumerate(map(_snapshot, images))
    first = list(islice(source, _CHUNK + 1))
    if len(first) <= _CHUNK:  # a camera loop's handful, for which starting threads would take longer
        yield from work(first)
        return
    source, workers = chain(first, source), min(len(os.sched_getaffinity(0)), 16)
    pending: deque[Future[list[T | UserError]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while True:
            while len(pending) < 2 * workers and (chunk := list(islice(source, _CHUNK))):
                pending.append(pool.submit(work, chunk))
            if not pending:
                return
            yield from pending.popleft().result()


def all_or_error[T](results: Iterable[T | UserError]) -> Iterator[T]:
    """Yields results up to the first error, and raises at the end with all the errors."""
    problems = []
    for result in results:
        if isinstance(result, UserError):
            problems.append(f"\n  {result}")
        elif not problems:
            yield result
    if problems:
        raise UserError(f"{len(problems)} of the images cannot be read:{''.join(problems)}")


def _attempt[T](finish: Callable[[np.ndarray], T], index: int, image: ImageLike, stretch: bool = True) -> T | UserError:
    try:
        return finish(decode(image, stretch))
    except (OSError, ValueError, SyntaxError) as error:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"the image at index {index}"
        return UserError(f"{name}: {getattr(error, 'strerror', None) or error}")


def _snapshot(image: ImageLike) -> ImageLike:
    """The image as it is now. A camera loop refills one buffer, and would do so before its turn came."""
    if isinstance(image, str | os.PathLike):
        return image
    if not isinstance(image, Image.Image):
        return np.array(image.numpy(force=True) if hasattr(image, "numpy") else image)
    # Pillow misreads some 16-bit files, so one that it has only opened is read as any other file is.
    if getattr(image, "tile", None) and getattr(image, "filename", "") and getattr(image, "n_frames", 1) == 1:
        return image.filename  # type: ignore[attr-defined]
    with suppress(OSError):  # decoding will name it
        return image.copy()
    return image


def _check_size(height: int, width: int) -> None:
    if not height * width:
        raise ValueError(f"it is empty: {height} high and {width} wide")
    if height * width > MOST_PIXELS:
        raise ValueError(f"{width}×{height} pixels is too large (at most {MOST_PIXELS:,})")


def _tiff_tags(content: bytes) -> Mapping[int, Any]:
    """Empty for any other format. Pillow can read the tags even of a TIFF whose pixels it does not know."""
    if content[:4] not in TiffImagePlugin.PREFIXES:
        return {}
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == 43 else 8])  # 43 is BigTIFF
        (file := io.BytesIO(content)).seek(tags.next)
        tags.load(file)
    except (struct.error, OverflowError):  # decoding will refuse it
        return {}
    return tags


def _check_header(content: bytes, tags: Mapping[int, Any]) -> None:
    """Refuses what OpenCV would fill the memory with, or scramble. It has no way to read a header alone."""
    try:
        header = Image.open(io.BytesIO(content))
    except Image.DecompressionBombError:
        raise ValueError(f"it is too large (at most {MOST_PIXELS:,} pixels)") from None
    except (OSError, ValueError, SyntaxError):  # Pillow does not know every kind of 16-bit file
        return
    _check_size(header.height, header.width)
    bits = tags.get(ExifTags.Base.BitsPerSample, (8,))
    if tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(bits) > 1 and bits[0] > 8:
        raise ValueError("it stores channels of over 8 bits as separate planes; save one channel, or interleave them")


def _from_file(content: bytes) -> np.ndarray:
    if not content:
        raise ValueError("the file is empty")
    _check_header(content, tags := _tiff_tags(content))
    try:
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
        frames = cv2.imdecodemulti(np.frombuffer(content, np.uint8), flags, range=(0, 2))[1]
    except cv2.error:
        frames = ()
    if not frames:
        raise ValueError("it is damaged, or not a JPEG, PNG, BMP, TIFF or WebP image that OpenCV reads")
    if len(frames) > 1 and frames[1].shape[:2] == frames[0].shape[:2]:  # a smaller one is a thumbnail
        raise ValueError("it has several frames; save each as a file of its own")
    values: np.ndarray = frames[0] if frames[0].ndim == 2 else frames[0][..., 2::-1]
    if values.dtype == np.uint8 and tags.get(ExifTags.Base.ExtraSamples):  # OpenCV would multiply by the alpha
        return _from_pillow(Image.open(io.BytesIO(content)))
    if values.dtype != np.uint8 and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        return -values if values.dtype.kind == "f" else np.invert(values)  # OpenCV heeds the tag only up to 8 bits
    return values


def _from_pillow(image: Image.Image) -> np.ndarray:
    _check_size(image.height, image.width)
    # Only the orientation is kept, since Pillow writes the other tags out again, and fails on odd ones.
    orientation, plain = image.getexif().get(ExifTags.Base.Orientation, 1), image.copy()
    plain.info = {}
    plain.getexif()[ExifTags.Base.Orientation] = orientation
    image = ImageOps.exif_transpose(plain)
    grey = image.mode in ("L", "F") or image.mode.startswith("I")
    return np.asarray(image if grey else image.convert("RGB"))


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim == 2 and array.dtype.kind in "uif":
        return array
    if array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (3, 4):
        return array[..., :3]
    raise ValueError(
        f"expected H×W or H×W×1 of any numeric dtype, or H×W×3 or H×W×4 of uint8; got {array.shape} of {array.dtype}"
    )


def _levels(values: np.ndarray, stretch: bool) -> np.ndarray:
    """Grey or RGB values of any depth, as uint8."""
    _check_size(*values.shape[:2])
    if values.dtype == np.uint8:
        return values
    if values.ndim == 3:
        if all(np.array_equal(values[..., 0], values[..., channel], equal_nan=True) for channel in (1, 2)):
            values = values[..., 0]
        elif values.dtype == np.uint16 and np.ptp(np.percentile(values, [1, 99])) > 1 << 14:  # an ordinary photograph
            return (values >> 8).astype(np.uint8)
    return stretched(values) if stretch or values.ndim == 3 else values
