"""Sweeps over the paper's tables and the user's own."""

import csv
import json
import statistics

import pytest

from mid_fast import UserError, plot_cmc, sweep
from mid_fast.reporting.figures import catalogue
from mid_fast.settings.recipes import saved_config
from support.trees import write_image, write_regdb
from tests.helpers import TINY, flags, read_json


def test_a_table_runs_once_over_the_gpus_given(tmp_path, capsys):
    out = tmp_path / "out"
    args = [*flags(TINY), "--data", str(write_regdb(tmp_path / "data")), "--out", str(out), "--gpus", "4", "5"]
    sweep.main([*args, "--table", "1", "--trials", "1", "2"])
    printed, models = (
        capsys.readouterr().out,
        {path: path.stat().st_mtime_ns for path in out.rglob("model.safetensors")},
    )
    values = [read_json(model.with_name("metrics.json"))["results"]["visible_to_infrared"]["mAP"] for model in models]
    assert f"{sum(values) / 2:.2f} ± {abs(values[0] - values[1]) / 2**0.5:.2f}" in printed
    assert "84.85" in printed

    sweep.main([*args, "--table", "1", "--trials", "1", "2"])
    assert capsys.readouterr().out == printed
    assert {path: path.stat().st_mtime_ns for path in models} == models
    with pytest.raises(UserError, match="lr was"):
        sweep.main([*args, "--trials", "1", "--lr", "0.5"])
    with pytest.raises(UserError, match=r"train_visible_3\.txt"):
        sweep.main([*args, "--trials", "3"])


def test_a_sweep_never_reprints_scores_of_images_that_have_changed(tmp_path, capsys):
    def printed():
        sweep.main([*flags(TINY), "--data", str(data), "--out", str(tmp_path / "out"), "--trials", "1"])
        return capsys.readouterr().out

    data = write_regdb(tmp_path / "data")
    before = printed()
    for path in data.glob("Thermal/[56]/*"):
        write_image(path, "a stranger")
    assert printed() != before
    write_image(next(data.glob("Thermal/1/*")), "a stranger in training")
    with pytest.raises(UserError, match="identities whose images changed: 1"):
        printed()


ROWS = """\
\ufeff# An ablation
1.10:
no: {mixup: none, lr: 1e-3}
"=B+M_d & [50%]": &shared
  base: [baseline_mixup, more.yaml]
  test_flip: true
../up: {<<: *shared, base: frozen}
"""


@pytest.fixture
def swept(people, tmp_path, monkeypatch):
    """Runs the command with made-up scores in place of training, and returns its jobs."""

    def run_jobs(jobs, gpus):
        for number, job in enumerate(jobs):
            result = dict.fromkeys(("rank1", "mAP", "mINP"), number**2) | {"cmc": [number] * 20}
            metrics = {
                "results": {"infrared_to_visible": result},
                "epoch": 2,
                "flip": job.config.test_flip,
                "rerank": False,
            }
            job.folder.mkdir(parents=True, exist_ok=True)
            (job.folder / "metrics.json").write_text(json.dumps(metrics))
        seen.extend(jobs)

    def run(*args, rows=None):
        if rows is not None:
            (tmp_path / "rows.yaml").write_text(rows, encoding="utf-8", newline="\r\n")
            args = *args, "--rows", tmp_path / "rows.yaml"
        sweep.main(list(map(str, ["--data", people, "--out", tmp_path / "out", *args])))
        return seen

    seen = []
    monkeypatch.setattr(sweep, "run_jobs", run_jobs)
    (tmp_path / "more.yaml").write_text("margin: 0.7")
    return run


