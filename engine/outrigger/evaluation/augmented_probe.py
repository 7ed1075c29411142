"""SEED's linear probe: one classifier, on new random crops of the images in every epoch."""

import logging
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import CropReader, Crops, RandomCrop, Request
from outrigger.evaluation.accuracy import Accuracy
from outrigger.evaluation.features import Features, encode_crops, report_corrupt
from outrigger.evaluation.frozen_encoder import FrozenEncoder
from outrigger.evaluation.labels import read_labels
from outrigger.evaluation.linear_classifiers import Probes
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError

log = logging.getLogger(__name__)

RATE = 30.0
EPOCHS = 100
WARMUP_EPOCHS = 5


def lr_at(epoch: int, epochs: int, lr: float, batch: int) -> float:
    """SEED's warm-up toward the scaled learning rate, then a tenth at 60% of epochs and at 80%."""
    scaled = lr * batch / 256
    if epoch < WARMUP_EPOCHS:
        return lr + (scaled - lr) * epoch / WARMUP_EPOCHS
    return scaled * 0.1 ** sum(100 * epoch >= percent * epochs for percent in (60, 80))


def seed_probe(
    encoder: FrozenEncoder, train: Dataset, val: Features, lr: float, epochs: int, batch: int
) -> tuple[Accuracy, int]:
    """Return the last epoch's accuracy, and the number of corrupt training samples."""
    classes, _ = read_labels(train)
    probes, corrupt = fit(encoder, train, val.values.shape[1], lr, epochs, batch)
    (accuracy,) = probes.score(val.fetch, *val.numbered_as(classes).everyones())
    if accuracy is None:
        raise UserError(f"the probe diverged at --lr {lr:g}; use a lower one")
    return accuracy, corrupt


def fit(
    encoder: FrozenEncoder, train: Dataset, width: int, lr: float, epochs: int, batch: int
) -> tuple[Probes, int]:
    """Every epoch uses every sound sample once, so its last batch may be smaller."""
    classes, labels = read_labels(train)
    random = torch.Generator().manual_seed(0)
    probes = Probes(1, 0.01 * torch.randn(len(classes), width, generator=random))
    rows = math.ceil(min(batch, len(train)) / collectives.world_size())
    own = slice(collectives.rank() * rows, (collectives.rank() + 1) * rows)

    def requests() -> Iterator[Request]:
        for epoch in range(epochs):
            for positions in torch.randperm(len(train), generator=random).split(batch):
                yield Request(positions[own].tolist(), epoch)

    corrupt, named = dict[int, str](), 0
    reader = CropReader(train, RandomCrop(encoder.cropsize), rows)
    with reader.batches(requests(), encoder.workers, collectives.device()) as batches:
        for epoch in range(epochs):
            epoch_lr = lr_at(epoch, epochs, lr, batch)
            for _ in range(0, len(train), batch):
                crops = next(batches)
                corrupt |= crops.corrupt
                values, truth = _whole_batch(encoder, crops, labels)
                if len(truth):
                    probes.step(values, truth, [epoch_lr])
            if epoch == 0 and (named := len(report_corrupt(corrupt))) == len(train):
                raise UserError(
                    "every sample of --train-data is corrupt; `outrigger inspect DATA --verify` "
                    "lists the damage"
                )
            log.info("probe epoch %d of %d, learning rate %g", epoch + 1, epochs, epoch_lr)
    return probes, named


def _whole_batch(encoder: FrozenEncoder, crops: Crops, labels: Tensor) -> tuple[Tensor, Tensor]:
    """All ranks' sound `(batch, width)` features, and their labels, in the batch's order."""
    encoded = encode_crops(encoder.network.features, crops)
    values = encoded.new_zeros(len(crops.pixels), encoded.shape[1])
    truth = torch.full((len(crops.pixels),), -1, device=values.device)
    values[: len(encoded)], truth[: len(encoded)] = encoded, labels[crops.positions]
    values, truth = (collectives.all_gather(part).flatten(0, 1) for part in (values, truth))
    return values[truth >= 0], truth[truth >= 0]
