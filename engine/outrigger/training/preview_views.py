"""The views that a run would make, from fewer settings than a run needs."""

from pathlib import Path
from typing import Any

from outrigger.data.dataset import Dataset
from outrigger.data.dataset_format import data_format
from outrigger.data.view_settings import with_settings
from outrigger.data.views import View
from outrigger.methods.registry import METHODS
from outrigger.settings.definitions import Settings
from outrigger.training.recipes import read_recipe, resolve
from outrigger_data.errors import UserError

_NO_PART_OF_A_VIEW = ("data", "output_dir", "distill")


def preview_settings(kind: str, flags: dict[str, Any], recipe: Path | None) -> Settings:
    """Return those for data of this `kind`, with `flags` laid over the recipe as in `train`."""
    given = (read_recipe(recipe) if recipe else {}) | flags
    fitting = [name for name, known in METHODS.items() if known.data_kind == kind]
    method = str(given.get("method", fitting[0])).lower()
    if method not in fitting:
        why = f"trains on {METHODS[method].data_kind}" if method in METHODS else "is not a method"
        raise UserError(f"--method {method} {why}; for these {kind} use {' or '.join(fitting)}")
    own = METHODS[method].Settings
    if not recipe and flags.keys() <= {"method", "cropsize"}:  # a plug-in may require settings
        values: dict[str, Any] = own.defaults | flags | {"method": method}
        return own.model_construct(**values)
    unused = {name: "unused" for name in _NO_PART_OF_A_VIEW if name in own.model_fields}
    settings = resolve(unused | flags | {"method": method}, recipe)
    _views(settings)  # a wrong flag is named before the data is verified
    return settings


def preview_views(data: Dataset, settings: Settings) -> tuple[Dataset, tuple[View, ...]]:
    """Return the data in the pixel format that a new run would settle on, and its views."""
    settings = settings.model_copy()
    settings._pixel_format = data_format(data, settings.pixel_choices())
    return data.read_as(settings.pixel_format), _views(settings)


def _views(settings: Settings) -> tuple[View, ...]:
    return with_settings(METHODS[settings.method].views(settings), settings)
