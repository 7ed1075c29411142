"""The views that a run would make, from fewer settings than a run needs."""

from pathlib import Path
from typing import Any

from outrigger.data.view_settings import with_settings
from outrigger.data.views import View
from outrigger.methods.registry import METHODS, default_views
from outrigger.training.recipes import read_recipe, resolve
from outrigger_data.errors import UserError

_NO_PART_OF_A_VIEW = ("data", "output_dir", "distill")


def choose_views(kind: str, flags: dict[str, Any], recipe: Path | None) -> tuple[View, ...]:
    """Return the views of data of this `kind`, with `flags` laid over the recipe as in `train`."""
    given = (read_recipe(recipe) if recipe else {}) | flags
    fitting = [name for name, known in METHODS.items() if known.data_kind == kind]
    method = str(given.get("method", fitting[0])).lower()
    if method not in fitting:
        why = f"trains on {METHODS[method].data_kind}" if method in METHODS else "is not a method"
        raise UserError(f"--method {method} {why}; for these {kind} use {' or '.join(fitting)}")
    if not recipe and flags.keys() <= {"method", "cropsize"}:  # a plug-in may require settings
        return default_views(method, flags.get("cropsize"))
    fields = METHODS[method].Settings.model_fields
    unused = {name: "unused" for name in _NO_PART_OF_A_VIEW if name in fields}
    settings = resolve(unused | flags | {"method": method}, recipe)
    return with_settings(METHODS[method].views(settings), settings)
