"""Opening a run's data. Every rank calls this, and takes a share of the checks."""

from typing import Any

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.view_settings import with_settings
from outrigger.methods.base import Method
from outrigger.methods.registry import METHODS
from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger.settings.definitions import Settings
from outrigger_data.errors import UserError
from outrigger_data.shards.shard_sets import union, warn_of_mismatches

SHARD_COMMANDS = {
    "images": "`outrigger shard folder`",
    "pairs": "`outrigger shard masks`",
    "labels": "`outrigger shard folder`, from a subfolder for each class",
    "masks": "`outrigger shard segmentation`",
}


def open_data(settings: Settings) -> Dataset:
    data = open_on_ranks(settings.data, settings.access, settings.data_repeats)
    wanted = METHODS[settings.method].data_kind
    if data.kind != wanted:
        raise UserError(
            f"--method {settings.method} trains on {wanted}, and {data} holds "
            f"{data.kind}; change --method, or make {wanted} with {SHARD_COMMANDS[wanted]}"
        )
    for part, repeat in zip(data.parts, data.repeats, strict=False):
        if not repeat.count(samples := union(part).samples):
            raise UserError(
                f"--data-repeats {repeat.times:g} takes none of the {samples:,} samples of "
                f"{union(part).name}; raise it, or leave that set out"
            )
    warn_of_mismatches(data.sets)
    return data


def with_classes(settings: Settings, data: Dataset) -> Settings:
    """Give a supervised method's settings the data's classes. Raises if it cannot learn there."""
    if not (supervision := METHODS[settings.method].supervision):
        return settings
    for one in data.sets:
        if not one.classes or (one.kind == "segmentation") != (supervision == "masks"):
            raise UserError(
                f"--method {settings.method} learns from {supervision}, and {one.name} has none; "
                f"make a set that has with {SHARD_COMMANDS[supervision]}"
            )
    if supervision == "masks" and settings.augment:
        raise UserError("a mask cannot follow what --augment does to its image; leave that out")
    settings = settings.model_copy()
    settings._class_names = union(data.sets).classes
    return settings


def make_loader(method: Method[Any], data: Dataset, layout: BatchLayout) -> Loader:
    settings, rank = method.settings, collectives.rank()
    order = data.order(settings.effective_batch, settings.seed)
    views = with_settings(method.views(settings), settings)
    return Loader(data, order, views, layout, rank, settings.augment_on, method.supervision)
