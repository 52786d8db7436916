"""Writes docs/api.md from the public names' signatures and docstrings: `python docs/make_api.py`."""

import ast
import inspect
import textwrap
from pathlib import Path

import docstring_parser

import mid_fast

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- docs/make_api.py writes this page from the docstrings. -->

Import these names from `mid_fast`. The other modules are internal, and may change.
"""
METHODS = {
    "Batches": ["epoch", "fetch", "relabel"],
    "Encoder": ["load", "encode"],
    "Gallery": [
        *("add", "add_track", "add_embeddings", "search", "search_embeddings", "query_track", "threshold"),
        *("entries", "cameras", "count", "embeddings", "forget", "forget_before"),
    ],
    "MACDConv2d": ["load_filter", "forward"],
    "Trainer": ["fit"],
}


def signature(name, function):
    """As written in the source, without annotations."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg not in ("self", "cls")]
    for argument in (node for node in ast.walk(arguments) if isinstance(node, ast.arg)):
        argument.annotation = None
    return f"```text\n{name}({ast.unparse(arguments)})\n```"


def description(item):
    text, _, example = inspect.getdoc(item).partition("Example:\n")  # the parser would lose its indentation
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    parts = [parsed.short_description, parsed.long_description]
    for title, kind in ("Arguments", "param"), ("Attributes", "attribute"):
        if entries := [entry for entry in parsed.params if entry.args[0] == kind]:
            parts += [f"{title}:", "\n".join(f"- `{e.args[1]}`: {' '.join(e.description.split())}" for e in entries)]
    if parsed.returns:
        parts.append(f"Returns: {' '.join(parsed.returns.description.split())}")
    parts += [f"Raises `{error.type_name}` {' '.join(error.description.split())}" for error in parsed.raises]
    return [*parts, example and f"```python\n{textwrap.dedent(example)}\n```"]


def section(name, item, level):
    parts = [f"{'#' * level} {name}"]
    if inspect.ismodule(item):
        members = [section(f"{name}.{member}", getattr(item, member), level + 1) for member in item.__all__]
        return "\n\n".join(filter(None, [*parts, *(description(item) if name == "metrics" else []), *members]))
    function = vars(item).get("__init__") if inspect.isclass(item) else item
    if inspect.isroutine(function) and item is not mid_fast.Encoder:  # users make one with `load`
        parts.append(signature(name, inspect.unwrap(function)))
    parts += description(item)
    parts += [section(f"{name}.{method}", getattr(item, method), level + 1) for method in METHODS.get(name, ())]
    return "\n\n".join(filter(None, parts))


def page():
    names = sorted(mid_fast.__all__, key=lambda name: (inspect.ismodule(getattr(mid_fast, name)), name.lower()))
    return "\n".join([INTRODUCTION, *(section(name, getattr(mid_fast, name), 2) + "\n" for name in names)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
