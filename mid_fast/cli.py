"""What the commands share: messages on stderr, and errors without tracebacks."""

import io
import logging
import os
import sys
from collections.abc import Callable

from mid_fast.errors import UserError

_OUT_OF_MEMORY = (
    "the GPU ran out of memory. Free the card, or use --device cpu; in training, try --store disk, "
    "fewer --identities or --instances, or a smaller --height and --width"
)


def _log_to_stderr() -> None:
    log = logging.getLogger("mid_fast")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    log.propagate = False


def run(main: Callable[[], object]) -> None:
    _log_to_stderr()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # a file that it cannot read is named in our own words
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the script of a file's name
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except RuntimeError as error:
        if type(error).__name__ == "OutOfMemoryError":  # by name, since torch may not have been imported
            sys.exit(f"error: {_OUT_OF_MEMORY}")
        raise
