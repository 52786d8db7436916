"""Dates and times. Every one that is kept has its offset from UTC, so that any two can be compared."""

from argparse import ArgumentTypeError
from datetime import UTC, datetime, timedelta

from mid_fast.runtime.errors import UserError


def instant(time: datetime | None, name: str) -> datetime | None:
    """A time with no zone is this machine's local time. `name` is the argument's, for an error."""
    if time is None:
        return None
    if not isinstance(time, datetime):
        raise UserError(f"{name} must be a datetime, not {time!r}")
    try:
        time.astimezone(UTC)
        return time.astimezone() if time.utcoffset() is None else time
    except (ValueError, OverflowError):
        raise UserError(f"{name} is out of range: {time}") from None


def time_argument(text: str) -> datetime:
    """The `type` of a flag that takes a time."""
    try:
        time = datetime.fromisoformat(text)
        first, second = (time.replace(fold=fold).astimezone() for fold in (0, 1))
    except (ValueError, OverflowError):
        raise ArgumentTypeError(
            f"must be a date and time with the year first, as 2027-01-02T21:30:00, not {text!r}"
        ) from None
    if first != second:
        raise ArgumentTypeError(f"the clocks change at {text}, so give its offset too, as {second.isoformat()}")
    return first if time.utcoffset() is None else time


def later(start: datetime, seconds: float) -> datetime:
    """That many seconds after `start`. Python's own sum is on the wall clock, which daylight saving moves."""
    return (start.astimezone(UTC) + timedelta(seconds=seconds)).astimezone(start.tzinfo)
