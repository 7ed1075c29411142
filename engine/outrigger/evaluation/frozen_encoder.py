"""A MODEL of the command line on this rank's device, ready to encode data sets."""

from dataclasses import dataclass

from outrigger.data.dataset import Dataset
from outrigger.evaluation.features import Features, embed_samples
from outrigger.models.encoders import Encoder
from outrigger.models.input_bands import BandSelection
from outrigger.models.network import Network
from outrigger.models.stems import RGB
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger_data.shards.opening import Sources
from outrigger_data.storage.access import Access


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


def frozen_network(encoder: Encoder) -> Network:
    """Return it in eval mode. Views repeat a single band, and a grey model takes it once."""
    network = Network(encoder).eval()
    if encoder.spec.channels == 1:
        network.select_bands(BandSelection(RGB, (0,)))
    return network


def open_data(sources: Sources, access: Access, rows: int, shuffled: bool = False) -> Dataset:
    """Open data that each rank will read `rows` at a time. A collective."""
    data = open_on_ranks(sources, access)
    data.check_cache(len(data) if shuffled else 1, rows)
    return data
