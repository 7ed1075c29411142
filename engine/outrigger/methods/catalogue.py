"""Every method's settings by its name, without importing torch."""

import sys

from outrigger.settings.definitions import Settings
from outrigger.settings.methods.dinov2 import DinoV2Settings
from outrigger.settings.methods.distill import DistillSettings
from outrigger.settings.methods.mocov3 import MoCoSettings
from outrigger.settings.methods.seed import SeedSettings
from outrigger.settings.methods.semcl import SemCLSettings

DEFAULT_METHOD = "mocov3"
BUILT_IN = (MoCoSettings, SemCLSettings, SeedSettings, DinoV2Settings, DistillSettings)


def method_settings() -> dict[str, type[Settings]]:
    if registry := sys.modules.get("outrigger.methods.registry"):  # a plug-in may have added to it
        return {name: method.Settings for name, method in registry.METHODS.items()}
    return {settings.defaults["method"]: settings for settings in BUILT_IN}
