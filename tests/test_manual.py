"""The manual's examples, executed."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mid_fast import evaluate
from support.trees import write_folders, write_image
from tests.footage import write_footage
from tests.helpers import ROOT, TINY


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_researchers_page(timm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks("research.md", "python"):
        exec(code, names)
    assert [line["epoch"] for line in names["history"]] == [1, 2] and all(
        line["centre"] > 0 for line in names["history"]
    )
    assert names["metrics"]["epoch"] == 2
    assert names["night"].allclose(names["both"][4:], atol=1e-5)
    assert names["mAP"] == pytest.approx((1 / 2 + 1 / 3) / 2)
    (command,) = blocks("research.md", "sh")
    evaluate.main(shlex.split(command)[3:])
    assert (tmp_path / "paper/bases.pdf").exists()


def test_the_example_of_the_ops_page():
    (code,) = blocks("ops.md", "python")
    exec(code, names := {})
    assert names["both"].shape == (16, 128, 24, 12)
    assert names["night"].allclose(names["both"][8:], atol=1e-5)


def test_the_guides_commands_run(tmp_path):
    """With a tiny recipe in place of the default."""
    pytest.importorskip("onnxruntime")
    (tmp_path / "tiny.yaml").write_text(json.dumps({"base": "small"} | TINY))
    write_folders(tmp_path / "campus")
    write_folders(tmp_path / "depot", test=6, salt="depot")
    for path in "monday/a.jpg", "monday/b.jpg", "night.png", *(f"depot_crops/{n}.jpg" for n in range(40)):
        write_image(tmp_path / path, path)
    for name, grey in ("day", False), ("night", True):
        write_footage(tmp_path / f"{name}.mp4", grey=grey)
    script = "".join(blocks("guide.md", "sh")).replace(".train ", ".train --config tiny.yaml ")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all((tmp_path / made).exists() for made in ("onnx/infrared.onnx", "answer.html", "site.index"))
    assert re.search(r"1 +[-\d.]+ +\S*day.mp4#\d+ +gate +2027-01-02 09:30", result.stdout)
    for code in blocks("guide.md", "python"):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
