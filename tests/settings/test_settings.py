import json
import re
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml

from mid_fast import train
from mid_fast.experiments.tables import TABLES
from mid_fast.runtime.errors import UserError
from mid_fast.settings import recipes
from mid_fast.settings.config import Config
from mid_fast.settings.departures import departures
from mid_fast.training import resolving
from support.trees import touch_all, write_regdb
from support.workload import noise_stepper
from tests.helpers import ROOT, TINY, flags, python, read_json, tiny_config


def resolved(*configs, **settings):
    return resolving.resolve([str(config) for config in configs], settings)[1]


def test_a_benchmark_gets_its_own_recipe_under_any_override(tmp_path):
    data = str(write_regdb(tmp_path))
    config = resolved("as_printed", data=data, seed=3)
    assert (config.lr, config.epochs, config.norm, config.seed) == (0.05, 60, "shared", 3)
    assert departures(config) == []
    assert len(departures(resolved(data=data))) == 7
    assert resolved("regdb_plus", data=data).average == 0.99 != resolved("plus", data=data).average
    assert resolved("small", data=data).backbone == "resnet18"


def test_the_last_recipe_replaces_an_earlier_one(people):
    assert resolving.resolve(["small", "sysu"], {"data": str(people)})[:2] == (
        "sysu",
        resolved("sysu", data=str(people)),
    )


@pytest.mark.parametrize(
    ("identities", "images", "device", "recipe"),
    [
        (199, 1, "cuda", "small_plus"),
        (200, 1, "cpu", "small_plus"),
        (200, 1, "cuda", "regdb_plus"),
        (200, 30, "cuda", "sysu_plus"),
    ],
)
def test_your_own_folders_get_the_plus_recipe_for_their_size_and_the_machine(
    identities, images, device, recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr("mid_fast.runtime.hardware.pick_device", lambda name: torch.device(device))
    touch_all(
        tmp_path, (f"train/{p}/{m}/{i}.png" for p in range(identities) for m in ("rgb", "ir") for i in range(images))
    )
    assert resolved(data=str(tmp_path)) == resolved(recipe, data=str(tmp_path))


def test_a_run_says_its_recipe_and_rate_and_why(people, tmp_path, caplog):
    caplog.set_level("INFO", "mid_fast")
    train.main([*flags(TINY), "--data", str(people), "--out", str(tmp_path)])
    assert (
        "Recipe small_plus, since 6 training identities are too few for a ResNet-50; learning rate 0.01." in caplog.text
    )


def test_a_job_script_may_keep_its_own_config_in_the_runs_folder(people, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"base": "small", "data": str(people)} | TINY))
    for _ in range(2):
        train.main(["--config", str(tmp_path / "config.yaml"), "--out", str(tmp_path), "--resume", "--seed", "3"])
    assert read_json(tmp_path / "metrics.json")["epoch"] == 2


@pytest.mark.parametrize("name", recipes.recipe_names())
def test_a_resolved_recipe_gives_itself_again(name, tmp_path):
    config = resolved(name, data=str(write_regdb(tmp_path / "夜 1")))
    (tmp_path / "config.yaml").write_text(recipes.to_yaml(config), encoding="utf-8")
    assert resolved(tmp_path / "config.yaml") == config


def test_a_recipe_as_people_save_it(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("\ufeff# 夜\r\nbase: demo\r\n\r\nlr: 1e-3\r\n".encode())
    assert resolved(tmp_path / "mine.yaml") == resolved("demo", lr=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 3", "epocs"),
        ("epochs: many", "epochs"),
        ("lr: 0.1\nepochs:", "epochs needs a value"),
        ("epochs: 0", "epochs must"),
        ("lr: 1\nlr: 2", "lr twice"),
        ("lr: .nan", "lr must"),
        ("n_d: 6", "n_d must"),
        ("regions: 999", "regions must"),
        ("mixup: learned", "mixup"),
        ("identities: 1", "identities must"),
        ("blocks: [9, 9]", "blocks must"),
        ("base: mine.yaml", "its own base"),
        ("base: nonesuch", "nonesuch"),
        ("base: sysu", "--data"),
        ("lr: [", "mine.yaml"),
        ("just words", "mine.yaml"),
    ],
)
def test_bad_settings_are_refused_by_name(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        resolved(tmp_path / "mine.yaml")


def test_an_unknown_flag_is_refused():
    with pytest.raises(UserError, match="--epoch"):
        train.main(["--epoch", "3"])


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(ROOT / "docs/make_settings.py")
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "run: python docs/make_settings.py"
    assert [field.name for field in fields(Config) if f"| `{field.name}` |" not in page] == []


def test_the_package_lists_its_commands():
    modules = {
        path.stem for path in (ROOT / "mid_fast").glob("[a-z]*.py") if "def main(" in path.read_text(encoding="utf-8")
    }
    result = python("-m", "mid_fast")
    assert result.returncode == 0 and set(re.findall(r"python -m mid_fast\.(\w+) +[A-Z]", result.stdout)) == modules


def test_the_mid_fast_command_runs_each_module():
    def run(*args):
        return subprocess.run([Path(sys.executable).with_name("mid-fast"), *args], capture_output=True, text=True)

    assert run("train", "--lr", "-1").stderr.startswith("error: lr must be above 0")
    assert "--rows" in run("sweep", "--help").stdout
    assert (unknown := run("trian")).returncode and "no command trian" in unknown.stderr
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    assert run("--version").stdout == f"mid_fast {newest}\n"
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))["version"] == newest


def test_the_commands_do_not_import_torch_to_read_their_flags():
    code = "from mid_fast import train, evaluate, search, index, adapt, export, sweep\n"
    code += "import sys; sys.exit('torch' in sys.modules)"
    assert python("-c", code).returncode == 0


VARIANTS = {row.name: row.changes() for rows in TABLES.values() for row in rows}
VARIANTS |= {name: recipes.override_settings([name]) for name in recipes.override_names()}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_takes_steps(name):
    stepper = noise_stepper(tiny_config(blocks=(1, 1, 1, 1), **VARIANTS[name]), classes=6)
    before = stepper.objective.network.head.projection.detach().clone()
    for number in range(2):
        stepper.train_step(number)
    assert stepper.totals.isfinite().all()
    assert (stepper.objective.network.head.projection != before).any()
