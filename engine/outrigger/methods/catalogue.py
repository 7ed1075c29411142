"""Every method's settings by its name, without importing torch."""

import importlib
import sys
from collections.abc import Iterable
from typing import TypeVar

from outrigger.settings.definitions import Settings

DEFAULT_METHOD = "mocov3"
CHOSEN_BY_WEIGHTS = DEFAULT_METHOD, "dinov2"
BUILT_IN = ("mocov3", "semcl", "seed", "dinov2", "distill")
"""The folders beside this file. Each has a `settings.py` and a `method.py`."""

T = TypeVar("T")


def built_in(file: str, base: type[T]) -> dict[str, type[T]]:
    """Return each method's subclass of `base`: the last that its `file` defines."""
    found = {}
    for name in BUILT_IN:
        module = importlib.import_module(f"outrigger.methods.{name}.{file}")
        own = (
            one
            for one in vars(module).values()
            if getattr(one, "__module__", "") == module.__name__
        )
        *_, found[name] = (one for one in own if isinstance(one, type) and issubclass(one, base))
    return found


def method_settings() -> dict[str, type[Settings]]:
    if registry := sys.modules.get("outrigger.methods.registry"):  # a plug-in may have added to it
        return {name: method.Settings for name, method in registry.METHODS.items()}
    return built_in("settings", Settings)


def open_methods(names: Iterable[str]) -> dict[str, type[Settings]]:
    """Return the methods that pretrained weights may choose, of those that have these settings."""
    kinds = {name: method_settings()[name] for name in CHOSEN_BY_WEIGHTS}
    return {name: kind for name, kind in kinds.items() if set(names) <= kind.model_fields.keys()}
