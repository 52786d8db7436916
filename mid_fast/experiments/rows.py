"""A user's own table: a YAML file with a name and its settings for each row."""

import hashlib
import re
from pathlib import Path

import yaml

from mid_fast.experiments.tables import Row
from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import read_text
from mid_fast.settings import recipes

_SET_BY_THE_SWEEP = {"data": "--data", "seed": "--seeds", "trial": "--trials"}


def read_rows(path: Path) -> list[Row]:
    """In the file's order. A row with no settings is the sweep's recipe as it is."""
    rows = []
    for name, node in recipes.yaml_entries(read_text(path), str(path), "row name: {setting: value}").items():
        source, is_empty = f"{path}, row {name!r}", node.tag.endswith(":null")
        settings = {} if is_empty else recipes.parse_settings(yaml.serialize(node), source)
        recipe, inherited = recipes.recipe_and_overrides(recipes.pop_bases(settings), path.parent)
        settings = inherited | settings
        for setting, flag in _SET_BY_THE_SWEEP.items():
            if setting in settings:
                raise UserError(f"{source} sets {setting}, which must be the same in every row; give it as {flag}")
        rows.append(Row(_folder_name(name), name, settings=settings, recipe=recipe))
    if not rows:
        raise UserError(f"{path} has no rows")
    return rows


def _folder_name(name: str) -> str:
    """A name that had to be changed gains a hash, so that `B+M` and `B/M` keep separate runs."""
    plain = re.sub(r"[^\w-]+", "_", name)[:48]
    return plain if plain and plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
