"""The error that users can put right."""

from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or a bad setting. The commands print the message alone, with no traceback."""


def some(items: Iterable[object], most: int = 8) -> str:
    """The first few items and a count of the rest, for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def out_of_memory(error: BaseException) -> str | None:
    """Says which memory ran out, if that is what `error` means. By name, since torch may not have been imported."""
    if type(error).__name__ == "OutOfMemoryError":
        return "the GPU ran out of memory"
    return (
        "the machine ran out of memory"
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        else None
    )
