"""The values that a setting may take, stated at its field."""

import math
from collections.abc import Callable
from dataclasses import Field, field
from typing import Any, NamedTuple


class Bounds(NamedTuple):
    """A rule for a number, and the words that finish "it must be"."""

    words: str
    holds: Callable[[float], bool]

    def admit(self, value: float | tuple[float, ...] | str | None) -> bool:
        """Whether a number, or each of a tuple's, is inside. NaN and infinity never are."""
        numbers = value if isinstance(value, tuple) else () if value is None or isinstance(value, str) else (value,)
        return all(-math.inf < number < math.inf and self.holds(number) for number in numbers)


def at_least(least: float) -> Bounds:
    """From `least` up."""
    return Bounds(f"at least {least}", lambda number: number >= least)


def between(least: float, most: float) -> Bounds:
    """Both ends included."""
    return Bounds(f"between {least} and {most}", lambda number: least <= number <= most)


POSITIVE = Bounds("above 0", lambda number: number > 0)
BELOW_ONE = Bounds("at least 0 and below 1", lambda number: 0 <= number < 1)
SHARE = between(0, 1)


def setting[T](default: T, bounds: Bounds) -> T:
    """A dataclass field that carries its bounds."""
    return field(default=default, metadata={"bounds": bounds})


def bounds_of(setting: Field[Any]) -> Bounds | None:
    """Those that `setting` was declared with, if any."""
    return setting.metadata.get("bounds")
