"""The error that users can put right."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input or a bad setting. The commands print the message alone, with no traceback."""


class MissingExtra(UserError):
    """An optional package is absent or broken. The message says how to install it."""


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items and a count of the rest, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Around the imports of an optional extra: their failure names the command that installs it."""
    install = f'run `pip install -e ".[{extra}]"` in mid_fast\'s checkout'
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"{purpose} needs the package {error.name}: {install}") from None
    except (ImportError, RuntimeError) as error:  # as when torchvision was built for another torch
        raise MissingExtra(
            f"{purpose} needs a package that is installed but cannot be imported ({error}). Install torch and the "
            f"packages built for it from one index, or make a new environment and {install}"
        ) from None


def out_of_memory(error: BaseException) -> str | None:
    """Says which memory ran out, if that is what `error` means. By name, since torch may not have been imported."""
    if type(error).__name__ == "OutOfMemoryError":
        return "the GPU ran out of memory"
    return (
        "the machine ran out of memory"
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        else None
    )
