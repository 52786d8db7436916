"""Whole runs: resuming, failing, fine-tuning, and two ranks."""

import errno
import json
import math
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from mid_fast import train as command
from mid_fast.model.saved import SavedModel
from mid_fast.runtime import cli, tensorfile
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.run_folder import claim
from mid_fast.training.divergence import DivergenceCheck
from support.trees import write_folders, write_image
from support.workload import noise_stepper
from tests.helpers import (
    TINY,
    flags,
    log_of,
    python,
    read_json,
    relative_error,
    same_bits,
    tiny_config,
    torchrun,
    train,
)

LONG = (
    "--config",
    "small",
    "--config",
    "plus",
    "--epochs",
    50,
    "--steps_per_epoch",
    5,
    "--average",
    0.999,
    "--schedule",
    "cosine",
)
FILES = "model.safetensors", "checkpoint.safetensors"


def arguments(data, out, *more):
    return [*flags(TINY), *map(str, ["--data", data, "--out", out, *more])]


def start(data, out, *more, hash_seed=0):
    environment = os.environ | {"PYTHONHASHSEED": str(hash_seed), "OMP_NUM_THREADS": "1"}
    line = [sys.executable, "-m", "mid_fast.train", *arguments(data, out, *more)]
    return subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_an_epoch(process):
    assert any(line.startswith("epoch") for line in process.stderr)


def assert_same_run(first, second):
    assert all(same_bits(first / name, second / name) for name in FILES)
    assert [(line["epoch"], line["loss"]) for line in log_of(first)] == [
        (line["epoch"], line["loss"]) for line in log_of(second)
    ]
    assert read_json(first / "metrics.json") == read_json(second / "metrics.json")


