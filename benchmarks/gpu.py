"""What a GPU has to say about mid_fast, most telling first, in under ten minutes from a cold start.

    python -m benchmarks.gpu [--out FOLDER] [--minutes M] [--rehearse]

Each stage is a process with a time limit, and passes on the time that it does not use. Its output goes to FOLDER as it
runs, and summary.txt is rewritten as it ends, so a crash or an overrun loses nothing else. A stage that runs out of
time is interrupted first, so that pytest can still report its failures.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks import step
from support.stages import Stage, run_all

_STEP_STAGES = "auto", "stock", "stock-compiled"
# What the emulated GPU cannot check comes first: the CUDA kernels, real graphs, and then the compiled Triton.
_TELLING_TESTS = ["tests/ops/test_ranking.py", "tests/training/test_step.py", "tests/ops/test_kernels.py"]
_MOST_WORKERS = 12  # each holds a CUDA context


def stages(out, rehearse):
    def python(*args):
        return [sys.executable, "-m", *map(str, args)]

    tiny = ["--tiny"] * rehearse
    # The benchmark's shapes, so that this run finds its kernels compiled and chosen.
    settings = {"config": "sysu", "data": "synthetic", "weights": "random", "steps_per_epoch": 2 if rehearse else 100}
    settings |= {"warmup_epochs": 1, "report": False, "out": out / "run"} | (step.TINY if rehearse else {})
    flags = [f"--{name}={list(value) if isinstance(value, tuple) else value}" for name, value in settings.items()]
    pytest = python("pytest", "-v", "-p", "no:cacheprovider", *["-k", "reward and cpu"] if rehearse else ["-m", "gpu"])
    # Each worker compiles the kernels of its own tests, so that they compile in parallel.
    tests = [
        *pytest,
        "-n",
        str(min(len(os.sched_getaffinity(0)), _MOST_WORKERS)),
        "--dist",
        "load",
        "--maxschedchunk=1",
    ]
    ops = "benchmarks/test_ranking.py", "benchmarks/test_macd.py"
    return [
        Stage("auto", 24, step.command("auto", *tiny)),
        Stage("stock", 5, step.command("stock", *tiny)),
        Stage("tests", 22, [*tests, *_TELLING_TESTS]),
        Stage("stock-compiled", 26, step.command("stock-compiled", *tiny)),
        Stage("profile", 4, step.command("auto", "--profile", *tiny)),
        Stage("train", 6, python("mid_fast.train", *flags, "--epochs=1")),
        Stage("resume", 5, python("mid_fast.train", "--resume", f"--out={out / 'run'}", "--epochs=2")),
        Stage("count", 6, python("benchmarks.count", "--json", *tiny)),
        Stage("ops", 6, [*pytest, *ops]),
        Stage("other-tests", 8, [*tests, "tests", *(f"--ignore={path}" for path in _TELLING_TESTS)]),
    ]


def _profile_beside_count(measured, counted):
    ours = {row["kind"]: row["ms"] for row in counted["kinds"] if not row["kind"].startswith("torch ")}
    rows = [(kind, measured.pop(f"{kind}_kernel", None), ms) for kind, ms in ours.items()]
    rows.append(("all others", sum(measured.values()), counted["ms"] - sum(ours.values())))
    others = [(f"  {name[:70]}", ms, None) for name, ms in list(measured.items())[:12]]
    return tabulate(rows + others, ["kernel", "measured ms", "counted ms (H100)"], floatfmt=".3f")


def findings(out, done):
    """The tables that the stages which are `done` allow."""

    def result(name):
        return json.loads((out / f"{name}.out").read_text().splitlines()[-1])

    parts = []
    if rows := [result(name) for name in _STEP_STAGES if name in done]:
        parts.append(step.table(rows))
    if "profile" in done:
        counted = result("count") if "count" in done else {"kinds": [], "ms": 0}
        parts.append(_profile_beside_count(result("profile")["kernels"], counted))
    if "train" in done:
        epochs = map(json.loads, (out / "run/log.jsonl").read_text().splitlines())
        rows = [(e["epoch"], e["loss"], 1000 * e["train_seconds"] / e["steps"]) for e in epochs]
        parts.append(tabulate(rows, ["epoch of a real run", "loss", "ms a step"], floatfmt=".2f"))
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, help="a new folder (default: under runs/)")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all the stages (default: 9.5)")
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size, which a CPU can do")
    args = parser.parse_args()
    out = (args.out or Path("runs", time.strftime("gpu-%Y%m%d-%H%M%S"))).resolve()
    if out.exists() and any(out.iterdir()):
        parser.error(f"--out: {out} is not empty")
    has_gpu = "import sys; from mid_fast.runtime.hardware import pick_device; sys.exit(pick_device().type != 'cuda')"
    if not args.rehearse and subprocess.run([sys.executable, "-c", has_gpu]).returncode:
        parser.error("there is no usable GPU; --rehearse runs the stages on a CPU")
    out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {out}", file=sys.stderr)
    sys.exit(not run_all(stages(out, args.rehearse), out, 60 * args.minutes, findings))


if __name__ == "__main__":
    main()
