"""Ctrl-C and SIGTERM, held back until the run is between two steps and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Yields the list that collects them. Only the main thread gets signals, so in another it stays empty."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside `held_signals`: Ctrl-C is still collected, but also raises at once, for code that may block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: object) -> NoReturn:
        collect(number, frame)
        raise KeyboardInterrupt

    collect: Any = signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, collect)


def deliver(number: int) -> NoReturn:
    """Lets a signal that was held have its usual effect."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    signal.raise_signal(number)
    raise InterruptedError(f"training was stopped by {signal.Signals(number).name}")  # the program's handler returned
