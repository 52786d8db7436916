"""What the commands share: messages on stderr, and errors without tracebacks."""

import io
import logging
import os
import sys
from collections.abc import Callable

from mid_fast.runtime.errors import UserError, out_of_memory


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
    except (MemoryError, RuntimeError) as error:
        if not (what := out_of_memory(error)):
            raise
        sys.exit(f"error: {what}{'. Free the card, or use --device cpu' * ('GPU' in what)}")
