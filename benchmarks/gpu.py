"""What a GPU has to say about mid_fast, most telling first, in under eight minutes from a cold start.

    python -m benchmarks.gpu [--out FOLDER] [--minutes M] [--rehearse]

Each stage is a process with a time limit, and passes on the time that it does not use. Its output goes to FOLDER as it
runs, and summary.txt is rewritten as it ends, so a crash or an overrun loses nothing else.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks import step
from support.stages import Stage, run_all

_STEP_STAGES = "auto", "stock", "stock-compiled"


def stages(out, rehearse):
    def python(*args):
        return [sys.executable, "-m", *map(str, args)]

    tiny = ["--tiny"] * rehearse
    # The benchmark's shapes, so that this run finds its kernels compiled and chosen.
    settings = {"config": "sysu", "data": "synthetic", "weights": "random", "steps_per_epoch": 2 if rehearse else 100}
    settings |= {"warmup_epochs": 1, "report": False, "out": out / "run"} | (step.TINY if rehearse else {})
    flags = [f"--{name}={list(value) if isinstance(value, tuple) else value}" for name, value in settings.items()]
    chosen = ["-k", "reward and cpu"] if rehearse else ["-m", "gpu"]
    ops = "benchmarks/test_ranking.py", "benchmarks/test_macd.py"
    return [
        Stage("auto", 25, step.command("auto", *tiny)),
        Stage("stock", 6, step.command("stock", *tiny)),
        Stage("stock-compiled", 30, step.command("stock-compiled", *tiny)),
        Stage("profile", 5, step.command("auto", "--profile", *tiny)),
        Stage("count", 6, python("benchmarks.count", "--json", *tiny)),
        Stage("train", 7, python("mid_fast.train", *flags, "--epochs=1")),
        Stage("resume", 6, python("mid_fast.train", "--resume", f"--out={out / 'run'}", "--epochs=2")),
        Stage("ops", 8, python("pytest", "-v", "-p", "no:cacheprovider", *chosen, *ops)),
        Stage("tests", 7, python("pytest", "-v", "-p", "no:cacheprovider", *chosen, "tests")),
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
    parser.add_argument("--minutes", type=float, default=7.8, help="the time for all the stages (default: 7.8)")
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
