"""The manual's examples, executed."""

import re
import shlex

import pytest

from mid_fast import evaluate
from tests.helpers import ROOT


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
