"""`python -m benchmarks.gpu`, rehearsed on a CPU."""

import json
import sys

import pytest

from support.stages import Stage, run_all
from tests.helpers import ROOT, python, without_interpreter


@pytest.mark.slow
def test_every_stage_runs_at_a_tiny_size(tmp_path):
    environment = without_interpreter() | {"CUDA_VISIBLE_DEVICES": ""}
    result = python("-m", "benchmarks.gpu", "--rehearse", "--minutes", 30, "--out", tmp_path, cwd=ROOT, env=environment)
    assert result.returncode == 0, result.stdout + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    for expected in "stock-compiled  Stock", "cross_block_grad", "epoch of a real run":
        assert expected in (tmp_path / "summary.txt").read_text()
    count = json.loads((tmp_path / "count.out").read_text().splitlines()[-1])
    convolutions = next(kind for kind in count["kinds"] if kind["kind"] == "conv_forward")
    assert count["l2_gigabytes"] > convolutions["l2_gigabytes"] > convolutions["gigabytes"]
    assert len((tmp_path / "run/log.jsonl").read_text().splitlines()) == 2


def test_a_stage_that_crashes_or_hangs_loses_nothing_else(tmp_path):
    hang = "import time\nprint('so far')\ntry: time.sleep(99)\nfinally: print('its report')"
    scripts = {"crash": "import os; os.abort()", "hang": hang, "last": "pass"}
    plan = [Stage(name, 1, [sys.executable, "-c", script]) for name, script in scripts.items()]
    assert not run_all(plan, tmp_path, 6)
    ended = [line.split()[1] for line in (tmp_path / "summary.txt").read_text().splitlines()[2:]]
    assert ended == ["failed", "out", "done"]
    assert (tmp_path / "hang.out").read_text() == "so far\nits report\n"
