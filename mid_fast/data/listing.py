"""Finding images in folders, and reading the benchmarks' lists."""

import logging
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mid_fast.runtime.errors import UserError, some
from mid_fast.runtime.files import read_text

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp")
_NUMBER = re.compile(r"\d{1,18}")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What is in `folder`, sorted, without hidden files and operating systems' litter. Nothing, if it is absent."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"cannot list {folder}: {error.strerror}") from None
    return sorted(kept, key=lambda entry: entry.name)


def images_below(root: Path, folder: str, others: list[str]) -> list[str]:
    """The images in `folder` and its subfolders, as paths relative to `root`. Other files are added to `others`."""
    paths: list[str] = []
    # Each open folder, with what is left of it and the real folders from which links were followed to reach it.
    stack: list[tuple[str, Iterator[os.DirEntry[str]], list[Path]]] = [(folder, iter(entries(f"{root}/{folder}")), [])]
    while stack:
        parent, rest, links = stack[-1]
        for entry in rest:
            path, followed = posixpath.join(parent, entry.name), links
            if not is_folder(entry):
                (paths if entry.name.lower().endswith(IMAGE_SUFFIXES) else others).append(path)
                continue
            if entry.is_symlink():
                followed, target = [*links, (root / parent).resolve()], Path(entry).resolve()
                if any(place.is_relative_to(target) for place in followed):  # a loop
                    continue
            stack.append((path, iter(entries(entry.path)), followed))
            break
        else:
            stack.pop()
    return paths


def is_folder(entry: os.DirEntry[str]) -> bool:
    """False for a link that leads nowhere, or back to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (never raises)


def image_files(source: Path, others: list[str]) -> list[str]:
    """The whole paths of a folder's images, or the one file that `source` is. Other files are added to `others`."""
    return [f"{source}/{name}" for name in images_below(source, "", others)] if source.is_dir() else [str(source)]


def report_passed_over(root: Path, others: list[str]) -> None:
    """Names the files that a listing left out, if there are any."""
    if others:
        log.warning("Passed over in %s, as not being images of the layout: %s", root, some(others))


def located(path: Path) -> Path:
    """Absolute, with links followed. A link to a file stays, since a list's paths are relative to where it lies."""
    return path.parent.resolve() / path.name if path.is_file() else Path(os.path.realpath(path))


def clean_path(path: str) -> str:
    """A path from a list, with forward slashes and no detours."""
    return posixpath.normpath(path.strip().replace("\\", "/"))


def read_ids(path: Path) -> list[int]:
    """Identity numbers separated by commas, ascending."""
    words = re.findall(r'[^\s,;"]+', read_text(path))
    if bad := [word for word in words if not _NUMBER.fullmatch(word)]:
        raise UserError(f"{path} should hold identity numbers separated by commas, but has {bad[0][:80]!r}")
    if not words:
        raise UserError(f"{path} names no identity")
    return sorted({int(word) for word in words})


def read_list(path: Path) -> list[tuple[str, int]]:
    """Lines of `path label`, in order. A path may contain spaces."""
    listed: dict[str, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (words := line.rsplit(maxsplit=1)):
            continue
        if len(words) != 2 or not _NUMBER.fullmatch(words[1]) or "\0" in line:
            raise UserError(f"{path}, line {number}: expected an image path and a label, not {line.strip()[:200]!r}")
        if (image := clean_path(words[0])) in listed:
            raise UserError(f"{path}, line {number}: {image} is listed twice")
        listed[image] = int(words[1])
    if not listed:
        raise UserError(f"{path} lists no image")
    return list(listed.items())
