"""A run's folder: the names of its files, and claiming it. It imports no torch, so that a refusal is immediate."""

from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import remove_partial

CONFIG_FILE, LOG_FILE, METRICS_FILE, REPORT_FILE = "config.yaml", "log.jsonl", "metrics.json", "report.html"
MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.safetensors"
LINKS_FILE, LINKS_PAGE = "links.csv", "links.html"


def new_folder(name: str) -> Path:
    """Makes the first of runs/NAME, runs/NAME-2, ... that does not exist."""
    for number in count(1):
        folder = Path("runs") / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def claim(run: Path, resume: bool) -> FileLock:
    """Returns the held lock, which the system drops however the process ends."""
    lock = FileLock(run / ".lock")
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"{run} is in use by another process") from None
    except OSError as error:
        raise UserError(f"out: cannot use {run}: {error.strerror}") from None

    has = {path.name for path in run.iterdir()}
    ours = has & {CONFIG_FILE, LOG_FILE, METRICS_FILE, REPORT_FILE, MODEL_FILE, CHECKPOINT_FILE, LINKS_FILE, LINKS_PAGE}
    problem = None
    if ours and not resume:
        problem = f"{run} already holds a run. Add --resume to continue it, or choose another --out"
    elif CHECKPOINT_FILE not in has and ours - {CONFIG_FILE}:
        problem = f"{run} has results but no checkpoint, so resuming would overwrite them. To build on it, use --init"
    if problem:
        lock.release()
        raise UserError(problem)
    remove_partial(run)
    if CHECKPOINT_FILE in has:
        for left in run.glob(".tmp??????"):  # safetensors' own scratch, which version 0.1 let it write here
            left.unlink()
    return lock
