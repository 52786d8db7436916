"""Who may read what is written, and what a link or a kill does to a save."""

import os
import shutil
import signal
import stat

import pytest

from mid_fast import evaluate, search
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import remove_partial, replacing, write_text
from tests.helpers import python, read_json, train


@pytest.fixture
def umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_files_of_people_are_private_and_models_follow_the_umask(people, tmp_path, umask):
    run = train(people, tmp_path / "run", "--report", "true")
    evaluate.main([*map(str, ["--model", run, "--data", people, "--save-features", tmp_path / "f.npz"])])
    gallery = ["--gallery", people / "test/p6/visible", "--gallery-modality", "visible", "--save-index", tmp_path / "i"]
    query = [
        "--query",
        people / "test/p6/infrared/0.png",
        "--query-modality",
        "infrared",
        "--sheet",
        tmp_path / "s.png",
    ]
    search.main([*map(str, ["--model", run, *gallery, *query])])
    assert {mode(tmp_path / name) for name in ("run/report.html", "f.npz", "i", "s.png")} == {0o600}
    assert {mode(run / name) for name in ("model.safetensors", "checkpoint.safetensors", "metrics.json")} == {0o664}

    for name in "model.safetensors", "report.html":
        (run / name).chmod(0o640)
    train(people, run, "--report", "true", "--resume", "--epochs", 3)
    assert mode(run / "model.safetensors") == mode(run / "report.html") == 0o640


def test_saving_through_a_link_keeps_the_link(tmp_path):
    for target in tmp_path / "there", tmp_path / "not yet/there":
        (link := tmp_path / "link").symlink_to(target)
        write_text(link, "new")
        assert link.is_symlink() and target.read_text() == "new"
        link.unlink()


KILLED_IN_MID_SAVE = """
import os, signal, sys, pathlib
from mid_fast.runtime.files import replacing

with replacing(pathlib.Path(sys.argv[1])) as scratch:
    scratch.with_name(".tmpAbC123").write_text("as safetensors does")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_save_clears_all_that_a_killed_one_left_and_nothing_of_a_live_one(tmp_path):
    assert python("-c", KILLED_IN_MID_SAVE, tmp_path / "a[1]").returncode == -signal.SIGKILL
    assert any(tmp_path.rglob(".tmp*"))
    with replacing(tmp_path / "a[1]") as scratch:
        scratch.write_text("whole")
        remove_partial(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["a[1]"]


def test_a_resume_clears_the_copy_that_a_killed_save_of_version_1_left(run, people, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / ".tmpAbC123").write_bytes(b"half a model")
    assert not any(train(people, tmp_path / "run", "--resume").glob(".tmp*"))


def test_an_extension_that_fails_keeps_the_runs_scores(run, people, tmp_path, monkeypatch):
    def fail(*args):
        raise UserError("out of luck")

    copy = shutil.copytree(run, tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="luck"):
        patch.setattr("mid_fast.training.step.Stepper.train_step", fail)
        train(people, copy, "--resume", "--epochs", 3)
    assert all((copy / name).read_bytes() == (run / name).read_bytes() for name in ("metrics.json", "report.html"))
    assert read_json(train(people, copy, "--resume", "--epochs", 3) / "metrics.json")["epoch"] == 3
    assert not (copy / "report.html").exists()  # it was of epoch 2, and this run wrote none
