"""Recipes, overrides and YAML files of settings."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings

from mid_fast.runtime.errors import UserError
from mid_fast.runtime.files import read_text
from mid_fast.settings import types
from mid_fast.settings.config import Config
from mid_fast.settings.groups import GROUPS

_RECIPES = Path(str(files("mid_fast.configs")))
_OVERRIDES = _RECIPES / "overrides"
_SETTINGS = {field.name for field in fields(Config)}
# A stored config.yaml may lack these, whose defaults are what it ran with.
_ADDED_SINCE_RELEASE = {
    "optimiser",
    "extra_losses",
    "descriptor",
    "holdout",
    "blend",
    "least_images",
    "agent_pooling",
    "clip_grad",
}


def recipe_names() -> list[str]:
    """Of the whole recipes that come with the package."""
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def override_names() -> list[str]:
    """Of the overrides that come with the package."""
    return sorted(path.stem for path in _OVERRIDES.glob("*.yaml"))


def add_settings(parser: ArgumentParser) -> ArgumentParser:
    """Gives `parser` a flag for each setting, under its group's heading."""
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    for group in GROUPS:
        parser.add_class_arguments(group)
    return parser


def typed(keywords: dict[str, Any]) -> dict[str, Any]:
    """Settings given from Python, checked and converted as flags are."""
    if unknown := sorted(keywords.keys() - _SETTINGS):
        nearest = get_close_matches(unknown[0], _SETTINGS, 1)
        raise UserError(f"there is no setting {unknown[0]}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    plain = {name: _plain(value) for name, value in keywords.items()}
    try:
        return _values(add_settings(ArgumentParser(exit_on_error=False)).parse_object(plain, defaults=False))
    except ArgumentError as error:
        raise UserError(_one_line(error)) from None


def _values(parsed: Namespace) -> dict[str, Any]:
    """As built-in types. The parser gives subclasses of int and float, which YAML cannot write."""

    def built_in(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(built_in, value))
        return value.real if isinstance(value, int | float) and not isinstance(value, bool) else value

    return {name: built_in(value) for name, value in parsed.as_dict().items()}


def _plain(value: Any) -> Any:
    """Paths as text, and NumPy's numbers as Python's."""
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist() if hasattr(value, "tolist") else value


def parse_flags(parser: ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """Only those that were given. A bad one is refused in one line, without the long list of all the others."""
    parser.exit_on_error = False
    try:
        return _values(parser.parse_args(argv, defaults=False))
    except ArgumentError as error:
        raise UserError(f"{_one_line(error)}. See --help") from None


def _one_line(error: Exception) -> str:
    if found := re.search(r'key "(\w+)".*type (\w+):[^\n]*restriction', str(error), re.DOTALL):
        return f"{found[1]} must be {getattr(types, found[2]).__doc__}"
    return " ".join(str(error).split("Source:")[0].split())


def recipe_and_overrides(configs: Sequence[str], beside: Path = Path()) -> tuple[str | None, dict[str, Any]]:
    """The name of the last whole recipe among `configs` and their bases, and what all the others set."""
    layers = [layer for name in configs for layer in _layers(name, beside, ())]
    whole = [path.stem for path, _ in layers if path.parent == _RECIPES]
    return whole[-1] if whole else None, _merged([layer for layer in layers if layer[0].parent != _RECIPES])


def is_complete(settings: dict[str, Any]) -> bool:
    """Whether these are all the settings, as a run's config.yaml has them."""
    return settings.keys() >= _SETTINGS - _ADDED_SINCE_RELEASE


def override_settings(names: Sequence[str]) -> dict[str, Any]:
    """What those recipes, overrides or files set, each laid over the one before."""
    return _merged([layer for name in names for layer in _layers(name, Path(), ())])


def saved_config(path: Path) -> Config | None:
    """The settings that a run wrote at `path`. None for no file, or for one of the user's, which leaves some out."""
    settings = _file(path) if path.exists() else {}
    return Config(**settings) if settings.keys() <= _SETTINGS and is_complete(settings) else None


def to_yaml(config: Config) -> str:
    """Every setting, as a run's config.yaml has them."""
    return yaml.safe_dump(asdict(config), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _merged(layers: list[tuple[Path, dict[str, Any]]]) -> dict[str, Any]:
    return {name: value for _, settings in layers for name, value in settings.items()}


def _layers(name: str, beside: Path, chain: tuple[Path, ...]) -> list[tuple[Path, dict[str, Any]]]:
    """The settings of `name`, after those of whatever its `base` names. A recipe comes as one layer."""
    places = _RECIPES / f"{name}.yaml", _OVERRIDES / f"{name}.yaml", beside / Path(name).expanduser()
    path = next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113 (never raises)
    if path is None:
        known = f"recipes: {', '.join(recipe_names())}; overrides: {', '.join(override_names())}"
        raise UserError(f"config {name!r} is neither a file nor a known name ({known})")
    if path.resolve() in chain:
        raise UserError(f"{path} is its own base")
    settings = _file(path)
    bases = pop_bases(settings)
    layers = [*(x for base in bases for x in _layers(base, path.parent, (*chain, path.resolve()))), (path, settings)]
    return [(path, _merged(layers))] if path.parent == _RECIPES else layers


def pop_bases(settings: dict[str, Any]) -> list[str]:
    """Takes `base`, which is one name or several, out of a file's settings."""
    bases = settings.pop("base", None) or []
    return [bases] if isinstance(bases, str) else bases


def _file(path: Path) -> dict[str, Any]:
    return parse_settings(read_text(path), str(path))


def yaml_entries(text: str, source: str, form: str) -> dict[str, yaml.Node]:
    """A YAML mapping whose keys stay text as written. For messages, `source` names it and `form` shows a line."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{source}: {_one_line(error)}") from None
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise UserError(f"{source} must hold lines of `{form}`")
    names = [key.value for key, _ in node.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{source} sets {twice[0]} twice")
    return {key.value: value for key, value in node.value}


def parse_settings(text: str, source: str) -> dict[str, Any]:
    """The settings in that YAML, and its `base` if it has one."""
    yaml_entries(text, source, "setting: value")
    parser = add_settings(ArgumentParser(exit_on_error=False))
    parser.add_argument("--base", type=str | list[str])
    try:
        return _values(parser.parse_string(text, defaults=False))
    except (ArgumentError, yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: {_one_line(error)}") from None
