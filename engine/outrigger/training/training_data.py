"""Opening a run's data. Every rank calls this, and takes a share of the checks."""

from outrigger.data.dataset import Dataset
from outrigger.methods.registry import METHODS
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger.settings.definitions import Settings
from outrigger_data.errors import UserError
from outrigger_data.shards.shard_sets import union, warn_of_mismatches

SHARD_COMMANDS = {"images": "`outrigger shard folder`", "pairs": "`outrigger shard masks`"}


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
