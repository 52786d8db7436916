"""Writes the tables of docs/settings.md from mid_fast/settings/groups.py: `python docs/make_settings.py`."""

import ast
import inspect
import itertools
import json
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

from mid_fast.settings import types
from mid_fast.settings.groups import GROUPS

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- docs/make_settings.py writes the rest of this page. -->\n"


def descriptions(group):
    """Each field's docstring, which Python itself does not keep."""
    body = ast.parse(inspect.getsource(group)).body[0].body
    pairs = ((field, text) for field, text in itertools.pairwise(body) if isinstance(field, ast.AnnAssign))
    return {field.target.id: " ".join(text.value.value.split()) for field, text in pairs}


def allowed(field):
    if get_origin(field.type) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(field.type))
    words = {getattr(types, name): getattr(types, name).__doc__ for name in types.__all__}
    kinds = [field.type, *get_args(field.type), *(inner for kind in get_args(field.type) for inner in get_args(kind))]
    return next((words[kind] for kind in kinds if kind in words), "")


def section(group):
    described, lines = (
        descriptions(group),
        [f"\n## {group.__doc__}\n", "| Setting | Default | Values | |", "|---|---|---|---|"],
    )
    for field in fields(group):
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        lines.append(f"| `{field.name}` | {default} | {allowed(field)} | {described[field.name]} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text(encoding="utf-8").split(MARK)[0] + MARK + "".join(map(section, GROUPS))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
