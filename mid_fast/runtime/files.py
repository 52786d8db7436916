"""Reading text, and writing files that are either whole or absent."""

import fcntl
import glob
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from mid_fast.runtime.errors import UserError

PRIVATE = 0o600  # for files that show people, or let them be found again


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def file_stamp(path: str) -> tuple[int, int, int]:
    """Changes whenever the file does: the change time moves even if a copy puts the modification time back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each image would double the time of a start)
    except OSError:
        return 0, 0, 0  # decoding will name it, with every other bad file
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def _in_use(scratch: Path) -> Iterator[None]:
    """Raises BlockingIOError if another writer holds `scratch`. The system lets go however a process ends."""
    handle = os.open(scratch, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # some network file systems cannot lock a folder
            pass
        yield
    finally:
        os.close(handle)


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path to write; it becomes `path` only once it is complete and on the disk.

    A link is written through. An existing file keeps its mode; a new one is `private`, or else follows the umask.
    """
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_partial(target.parent, glob.escape(target.name))
        # A folder, so that whatever a library writes beside the file is hidden with it, and cleared with it.
        with (
            tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder,
            _in_use(Path(folder)),
        ):
            (scratch := Path(folder, target.name)).touch(PRIVATE if private else 0o666)
            mode = stat.S_IMODE((target if target.exists() else scratch).stat().st_mode)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.chmod(mode)
            scratch.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}. Any earlier version is untouched") from None


def remove_partial(folder: Path, pattern: str = "*") -> None:
    """Clears what a killed `replacing` left of the files that match `pattern`."""
    for scratch in folder.glob(f".{pattern}.*.partial"):
        with suppress(OSError), _in_use(scratch):
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Makes processes that read, change and write `path` take turns, so that none loses another's change."""
    from filelock import FileLock

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        yield


def write_text(path: Path, text: str, private: bool = False) -> None:
    """As UTF-8, by `replacing`."""
    with replacing(path, private) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    """By `replacing`."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def cache_folder(name: str) -> Path:
    """A folder of the user's cache. It is private, since decoded images are personal data."""
    folder = Path(os.environ.get("MID_FAST_CACHE") or user_cache_path("mid_fast")) / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {folder}: {error.strerror}. Set MID_FAST_CACHE to a writable folder") from None
    return folder
