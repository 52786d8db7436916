"""The manual's examples, executed."""

import json
import re
import runpy
import shlex

import numpy as np
import pytest

from mid_fast import evaluate
from mid_fast.experiments.rows import read_rows
from support.trees import write_folders, write_image
from tests.footage import HEIGHT, WIDTH, mot_rows, write_footage
from tests.helpers import ROOT, TINY, python


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_researchers_page(timm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks("research.md", "python"):
        exec(code, names)
    assert [line["epoch"] for line in names["history"]] == [1, 2]
    assert all(line["centre"] > 0 for line in names["history"])
    assert names["metrics"]["epoch"] == 2
    (command,) = blocks("research.md", "sh")
    evaluate.main(shlex.split(command)[3:])
    assert (tmp_path / "paper/bases.pdf").exists()


def test_the_page_for_a_model_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks("own-model.md", "python"):
        exec(code, names)
    assert names["metrics"]["results"]["infrared_to_visible"]["mAP"] > 10 and (tmp_path / "cmc.pdf").exists()
    assert names["batches"].classes == 50 and names["clean"].modality.tolist() == [1] * 32
    assert names["night"].allclose(names["both"][4:], atol=1e-5)
    assert names["mAP"] == pytest.approx((1 / 2 + 1 / 3) / 2)


def test_the_readmes_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks("../README.md", "python")
    exec(code.replace(").fit()", ", epochs=1, steps_per_epoch=2, report=False).fit()"), {})
    assert (
        re.findall(r"^(visible|infrared) \S+\.jpg", capsys.readouterr().out, re.MULTILINE)
        == ["visible"] * 3 + ["infrared"] * 3
    )


def test_the_sweep_pages_rows(tmp_path):
    (tmp_path / "rows.yaml").write_text(blocks("sweeps.md", "yaml")[0])
    assert read_rows(tmp_path / "rows.yaml")[2].changes() == {"regions": 3, "clip_grad": 5}


def test_the_api_reference_is_current():
    page = runpy.run_path(ROOT / "docs/make_api.py")["page"]()
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == page, "run: python docs/make_api.py"


def test_the_example_of_the_ops_page():
    (code,) = blocks("ops.md", "python")
    exec(code, names := {})
    assert names["both"].shape == (16, 128, 24, 12)
    assert names["night"].allclose(names["both"][8:], atol=1e-5)


ENGINEERS_PAGES = "guide.md", "unlabelled.md", "search.md", "footage.md", "deploying.md"
# Runs the pages' commands in one process, which saves importing torch for each. The tiny model's mAP is noise.
SHELL = """
import runpy, shlex, sys
from mid_fast.evaluation import int8
int8.MOST_MAP_LOST = 100
for line in sys.stdin:
    python, flag, module, *sys.argv[1:] = shlex.split(line)
    assert (python, flag) == ("python", "-m")
    runpy.run_module(module, run_name="__main__")
"""


def test_the_engineers_pages(tmp_path, monkeypatch):
    """With a tiny recipe in place of the default."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.yaml").write_text(json.dumps({"base": "small"} | TINY))
    write_folders(tmp_path / "campus", test=6)
    write_folders(tmp_path / "depot", test=6, salt="depot")
    for path in "monday/a.jpg", "monday/b.jpg", "night.png", *(f"depot_crops/{n}.jpg" for n in range(40)):
        write_image(tmp_path / path, path)
    for name, grey in ("day", False), ("night", True):
        write_footage(tmp_path / f"{name}.mp4", grey=grey)
        for frame, track, left, top, width, height, *_ in mot_rows():  # as Ultralytics writes them
            box = np.array([left + width / 2, top + height / 2, width, height]) / (2 * [WIDTH, HEIGHT])
            (folder := tmp_path / f"boxes/{name}/labels").mkdir(parents=True, exist_ok=True)
            with (folder / f"{name}_{frame}.txt").open("a") as file:
                print(0, *box, track, file=file)
    script = "".join(block for page in ENGINEERS_PAGES for block in blocks(page, "sh"))
    result = python("-c", SHELL, input=script.replace(".train ", ".train --config tiny.yaml "))
    assert result.returncode == 0, result.stderr
    assert all((tmp_path / made).exists() for made in ("campus-int8/infrared.onnx", "answer.html", "site.index"))
    assert re.search(r"1 +[-\d.]+ +\S*day.mp4#\d+ +gate +2027-01-02 09:30", result.stdout)

    names = {}
    for code in (block for page in ENGINEERS_PAGES for block in blocks(page, "python")):
        exec(code, names)
    assert len(names["nearest"]) == min(names["database"].count("visible").count, 10) > 0
    np.testing.assert_allclose(names["embedding"][0], names["embeddings"][0], atol=1e-5)


def test_every_link_leads_to_a_page_and_a_heading():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, page
