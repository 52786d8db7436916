"""Runs commands in turn, each with a time limit, so that a crash or an overrun loses nothing else."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from mid_fast.runtime.files import write_text

ROOT = Path(__file__).parents[1]
_SECONDS_TO_REPORT = 10  # between the interruption and the kill


class Stage(NamedTuple):
    name: str
    share: float  # of the whole time
    command: list[str]


def run(stage, out, seconds):
    """Says how the stage ended. Its output is in `out`, under its name."""
    with (out / f"{stage.name}.out").open("w") as output, (out / f"{stage.name}.log").open("w") as log:
        process = subprocess.Popen(
            stage.command,
            stdout=output,
            stderr=log,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
        )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_SECONDS_TO_REPORT)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compilers that it started
        process.wait()
    return f"failed ({status})" if status else "done"


def _summary(out, endings, findings):
    done = {name for name, ending, _ in endings if ending == "done"}
    return "\n\n".join([*findings(out, done), tabulate(endings, ["stage", "ended", "seconds"], floatfmt=".0f")]) + "\n"


def run_all(plan, out, seconds, findings=lambda out, done: []):
    """Returns whether every stage was done."""
    started, endings, allowed = time.monotonic(), [], 0
    for stage in plan:
        allowed += seconds * stage.share / sum(each.share for each in plan)
        begun = time.monotonic()
        endings.append((stage.name, run(stage, out, started + allowed - begun), time.monotonic() - begun))
        write_text(out / "summary.txt", _summary(out, endings, findings))
        print(f"{stage.name}: {endings[-1][1]}", file=sys.stderr)
    print(_summary(out, endings, findings))
    return all(ending == "done" for _, ending, _ in endings)
