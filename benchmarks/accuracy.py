"""Each recipe's accuracy and training time on the given sets, beside the edge histograms.

    python -m benchmarks.accuracy --data ROOT [ROOT ...] [--recipes frozen small_plus "small_plus --mixup none"]

A recipe may also be a script that takes --data, --seed and --out and writes metrics.json, as those in examples/ do.
A time is that of the whole command in a new process, with no image cache. Scores are from infrared to visible.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks import edges

DIRECTION = "infrared_to_visible"
HEADERS = "set", "method", "rank-1", "mAP", "true matches kept at 10% false alarms", "seconds"


def trained(root, recipe, seed, out):
    """The run's scores, and its time."""
    words = shlex.split(recipe)
    program = words if words[0].endswith(".py") else ["-m", "mid_fast.train", "--config", *words]
    command = sys.executable, *program, "--data", root
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), os.environ | {"MID_FAST_CACHE": cache}
        done = subprocess.run([*command, "--seed", str(seed), "--out", out], env=environment, capture_output=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr.decode())
    (out / "messages.txt").write_bytes(done.stderr)
    return json.loads((out / "metrics.json").read_text(encoding="utf-8")), seconds


def numbers(metrics, seconds):
    """In the order of `HEADERS`. A benchmark's own protocol gives its first setting."""
    result = metrics["results"].get(DIRECTION) or next(iter(metrics["results"].values()))
    keeps = (metrics["thresholds"].get(DIRECTION) or {}).get("keeps")
    return result["rank1"], result["mAP"], None if keeps is None else 100 * keeps, seconds


def summary(values):
    if None in values:
        return ""
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="ROOT", nargs="+", required=True)
    parser.add_argument("--recipes", nargs="+", default=["frozen", "small_plus"], help="each may have flags after it")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the runs in this new folder")
    args, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as scratch:
        for place, root in enumerate(args.data):
            methods = {"edge histograms": [numbers(edges.tuned(root)[1], None)]}
            for number, recipe in enumerate(args.recipes):
                runs = (
                    (seed, Path(args.out or scratch, f"set{place}-recipe{number}-seed{seed}")) for seed in args.seeds
                )
                methods[recipe] = [numbers(*trained(root, recipe, seed, out)) for seed, out in runs]
                print(root.name, recipe, methods[recipe], file=sys.stderr)
            rows += [(root.name, name, *map(summary, zip(*runs, strict=True))) for name, runs in methods.items()]
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
