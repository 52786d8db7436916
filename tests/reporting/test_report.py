"""A run's report, and what it gives TensorBoard."""

import json
import shutil
from html.parser import HTMLParser

import pytest

from mid_fast.reporting.figures.catalogue import KINDS
from tests.helpers import train


def test_the_report_is_self_contained_and_names_stay_text(people, tmp_path):
    name, data = '"><script>alert(1)<img src=x onerror=1>{{7*7}}', shutil.copytree(people, tmp_path / "data")
    (data / "train/p0").rename(data / "train" / name)
    (data / "test/p6").rename(data / "test" / f"{name}2")
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), texts.append
    page.feed((train(data, tmp_path / "run", "--report", "true") / "report.html").read_text(encoding="utf-8"))
    assert any(text.startswith(f"test/{name}2/infrared") for text in texts)
    assert "script" not in [tag for tag, _ in tags]
    assert all(attributes["src"].startswith("data:image/") for tag, attributes in tags if tag == "img")
    assert {kind.title for kind in KINDS} | {"Network losses", "Visible share"} <= {
        attributes.get("alt") for _, attributes in tags
    }


def test_tensorboard_has_the_log(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]
    assert [
        e.value for e in events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    ] == pytest.approx(logged)
    (score,) = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("infrared_to_visible/mAP")
    result = json.loads((run / "metrics.json").read_text())["results"]["infrared_to_visible"]
    assert (score.step, score.value) == (2, pytest.approx(result["mAP"]))
