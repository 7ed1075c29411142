"""Self-supervised pretraining of image encoders, on DeepSpeed, from WebDataset shards.

The public Python API is `__all__` and `outrigger.plugin`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from outrigger.cli.main import installed_version, main
from outrigger_data.errors import UserError

if TYPE_CHECKING:
    from outrigger.api.evaluating import embed, evaluate
    from outrigger.api.models import export, load
    from outrigger.api.predicting import Predictions, predict
    from outrigger.api.sharding import Shards, shard
    from outrigger.api.training import Run, finetune, train
else:
    # Python binds a subpackage's name when it is first imported. That must not hide the function.
    importlib.import_module("outrigger.export")
    del globals()["export"]

__all__ = [
    "Predictions",
    "Run",
    "Shards",
    "UserError",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "load",
    "main",
    "predict",
    "shard",
    "train",
]

_HOMES = {
    "evaluating": ("embed", "evaluate"),
    "models": ("export", "load"),
    "predicting": ("Predictions", "predict"),
    "sharding": ("Shards", "shard"),
    "training": ("Run", "finetune", "train"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return installed_version()
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"outrigger.api.{home}"), name)
    raise AttributeError(f"module 'outrigger' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
