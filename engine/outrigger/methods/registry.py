"""The methods, by the name that `--method` takes."""

from typing import Any

from outrigger.data.view_settings import with_settings
from outrigger.data.views import View
from outrigger.methods.base import Method
from outrigger.methods.dinov2 import DinoV2
from outrigger.methods.distill import Distill
from outrigger.methods.mocov3 import MoCoV3
from outrigger.methods.seed import Seed
from outrigger.methods.semcl import SemCL

METHODS: dict[str, type[Method[Any]]] = {
    "mocov3": MoCoV3,
    "semcl": SemCL,
    "seed": Seed,
    "dinov2": DinoV2,
    "distill": Distill,
}


def default_views(method: str, cropsize: int | None = None) -> tuple[View, ...]:
    """Return a method's views under its default settings."""
    settings = METHODS[method].Settings
    values = {**settings.defaults, **({"cropsize": cropsize} if cropsize else {})}
    defaults = settings.model_construct(**values)
    return with_settings(METHODS[method].views(defaults), defaults)
