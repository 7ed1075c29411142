"""The default linear probe: a grid of learning rates on cached features."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrigger.evaluation.accuracy import Accuracy
from outrigger.evaluation.features import Features
from outrigger.evaluation.linear_classifiers import SCORED_TOGETHER, Probes, inverse_deviation
from outrigger.methods.schedules import half_cosine
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError

log = logging.getLogger(__name__)

RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)
"""Base rates, for a batch of 256."""
WIDER_RATES = (1e-6, 3e-6, 1e-5, 3e-5, *RATES, 3.0, 10.0, 30.0, 100.0)
EPOCHS = 30
LARGEST_BATCH = 1024
FEWEST_STEPS = 32
"""In an epoch. A small set gets smaller batches, or its classifiers would not converge."""
HELD_OUT_ONE_IN, MOST_HELD_OUT = 10, 50_000


@dataclass(frozen=True)
class GridResult:
    accuracy: Accuracy
    lr: float
    held_out_top1: dict[float, float | None]
    """By base learning rate; None where the classifier diverged."""


def grid_probe(
    train: Features, val: Features, rates: Sequence[float] = (), epochs: int = EPOCHS
) -> GridResult:
    """Train a classifier for each learning rate, and score on `val` the best on held-out data.

    The validation set has no say in the choice. All ranks get the same answer.
    The default grid is widened if its best learning rate is at an end.
    """
    result = _search(train, val, rates or RATES, epochs)
    if not rates and result.lr in (RATES[0], RATES[-1]):
        log.info("the best learning rate, %g, is at an end of the grid; widening it", result.lr)
        return _search(train, val, WIDER_RATES, epochs)
    return result


def _search(train: Features, val: Features, rates: Sequence[float], epochs: int) -> GridResult:
    rates, random = sorted(set(rates)), torch.Generator().manual_seed(0)
    positions, labels = train.everyones()
    fitted, held_out = hold_out(labels, random)
    mean, scale = _standardisation(train, len(positions))

    def standard(features: Features, chosen: Tensor) -> Tensor:
        return (features.fetch(chosen) - mean) * scale

    probes = Probes(len(rates), torch.zeros(len(train.classes), len(mean)))
    batch = min(LARGEST_BATCH, math.ceil(len(fitted) / FEWEST_STEPS))
    steps = len(fitted) // batch
    for epoch in range(epochs):
        order = fitted[torch.randperm(len(fitted), generator=random)]
        for step, rows in enumerate(order[: steps * batch].view(steps, batch), epoch * steps):
            factor = half_cosine(batch / 256, 0, step / (epochs * steps))
            scaled = [rate * factor for rate in rates]
            probes.step(standard(train, positions[rows]), labels[rows], scaled)
        if (epoch + 1) % 5 == 0:
            log.info("probe epoch %d of %d", epoch + 1, epochs)

    trials = probes.score(lambda p: standard(train, p), positions[held_out], labels[held_out])
    # Of equally good rates, the one nearest to the middle of the grid is the safest.
    ranking = [(t.top1, -abs(2 * n + 1 - len(rates)), n) for n, t in enumerate(trials) if t]
    best = max(ranking)[-1] if ranking else 0
    finals = probes.score(lambda p: standard(val, p), *val.numbered_as(train.classes).everyones())
    if (accuracy := finals[best]) is None:
        raise UserError(
            f"the probe diverged at every learning rate from {rates[0]:g} up; use a lower --lr"
        )
    held_out_top1 = {rate: t.top1 if t else None for rate, t in zip(rates, trials, strict=True)}
    return GridResult(accuracy, rates[best], held_out_top1)


def hold_out(labels: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Split the rows into those to fit and those to choose by, each class in proportion."""
    if len(labels) < HELD_OUT_ONE_IN:
        raise UserError(
            f"--train-data has {len(labels)} sound samples, and the probe holds out one in "
            f"{HELD_OUT_ONE_IN} to choose its learning rate; give it more, or use `eval knn`"
        )
    order = torch.randperm(len(labels), generator=random)
    order = order[labels[order].argsort(stable=True)]
    every = max(HELD_OUT_ONE_IN, math.ceil(len(labels) / MOST_HELD_OUT))
    held = torch.arange(len(labels)) % every == every - 1
    return order[~held], order[held]


def _standardisation(train: Features, samples: int) -> tuple[Tensor, Tensor]:
    """Each feature's mean and inverse deviation, `(width,)`, so one grid suits any encoder."""
    chunks = train.values.split(SCORED_TOGETHER)
    total = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0)
    mean = collectives.all_sum(total) / samples
    squares = torch.stack([(chunk - mean).square().sum(0) for chunk in chunks]).sum(0)
    variance = collectives.all_sum(squares) / samples
    scale = inverse_deviation(variance)
    return mean.float().to(collectives.device()), scale.float().to(collectives.device())
