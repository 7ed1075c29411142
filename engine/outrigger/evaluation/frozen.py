"""A MODEL of the command line on this rank's device, ready to encode data sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outrigger.data.dataset import Dataset
from outrigger.evaluation.features import Features, embed_samples
from outrigger.models.network import Network
from outrigger.runtime import collectives


@dataclass(frozen=True)
class FrozenEncoder:
    network: Network
    """In eval mode, and with no heads."""
    crop_pct: float
    batch_size: int
    workers: int

    @property
    def cropsize(self) -> int:
        return self.network.spec.cropsize

    def embed(self, data: Dataset) -> Features:
        """This rank's share of the features of all of the data. A collective."""
        return embed_samples(
            self.network.features,
            data,
            range(len(data)),
            cropsize=self.cropsize,
            crop_pct=self.crop_pct,
            batch_size=self.batch_size,
            workers=self.workers,
        )


def open_data(folders: Sequence[Path]) -> Dataset:
    """Open the data sets, with each rank checking a share of their files. A collective."""
    data = Dataset(folders)
    data.check_files(slice(collectives.rank(), None, collectives.world_size()))
    collectives.barrier()  # no rank may read a table that another is about to find damaged
    return data