def test_rows_keep_their_names_and_outrank_the_flags(swept, tmp_path, capsys):
    jobs = swept("--config", "small", "--lr", 0.5, "--seeds", 3, 4, rows=ROWS)
    assert [job.row.label for job in jobs[::2]] == ["1.10", "no", "=B+M_d & [50%]", "../up"]
    assert [job.config.seed for job in jobs] == [3, 4] * 4
    assert {job.folder.resolve().parents[1] for job in jobs} == {tmp_path / "out"} and len(
        {j.folder for j in jobs}
    ) == 8
    plain, unmixed, based, frozen = (job.config for job in jobs[::2])
    assert (plain.lr, plain.mixup, unmixed.lr, unmixed.mixup) == (0.5, "agent", 1e-3, "none")
    assert (based.n_d, based.margin, based.height, frozen.epochs, frozen.test_flip) == (0, 0.7, 96, 0, True)

    with (tmp_path / "out/summary.csv").open(encoding="utf-8-sig") as file:
        third = list(csv.DictReader(file))[2]
    assert third["row"] == "'=B+M_d & [50%]"  # or a spreadsheet would run it
    assert (float(third["mAP_mean"]), float(third["mAP_std"])) == (20.5, statistics.stdev([16, 25]))
    latex = (tmp_path / "out/summary.tex").read_text()
    assert r"=B+M\_d \& {[}50\%{]} & Infrared to visible & 20.50 $\pm$ 6.36 & " in latex
    printed = capsys.readouterr().out
    assert printed.count("flip on") == printed.count("flip off") == 2 and (tmp_path / "out/summary_cmc.pdf").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "must hold lines of `row name"),
        ("{}", "has no rows"),
        ("- {name: a}", "must hold lines of `row name"),
        ("a:\nb:\na:", "sets a twice"),
        ("mixup: none", "row 'mixup' must hold lines of `setting: value`"),
        ("a: {mixp: none}", "row 'a'.*mixp"),
        ("a: {lr: 1, lr: 2}", "row 'a' sets lr twice"),
        ("a: {regions: 999}", "row 'a': regions must"),
        ("a: {seed: 1}", "--seeds"),
        ("a: {base: absent.yaml}", r"absent\.yaml"),
        ("a: {lr: 1", r"rows\.yaml"),
    ],
)
def test_bad_rows_are_refused_before_any_run(rows, message, swept, tmp_path):
    with pytest.raises(UserError, match=message):
        swept(rows=rows)
    assert not (tmp_path / "out").exists()


def test_a_negative_seed_is_refused_before_any_run(swept):
    with pytest.raises(UserError, match="seed must be at least 0"):
        swept("--seeds", 0, -1)


def test_two_config_files_are_one_row_that_says_so(swept, tmp_path, caplog):
    (tmp_path / "other.yaml").write_text("margin: 0.1")
    (job,) = swept("--config", tmp_path / "more.yaml", "--config", tmp_path / "other.yaml")
    assert job.row.label == "more + other" and "--rows" in caplog.text


def test_a_row_that_is_added_is_the_only_one_to_train(people, tmp_path):
    def models(rows):
        (tmp_path / "rows.yaml").write_text(rows)
        sweep.main([*flags(TINY | {"data": people, "out": tmp_path / "out", "rows": tmp_path / "rows.yaml"})])
        return {path.parts[-3]: path.stat().st_mtime_ns for path in tmp_path.rglob("model.safetensors")}

    first, both = models("mid:"), models("plain: {mixup: none}\nmid:")
    assert both == first | {"plain": both["plain"]}
    assert saved_config(tmp_path / "out/plain/seed_0/config.yaml").mixup == "none"


def test_a_cmc_plot_averages_each_methods_runs(run, tmp_path, monkeypatch):
    ours = read_json(run / "metrics.json")
    half = {"results": {"community/indoor/multi": {"cmc": [9] * 20, "mAP": 9}}}
    half["results"]["infrared_to_visible"] = {"cmc": [50] * 20, "mAP": 40}
    (tmp_path / "mine.png").write_text("a photograph")
    with pytest.raises(UserError, match="not one of mid_fast's figures"):
        plot_cmc({"MID": run}, tmp_path / "mine.png")
    with pytest.raises(UserError, match=r"config\.yaml does not hold scores"):
        plot_cmc({"MID": run / "config.yaml"}, tmp_path / "cmc.png")

    panels = []
    monkeypatch.setattr(catalogue, "save", lambda figure, path: panels.extend(figure.axes))
    plot_cmc({"MID": run, "_both $": [half, str(run / "metrics.json")]}, tmp_path / "cmc.png")
    titles = "Infrared to visible", "Visible to infrared", "Indoor search, multi-shot (community draw)"
    assert tuple(axes.get_title() for axes in panels) == titles
    result = ours["results"]["infrared_to_visible"]
    assert [list(line.get_ydata()) for line in panels[0].lines] == [
        result["cmc"],
        [(y + 50) / 2 for y in result["cmc"]],
    ]
    assert panels[0].get_legend().texts[1].get_text() == f"_both $ (mAP {(result['mAP'] + 40) / 2:.1f})"
