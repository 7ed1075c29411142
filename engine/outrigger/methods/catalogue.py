"""Every method's settings by its name, without importing torch."""

import sys
from collections.abc import Iterable

from outrigger.settings.definitions import Settings
from outrigger.settings.methods.dinov2 import DinoV2Settings
from outrigger.settings.methods.distill import DistillSettings
from outrigger.settings.methods.mocov3 import MoCoSettings
from outrigger.settings.methods.seed import SeedSettings
from outrigger.settings.methods.semcl import SemCLSettings

DEFAULT_METHOD = "mocov3"
CHOSEN_BY_WEIGHTS = DEFAULT_METHOD, "dinov2"
BUILT_IN = (MoCoSettings, SemCLSettings, SeedSettings, DinoV2Settings, DistillSettings)


def method_settings() -> dict[str, type[Settings]]:
    if registry := sys.modules.get("outrigger.methods.registry"):  # a plug-in may have added to it
        return {name: method.Settings for name, method in registry.METHODS.items()}
    return {settings.defaults["method"]: settings for settings in BUILT_IN}


def open_methods(names: Iterable[str]) -> dict[str, type[Settings]]:
    """Return the methods that pretrained weights may choose, of those that have these settings."""
    kinds = {name: method_settings()[name] for name in CHOSEN_BY_WEIGHTS}
    return {name: kind for name, kind in kinds.items() if set(names) <= kind.model_fields.keys()}
