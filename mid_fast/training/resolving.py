"""From what the user asked for to one `Config`: a recipe, overrides and flags, for a dataset and a machine."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mid_fast.data.layouts import OwnDataset, open_dataset
from mid_fast.data.listing import located
from mid_fast.runtime.errors import UserError
from mid_fast.settings import recipes
from mid_fast.settings.config import NETWORK_SETTINGS, SYNTHETIC, Config
from mid_fast.settings.groups import is_hub_name

# RegDB trains on 206 people in 4,120 images, and SYSU-MM01 on 395 in 34,167.
_MANY_PEOPLE, _MANY_IMAGES = 200, 12_000


class Resolved(NamedTuple):
    """A run's settings, and where they came from."""

    name: str  # of the recipe, which a new run's folder takes
    config: Config
    origin: str  # where the settings came from, for the user


def _default_recipe(data: str, device: str) -> tuple[str, str]:
    """The recipe for a dataset that was given none, and why."""
    if data == SYNTHETIC:
        return "demo", "there is no dataset"
    dataset = open_dataset(Path(data).expanduser())
    if not isinstance(dataset, OwnDataset):
        return dataset.recipe, f"it is {dataset.name}'s own"
    people = dataset.training_people()
    if people < _MANY_PEOPLE:
        return dataset.recipe, f"{people} training identities are too few for a ResNet-50"

    from mid_fast.runtime.hardware import pick_device  # imports torch

    if pick_device(device).type == "cpu":
        return dataset.recipe, "a ResNet-50 would take days on a CPU"
    images = len(dataset.train())
    return (
        "sysu_plus" if images >= _MANY_IMAGES else "regdb_plus",
        f"there is a GPU, for {images:,} images of {people} people",
    )


def resolve(
    configs: Sequence[str], flags: dict[str, Any], resumed: Config | None = None, losses: Collection[str] = ()
) -> Resolved:
    """Takes the last whole recipe among `configs`, and applies the others in order, then `flags`.

    Without one, they are laid over the `resumed` run's settings, or else over the recipe that suits the dataset and
    the machine. A fine-tuned run takes its network and input size from the run it starts from. `losses` names the
    extra losses at hand.
    """
    asked, overrides = recipes.recipe_and_overrides(configs)
    changes = overrides | flags
    if asked:
        name, settings, origin = asked, recipes.override_settings([asked]), f"Recipe {asked}, as asked"
    elif resumed or recipes.is_complete(changes):  # a run's config.yaml leaves a recipe nothing to say
        name, settings, origin = "run", asdict(resumed) if resumed else {}, "The settings of an earlier run"
    else:
        name, reason = _default_recipe(changes.get("data") or SYNTHETIC, changes.get("device") or "auto")
        settings, origin = recipes.override_settings([name]), f"Recipe {name}, since {reason}"
    settings = ({"data": resumed.data} if resumed else {}) | settings
    if changes.get("init"):
        from mid_fast.model.saved import SavedModel  # imports torch

        parent = SavedModel.load(changes["init"]).config
        settings |= {key: getattr(parent, key) for key in (*NETWORK_SETTINGS, "height", "width", "pad")}
    if changes.get("optimiser") == "adamw" != settings.get("optimiser") and not recipes.is_complete(changes):
        settings |= recipes.override_settings(
            ["adamw"]
        )  # a learning rate that was chosen for SGD would wreck the weights
    settings |= changes

    if lacking := [name for name in settings.get("extra_losses") or () if name not in losses]:
        remedy = "and resume=True" if resumed else "or train without them: --extra_losses []"
        raise UserError(
            f"these settings have the extra losses {lacking}. Give mid_fast.Trainer the same losses, {remedy}"
        )
    settings["extra_losses"] = tuple(sorted(map(str, losses)))

    if not settings.get("data"):
        raise UserError(f"the recipe {name} needs a dataset: give --data")
    weights = settings.get("weights") or ""
    on_the_hub = [weights] if is_hub_name(weights) and not Path(weights).is_file() else []
    for key, keywords in ("data", [SYNTHETIC]), ("init", []), ("weights", ["imagenet", "random", *on_the_hub]):
        if settings.get(key) and settings[key] not in keywords:
            settings[key] = str(located(Path(settings[key]).expanduser()))
    return Resolved(name, Config(**settings), origin)
