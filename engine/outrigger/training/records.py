"""What is known about a step once the ranks have compared notes. It is the same on all of them."""

import math
import time
from dataclasses import dataclass

import torch

from outrigger.data.loader import Batch
from outrigger.runtime import collectives
from outrigger.runtime.engine import Update
from outrigger.runtime.stopping import Reason
from outrigger.training.collapse import Health, measure_blank, measure_spread, measure_view_gap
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
    health: Health
    rates: Rates
    update: Update
    substituted: int
    seconds: float
    waited: float
    """The longest that any rank waited for its data."""
    wants_save: bool
    stop: Reason


def record_step(
    step: int,
    batch: Batch,
    outcome: Outcome,
    started: float,
    waited: float,
    wants_save: bool,
    stop: Reason,
) -> StepRecord:
    """One collective carries all that the ranks must see, and decide on, alike."""
    sample = outcome.embeddings[: math.ceil(SPREAD_ROWS / collectives.world_size())]
    means = torch.stack([outcome.loss, outcome.score, measure_blank(batch.views[0])])
    from_host = means.new_tensor([batch.substituted, waited, wants_save, stop])
    table = collectives.all_gather(torch.cat([means, from_host, sample.flatten()]))
    spread = measure_spread(table[:, 7:].reshape(-1, sample.shape[1]))
    distance, dimensions, gap = torch.stack([*spread, measure_view_gap(outcome.keys)]).tolist()
    losses, scores, blanks, substitutes, waits, saves, stops = table[:, :7].cpu().double().unbind(1)
    return StepRecord(
        step=step,
        loss=losses.mean().item(),
        score=scores.mean().item(),
        health=Health(distance, dimensions, gap, blanks.mean().item()),
        rates=outcome.rates,
        update=outcome.update,
        substituted=int(substitutes.sum()),
        seconds=time.perf_counter() - started,
        waited=waits.max().item(),
        wants_save=bool(saves.any()),
        stop=Reason(int(stops.max())),
    )
