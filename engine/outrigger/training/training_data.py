"""Opening a run's data. Every rank calls this, and takes a share of the checks."""

from outrigger.data.dataset import Dataset
from outrigger.methods.registry import METHODS
from outrigger.runtime import collectives
from outrigger.settings import Settings
from outrigger_data.errors import UserError

SHARD_COMMANDS = {"images": "`outrigger shard folder`", "pairs": "`outrigger shard masks`"}


def open_data(settings: Settings) -> Dataset:
    data, wanted = Dataset(settings.data), METHODS[settings.method].data_kind
    if data.kind != wanted:
        raise UserError(
            f"--method {settings.method} trains on {wanted}, and {settings.data[0]} holds "
            f"{data.kind}; change --method, or make {wanted} with {SHARD_COMMANDS[wanted]}"
        )
    data.check_files(slice(collectives.rank(), None, collectives.world_size()))
    return data
