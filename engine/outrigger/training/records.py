"""What is known about a step once the ranks have compared notes. It is the same on all of them."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from outrigger.runtime import collectives
from outrigger.runtime.engine import Update
from outrigger.training.schedules import Rates
from outrigger.training.trainer import Outcome

SPREAD_ROWS = 128
"""The spread is measured on about so many of a step's embeddings."""


@dataclass(frozen=True)
class StepRecord:
    step: int
    """From 1."""
    loss: float
    score: float
    spread: float
    dimensions: float
    rates: Rates
    update: Update
    substituted: int
    seconds: float
    waited: float
    """The longest that any rank waited for its data."""
    wants_save: bool


def record_step(
    step: int, outcome: Outcome, substituted: int, started: float, waited: float, wants_save: bool
) -> StepRecord:
    """One collective carries all that the ranks must see, and decide on, alike."""
    sample = outcome.embeddings[: math.ceil(SPREAD_ROWS / collectives.world_size())]
    from_host = outcome.loss.new_tensor([substituted, waited, wants_save])
    own = torch.cat([outcome.loss[None], outcome.score[None], from_host, sample.flatten()])
    table = collectives.all_gather(own)
    spread = torch.stack(measure_spread(table[:, 5:].reshape(-1, sample.shape[1]))).tolist()
    losses, scores, substitutes, waits, wishes = table[:, :5].cpu().double().unbind(1)
    return StepRecord(
        step=step,
        loss=losses.mean().item(),
        score=scores.mean().item(),
        spread=spread[0],
        dimensions=spread[1],
        rates=outcome.rates,
        update=outcome.update,
        substituted=int(substitutes.sum()),
        seconds=time.perf_counter() - started,
        waited=waits.max().item(),
        wants_save=bool(wishes.any()),
    )


def measure_spread(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far unit vectors, `(rows, dim)`, lie from their mean, and in how many directions.

    The distance is a root mean square: 0 at one point, near 1 all over the sphere. The directions
    are the participation ratio of the covariance, (Σ λ)² / Σ λ². Both are needed, because a
    BatchNorm in the head blows the smallest difference up to a large distance.
    """
    centred = embeddings - embeddings.mean(dim=0)
    gram = centred @ centred.T / len(centred)
    variance = gram.trace()
    return variance.sqrt(), variance.square() / gram.square().sum().clamp(min=1e-30)
