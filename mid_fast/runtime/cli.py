"""What the commands share: messages on stderr, and errors without tracebacks."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mid_fast.runtime.errors import UserError, out_of_memory


def is_first_process() -> bool:
    """Of a `torchrun` job, or alone. Unlike `processes.number`, it answers before torch is imported."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def messages_on_stderr() -> Iterator[None]:
    """Prints the package's messages meanwhile, unless the program has set up logging for itself."""
    log, handler = logging.getLogger("mid_fast"), logging.StreamHandler()
    if log.hasHandlers():
        yield
        return
    level = log.level
    log.addHandler(handler)
    log.setLevel(level or (logging.INFO if is_first_process() else logging.ERROR))
    log.propagate = False  # a library may give the root a handler later, and each line would come twice
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


def run(main: Callable[[], object]) -> None:
    """Runs a command's `main`, and turns what a user can put right into one line and an exit status."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # a file that it cannot read is named in our own words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the script of a file's name
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that `finally` blocks run
    try:
        with messages_on_stderr():
            main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (MemoryError, RuntimeError) as error:
        if not (what := out_of_memory(error)):
            raise
        sys.exit(f"error: {what}. Free the GPU, or use --device cpu" if "GPU" in what else f"error: {what}")
    finally:
        signal.signal(signal.SIGTERM, before)
