"""From recipes, override files and flags to one `Config`."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from mid_fast.config import NETWORK_SETTINGS, SYNTHETIC, Config
from mid_fast.data.layouts import Folders, open_dataset
from mid_fast.data.listing import entries
from mid_fast.errors import UserError
from mid_fast.files import read_text

_RECIPES = Path(str(files("mid_fast.configs")))
_OVERRIDES = _RECIPES / "overrides"
_SETTINGS = {field.name for field in fields(Config)}
# RegDB trains on 206 people in 4,120 images, and SYSU-MM01 on 395 in 34,167.
_MANY_PEOPLE, _MANY_IMAGES = 200, 12_000


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.yaml"))


def override_names() -> list[str]:
    return sorted(path.stem for path in _OVERRIDES.glob("*.yaml"))


def add_settings(parser: ArgumentParser) -> ArgumentParser:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser.add_class_arguments(Config)
    return parser


class Resolved(NamedTuple):
    name: str  # of the recipe, which a new run's folder takes
    config: Config
    origin: str  # where the settings came from, for the user


def _default_recipe(data: str, device: str) -> tuple[str, str]:
    """The recipe for a dataset that was given none, and why."""
    if data == SYNTHETIC:
        return "demo", "there is no dataset"
    dataset = open_dataset(Path(data).expanduser())
    if not isinstance(dataset, Folders):
        return dataset.recipe, f"it is {dataset.name}'s own"
    people = sum(entry.is_dir() for entry in entries(dataset.root / (dataset.folder_of("train") or "train")))
    if people < _MANY_PEOPLE:
        return dataset.recipe, f"{people} training identities are too few for a ResNet-50"

    from mid_fast.hardware import pick_device  # imports torch

    if pick_device(device).type == "cpu":
        return dataset.recipe, "a ResNet-50 would take days on a CPU"
    images = len(dataset.train())
    return (
        "sysu_plus" if images >= _MANY_IMAGES else "regdb_plus",
        f"there is a GPU, for {images:,} images of {people} people",
    )


def resolve(configs: Sequence[str], flags: dict[str, Any], resumed: Config | None = None) -> Resolved:
    """Takes the last whole recipe among `configs`, and applies the others in order, then `flags`.

    Without one, they are laid over the `resumed` run's settings, or else over the recipe that suits the dataset and
    the machine. A fine-tuned run takes its network and input size from the run it starts from.
    """
    layers = [layer for name in configs for layer in _layers(name, Path(), ())]
    recipes = [(path, settings) for path, settings in layers if path.parent == _RECIPES]
    changes = _merged([layer for layer in layers if layer not in recipes]) | flags
    if recipes:
        name, settings, origin = recipes[-1][0].stem, recipes[-1][1], f"Recipe {recipes[-1][0].stem}, as asked"
    elif resumed or changes.keys() >= _SETTINGS:  # a run's config.yaml leaves a recipe nothing to say
        name, settings, origin = "run", asdict(resumed) if resumed else {}, "The settings of an earlier run"
    else:
        name, reason = _default_recipe(changes.get("data") or SYNTHETIC, changes.get("device") or "auto")
        settings, origin = override_settings([name]), f"Recipe {name}, since {reason}"
    settings = ({"data": resumed.data} if resumed else {}) | settings
    if changes.get("init"):
        from mid_fast.model.saved import SavedModel  # imports torch

        parent = SavedModel.load(changes["init"]).config
        settings |= {key: getattr(parent, key) for key in (*NETWORK_SETTINGS, "height", "width", "pad")}
    settings |= changes

    if not settings.get("data"):
        raise UserError(f"the recipe {name} needs a dataset: give --data")
    for key, keywords in ("data", [SYNTHETIC]), ("init", []), ("weights", ["imagenet", "random"]):
        if settings.get(key) and settings[key] not in keywords:
            settings[key] = str(Path(settings[key]).expanduser().resolve())
    return Resolved(name, Config(**settings), origin)


def override_settings(names: Sequence[str]) -> dict[str, Any]:
    return _merged([layer for name in names for layer in _layers(name, Path(), ())])


def saved_config(path: Path) -> Config | None:
    """The settings that a run wrote at `path`. None for no file, or for one of the user's, which leaves some out."""
    settings = _file(path) if path.exists() else {}
    return Config(**settings) if settings.keys() == _SETTINGS else None


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _merged(layers: list[tuple[Path, dict[str, Any]]]) -> dict[str, Any]:
    return {name: value for _, settings in layers for name, value in settings.items()}


def _layers(name: str, beside: Path, chain: tuple[Path, ...]) -> list[tuple[Path, dict[str, Any]]]:
    """The settings of `name`, after those of whatever its `base` names. A recipe comes as one layer."""
    places = _RECIPES / f"{name}.yaml", _OVERRIDES / f"{name}.yaml", beside / Path(name).expanduser()
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        known = f"recipes: {', '.join(recipe_names())}; overrides: {', '.join(override_names())}"
        raise UserError(f"config {name!r} is neither a file nor a known name ({known})")
    if path.resolve() in chain:
        raise UserError(f"{path} is its own base")
    settings = _file(path)
    bases = settings.pop("base", None) or []
    bases = [bases] if isinstance(bases, str) else bases
    layers = [*(x for base in bases for x in _layers(base, path.parent, (*chain, path.resolve()))), (path, settings)]
    return [(path, _merged(layers))] if path.parent == _RECIPES else layers


def _file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    parser = add_settings(ArgumentParser(exit_on_error=False))
    parser.add_argument("--base", type=str | list[str])
    try:
        node = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(node, yaml.MappingNode):
            raise UserError(f"{path} must hold lines of `setting: value`")
        names = [key.value for key, _ in node.value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{path} sets {twice[0]} twice")
        return parser.parse_string(text, defaults=False).as_dict()
    except (ArgumentError, yaml.YAMLError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split('Source:')[0].split())}") from None
