"""A frozen encoder's features of a data set, divided among the ranks."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import CentreCrop, CropReader, Crops, Request, WholeImage
from outrigger.evaluation.labels import read_labels
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError
from outrigger_data.shards.class_matching import class_key

log = logging.getLogger(__name__)

MOST_BYTES_IN_MEMORY = 1 << 30
"""A rank's share of one set's features goes to a temporary file when it is larger than this."""

PROGRESS_SECONDS = 30

Encode = Callable[[Tensor], Tensor]
"""From views, `(batch, H, W, C)`, on the rank's device to `(batch, ..., width)` features."""


class NotFinite(UserError):
    """The encoder gave NaN or infinity. Every rank raises it at the same point."""


@dataclass(frozen=True)
class Features:
    """One rank's share, on the CPU. It may have no rows."""

    values: Tensor
    """fp32 `(n, width)`, not normalised."""
    labels: Tensor
    """int64 `(n,)`: a place in `classes`, or -1 for no label."""
    positions: Tensor
    """int64 `(n,)`: where each sample is in its data set."""
    classes: Sequence[str]
    corrupt: int = 0
    """How many samples were left out, on all ranks together."""

    def numbered_as(self, classes: Sequence[str]) -> "Features":
        """The same samples, with each label the place of its name in `classes`."""
        numbers = {class_key(name): number for number, name in enumerate(classes)}
        renumbered = torch.tensor([numbers.get(class_key(name), -1) for name in self.classes])
        return replace(self, labels=renumbered[self.labels], classes=classes)

    def everyones(self) -> tuple[Tensor, Tensor]:
        """The positions of all ranks' samples, ascending, and their labels. A collective."""
        shares = collectives.all_gather_objects((self.positions.numpy(), self.labels.numpy()))
        positions, labels = (torch.from_numpy(np.concatenate(p)) for p in zip(*shares, strict=True))
        order = positions.argsort()
        return positions[order], labels[order]

    def fetch(self, positions: Tensor) -> Tensor:
        """These samples' `(len(positions), width)` values, on every rank's device. A collective."""
        held, rows = self._by_position
        own = torch.zeros(len(positions), dtype=torch.bool)
        places = torch.searchsorted(held, positions)
        if len(held):
            own = held[places.clamp(max=len(held) - 1)] == positions
        values = torch.zeros(len(positions), self.values.shape[1])
        values[own] = self.values[rows[places[own]]]
        return collectives.all_sum(values.to(collectives.device()))  # exact: the rest add zeros

    @cached_property
    def _by_position(self) -> tuple[Tensor, Tensor]:
        return tuple(self.positions.sort())  # type: ignore[return-value]


class EncodedBatches:
    """Whole batches are dealt to the ranks in turn, and all ranks call `encode` equally often.

    So a sample is in the same row of the same batch on any number of ranks.
    """

    def __init__(
        self,
        encode: Encode,
        data: Dataset,
        positions: Sequence[int],
        crop: CentreCrop | WholeImage,
        batch_size: int,
    ) -> None:
        self.encode, self.positions = encode, positions
        self.rows = min(batch_size, len(positions))
        self.rounds = range(0, len(positions), self.rows * collectives.world_size())
        self.reader = CropReader(data, crop, self.rows)
        self.corrupt = 0
        """How many samples all ranks left out, once they are read."""

    def read(self, workers: int) -> Iterator[tuple[Crops, Tensor]]:
        """Yield this rank's crops of each round with their features. A collective."""
        positions, rows, own = self.positions, self.rows, collectives.rank() * self.rows
        requests = (Request(positions[n + own : n + own + rows]) for n in self.rounds)
        corrupt, reported = dict[int, str](), time.monotonic()
        with self.reader.batches(requests, workers, collectives.device()) as batches:
            for done, crops in zip(self.rounds, batches, strict=True):
                yield crops, encode_crops(self.encode, crops)
                corrupt |= crops.corrupt
                if time.monotonic() > reported + PROGRESS_SECONDS:
                    log.info("encoded %s of %s images", f"{done:,}", f"{len(positions):,}")
                    reported = time.monotonic()
        self.corrupt = len(problems := report_corrupt(corrupt))
        if self.corrupt == len(positions):
            raise UserError(
                f"{problems[0]}, like all of the others; `outrigger inspect DATA --verify` lists "
                "the damage"
            )


def embed_samples(
    encode: Encode,
    data: Dataset,
    positions: Sequence[int],
    *,
    cropsize: int,
    crop_pct: float,
    batch_size: int,
    workers: int,
) -> Features:
    """Encode the centre crop of each of these distinct samples, and return this rank's share.

    Every rank calls this with the same arguments. The caller puts the encoder in eval mode.
    """
    batches = EncodedBatches(encode, data, positions, CentreCrop(cropsize, crop_pct), batch_size)
    values, kept = torch.empty(0), list[int]()
    for number, (crops, encoded) in enumerate(batches.read(workers)):
        if not number:
            values = _allocate(len(batches.rounds) * batches.rows, encoded.shape[1])
        values[len(kept) : len(kept) + len(encoded)] = encoded
        kept += crops.positions
    classes, labels = read_labels(data)
    own = torch.tensor(kept, dtype=torch.int64)
    return Features(values[: len(kept)], labels[own], own, classes, batches.corrupt)


@torch.no_grad()
def encode_crops(encode: Encode, crops: Crops) -> Tensor:
    """Return the fp32 `(sound samples, ..., width)` features of a batch. A collective."""
    values = encode(crops.pixels)[: len(crops.positions)].float()
    if collectives.all_sum((~values.isfinite()).sum()):
        raise NotFinite(
            "the encoder's features hold NaN or infinity, so its weights or BatchNorm statistics "
            "have diverged; use an earlier checkpoint"
        )
    return values


def report_corrupt(own: dict[int, str]) -> list[str]:
    """Name the samples that any rank left out, and return what was said. A collective."""
    found = sorted(item for part in collectives.all_gather_objects(own) for item in part.items())
    problems = list(dict(found).values())
    for problem in problems:
        log.warning("%s; it is left out", problem)
    return problems


def _allocate(rows: int, width: int) -> Tensor:
    size = rows * width * 4
    if size <= MOST_BYTES_IN_MEMORY:
        return torch.empty(rows, width)
    # The file has no name, so it goes with the process however that ends.
    with tempfile.TemporaryFile() as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)  # a disk that filled later would be SIGBUS
        except OSError as error:
            raise UserError(
                f"{tempfile.gettempdir()} cannot hold a rank's {size / 1e9:.1f} GB of features "
                f"({error.strerror}); set TMPDIR to a folder with room"
            ) from error
        return torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(rows, width)))
