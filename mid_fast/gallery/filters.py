"""Which cameras and times a search covers."""

from collections.abc import Iterable
from datetime import datetime
from numbers import Integral
from typing import NamedTuple

import numpy as np

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.times import instant

Cameras = str | int | Iterable[str | int] | None


def camera_name(camera: object) -> str | None:
    """From what a caller gave. A camera's number becomes its name."""
    if not isinstance(camera, str | Integral | None):
        raise UserError(f"camera must be a name or a whole number, not {camera!r}")
    return None if camera is None else str(camera)


class Columns(NamedTuple):
    """What filters look at, for some entries. Times are milliseconds since 1970, and NaN for an entry with no date."""

    slots: np.ndarray
    is_track: np.ndarray
    camera_names: list[str | None]
    cameras: np.ndarray  # places in `camera_names`
    starts: np.ndarray
    ends: np.ndarray  # infinite where only the start is known


def _milliseconds(time: datetime) -> int:
    return round(1000 * time.timestamp())


class Filter(NamedTuple):
    """An entry passes if it is from one of the `cameras`, and any part of it lies from `after` until `before`."""

    cameras: frozenset[str | None] | None = None
    after: datetime | None = None
    before: datetime | None = None

    @classmethod
    def checked(cls, camera: Cameras, after: datetime | None, before: datetime | None) -> "Filter":
        """From what a caller gave."""
        names = camera if isinstance(camera, Iterable) and not isinstance(camera, str | bytes) else [camera]
        after, before = instant(after, "after"), instant(before, "before")
        if after and before and after.timestamp() >= before.timestamp():
            raise UserError(f"no time is both after {after} and before {before}")
        # Two times of one zone would compare by the wall clock, and a cached selection be taken for another's.
        bounds = (time and time.astimezone() for time in (after, before))
        return cls(None if camera is None else frozenset(map(camera_name, names)), *bounds)

    def passes(self, entries: Columns) -> np.ndarray:
        """A mask. An entry with no date fails any bound on time."""
        kept = np.ones(len(entries.slots), bool)
        if self.cameras is not None:
            kept &= np.array([name in self.cameras for name in entries.camera_names], bool).take(entries.cameras)
        if self.after:
            kept &= entries.ends >= _milliseconds(self.after)
        if self.before:
            kept &= entries.starts < _milliseconds(self.before)
        return kept


EVERYTHING = Filter()