def test_the_demo_doubles_its_map(tmp_path):
    result = python("-m", "mid_fast.train", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0 and "synthetic" in result.stderr, result.stderr
    assert (tmp_path / "runs/demo/report.html").exists()
    metrics = read_json(tmp_path / "runs/demo/metrics.json")
    assert all(scores["mAP"] > 2 * metrics["untrained"][name]["mAP"] for name, scores in metrics["results"].items())


def test_a_run_killed_or_stopped_at_any_moment_ends_with_the_same_bits(people, tmp_path):
    alone, troubled, rng = tmp_path / "alone", tmp_path / "troubled", random.Random(0)
    with start(people, alone, *LONG) as process:
        assert process.wait() == 0
    for turn, how in enumerate([signal.SIGKILL, signal.SIGINT, "in mid-save", signal.SIGTERM, signal.SIGKILL], 1):
        with start(people, troubled, *LONG, "--resume", hash_seed=turn) as process:
            wait_for_an_epoch(process)
            if how == "in mid-save":
                while process.poll() is None and not any(troubled.glob(".*.partial")):
                    pass
            else:
                time.sleep(rng.uniform(0, 0.06))
            process.send_signal(signal.SIGKILL if how == "in mid-save" else how)
            assert process.wait() == (128 + how if how in (signal.SIGINT, signal.SIGTERM) else -signal.SIGKILL)
            assert "Traceback" not in process.stderr.read()
    with start(people, troubled, *LONG, "--resume", hash_seed=9) as process:
        assert process.wait() == 0
    assert_same_run(alone, troubled)
    assert not any(troubled.glob(".*.partial"))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_run_extends_on_moved_data_and_its_config_reruns_it(precision, people, tmp_path):
    short = train(people, tmp_path / "short", "--epochs", 1, "--precision", precision)
    moved = shutil.copytree(people, tmp_path / "moved")
    command.main(["--resume", "--out", str(short), "--epochs", "2", "--data", str(moved)])
    command.main(["--config", str(short / "config.yaml"), "--out", str(tmp_path / "again")])
    assert_same_run(short, tmp_path / "again")


def test_a_whole_run_and_its_resume_on_each_device(device, people, tmp_path):
    """In the device's default precision, kernels and graph. Only a CPU promises equal bits."""
    settings = "--device", device, "--precision", "auto", "--average", 0.5, "--lr", 0.002
    alone = train(people, tmp_path / "alone", *settings)
    train(people, tmp_path / "resumed", *settings, "--epochs", 1)
    resumed = train(people, tmp_path / "resumed", *settings, "--resume")
    tolerance = 0 if device.type == "cpu" else 0.02
    assert [line["loss"] for line in log_of(resumed)] == pytest.approx(
        [line["loss"] for line in log_of(alone)], tolerance, 0
    )
    ours, theirs = (load_file(run / FILES[1]) for run in (resumed, alone))
    for name in "average.network.head.projection", "optimiser.network.head.projection.momentum_buffer":
        assert relative_error(ours[name], theirs[name]) <= 10 * tolerance
    assert read_json(resumed / "metrics.json")["epoch"] == 2


def test_the_first_progress_line_has_a_loss_and_the_peak_memory(device, people, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "mid_fast")
    monkeypatch.setattr("mid_fast.training.logger._SECONDS_TO_FIRST_LINE", 0)
    for first_step, more in (1, ("--epochs", 1)), (4, ("--resume",)):
        train(people, tmp_path, "--device", device, "--kernels", "library", *more)
        assert re.search(rf"step {first_step}/\d: loss \d+\.\d+, .*\d GiB at most", caplog.text)


@pytest.mark.gpu
def test_divergence_between_a_gpus_looks_is_found_late_and_never_saved():
    stepper = noise_stepper(tiny_config(), "cuda", classes=6)
    divergence, checked_for_saving = DivergenceCheck(stepper, 0), DivergenceCheck(stepper, 0)
    with pytest.raises(UserError, match="stopped being finite by step 50"):
        for step in range(1, 200):
            stepper.totals += math.nan if step == 30 else 1
            divergence.after(step)
            if step == 31:
                with pytest.raises(UserError, match="stopped being finite by step 31"):
                    checked_for_saving.check_state(step, stepper.tensors())
    assert step == 75  # it judges the copy that it asked for one look earlier, and so never waits for the newest step


def test_a_run_is_never_overwritten_or_shared(run, people, tmp_path):
    with pytest.raises(UserError, match="already holds a run"):
        train(people, run)
    lock = claim(tmp_path, False)
    result = python("-m", "mid_fast.train", "--out", tmp_path)
    lock.release()
    assert (result.returncode, result.stderr) == (1, f"error: {tmp_path} is in use by another process\n")
    shutil.copy(run / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match="no checkpoint"):
        train(people, tmp_path, "--resume")


def test_a_resume_names_what_differs(run, people, tmp_path):
    with pytest.raises(UserError, match=r"lr was 0\.01 and is now 0\.5"):
        train(people, run, "--resume", "--lr", 0.5)
    other = shutil.copytree(people, tmp_path / "other")
    write_image(other / "train/p1/visible/0.png", "someone else")
    (other / "train/p2").rename(other / "train/q")
    with pytest.raises(
        UserError, match="new identities: q; missing identities: p2; identities whose images changed: p1"
    ):
        train(other, run, "--resume")


def test_a_full_disk_keeps_the_last_checkpoint(run, people, tmp_path, monkeypatch):
    def fill_up(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    copy = shutil.copytree(run, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"checkpoint\.safetensors: No space"):
        patch.setattr(tensorfile, "save_file", fill_up)
        train(people, copy, "--resume", "--epochs", 3)
    assert all(same_bits(run / name, copy / name) for name in FILES)
    assert len(log_of(train(people, copy, "--resume", "--epochs", 3))) == 3


def test_divergence_and_collapse_stop_the_run_unsaved(people, tmp_path):
    with pytest.raises(UserError, match=r"stopped being finite.*lr 1e\+30"):
        train(people, tmp_path / "diverged", "--lr", 1e30)
    blank = shutil.copytree(people, tmp_path / "blank")
    for path in blank.rglob("*.png"):
        Image.new("L", (16, 32)).save(path)
    with pytest.raises(UserError, match=r"collapsed.*blank"):
        train(blank, tmp_path / "collapsed", "--config", "small")
    assert not any(tmp_path.rglob("*.safetensors"))


def test_fine_tuning_keeps_the_network_and_renews_the_classifiers(run, tmp_path):
    data = write_folders(tmp_path / "data", train=4, salt="new")
    settings = ["--data", str(data), "--init", str(run), "--identities", "2", "--epochs", "1", "--report", "false"]
    command.main([*settings, "--lr", "1e-20", "--out", str(tmp_path / "tuned")])
    before, after = (load_file(folder / "model.safetensors") for folder in (run, tmp_path / "tuned"))
    assert torch.equal(before["network.head.projection"], after["network.head.projection"])
    assert after["network.classifiers"].shape[2] == 4
    with pytest.raises(UserError, match="n_d 3"):
        command.main([*settings, "--n_d", "2", "--out", str(tmp_path / "other")])


def test_validation_is_logged_and_scored_in_place_of_the_test_set(people, tmp_path):
    run = train(people, tmp_path, "--validation", 0.34)
    results = read_json(run / "metrics.json")["results"]
    assert list(results) == ["validation/infrared_to_visible", "validation/visible_to_infrared"]
    assert log_of(run)[-1]["validation_mAP"] == results["validation/infrared_to_visible"]["mAP"]


def test_missing_weights_and_memory_say_what_to_do(people, tmp_path, monkeypatch):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = python("-m", "mid_fast.train", "--data", people, "--identities", 2, "--out", tmp_path / "run", env=offline)
    assert result.returncode == 1
    assert re.search("resolve/[0-9a-f]{40}/.*--weights FILE", result.stderr) and "Traceback" not in result.stderr

    def run_out(*args):
        raise torch.OutOfMemoryError

    with pytest.raises(SystemExit, match=r"GPU ran out.*--device cpu"):
        cli.run(run_out)
    monkeypatch.setattr("mid_fast.training.step.Stepper.train_step", run_out)
    with pytest.raises(UserError, match=r"GPU ran out of memory. Lower --instances \(now 5\)$"):
        train(people, tmp_path / "large", "--instances", 5)


@pytest.mark.parametrize(
    "setting",
    [
        "instances 100000000",
        "embedding 100000000",
        "channels 100000",
        "stripes 100000000",
        "agent_channels 100000000",
        f"instances {10**30}",
    ],
)
def test_a_setting_that_cannot_fit_is_refused_by_name(setting, people, tmp_path):
    name, value = setting.split()
    with pytest.raises(UserError, match=rf"needs at least .* GiB.*Lower --{name} \(now {value}\)$"):
        train(people, tmp_path, f"--{name}", value)


def test_a_piped_run_shows_its_speed_time_left_and_peak_memory(people, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "mid_fast")
    monkeypatch.setattr("mid_fast.training.logger._SECONDS_BETWEEN_LINES", 0)
    run = train(people, tmp_path)
    assert re.search(r"step 2/6: loss [\d.]+, [\d.]+ images/s, [\d.]+ GiB at most, \d+:\d\d left", caplog.text)
    assert re.search(r"epoch 1/2: .* GiB at most", caplog.text)
    assert 0.1 < log_of(run)[0]["peak_gib"] < 100


def test_damaged_and_newer_models_are_refused(run, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        SavedModel.load(tmp_path)
    monkeypatch.setitem(tensorfile.FORMAT_VERSIONS, "model", 0)
    with pytest.raises(UserError, match="upgrade"):
        SavedModel.load(run)


SAVES_EACH_RANK = """
import os, sys
from safetensors.torch import save_file
from mid_fast.runtime import cli
from mid_fast import train
from mid_fast.training.loop import Loop

def train_and_save(loop, callbacks, train=Loop.train):
    metrics = train(loop, callbacks)
    save_file(loop.stepper.model_tensors(), loop.run.folder / f"rank{os.environ['RANK']}")
    return metrics

Loop.train = train_and_save
cli.run(train.main)
"""


def test_two_ranks_train_resume_and_evaluate(run, people, tmp_path):
    (script := tmp_path / "each_rank.py").write_text(SAVES_EACH_RANK)
    alone, resumed = tmp_path / "alone", tmp_path / "resumed"
    assert "a global batch of 36 images" in torchrun(script, *arguments(people, alone)).stderr
    torchrun("-m", "mid_fast.train", *arguments(people, resumed, "--epochs", 1))
    torchrun(script, *arguments(people, resumed, "--resume"))
    assert_same_run(alone, resumed)
    assert same_bits(resumed / "rank0", resumed / "rank1")
    assert not same_bits(alone / FILES[0], run / FILES[0])

    # More images than a batch, so that both ranks embed some.
    evaluate = (
        "-m",
        "mid_fast.evaluate",
        "--model",
        alone,
        "--data",
        write_folders(tmp_path / "many", 0, 180, salt="x"),
        "--json",
        "--device=cpu",  # two processes would need two GPUs
    )
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    assert json.loads(torchrun(*evaluate).stdout) == json.loads(python(*evaluate, env=one_thread).stdout)
    with pytest.raises(UserError, match="began with 2"):
        train(people, alone, "--resume")
