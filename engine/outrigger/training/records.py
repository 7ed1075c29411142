"""What is known about a step once the ranks have compared notes. It is the same on all of them."""

import math
import time
from dataclasses import dataclass

import torch

from outrigger.data.loader import Batch
from outrigger.runtime import collectives
from outrigger.runtime.engine import Update
from outrigger.runtime.stopping import Reason
from outrigger.runtime.stopwatch import waiting_for_others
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
    waits_for_data: list[float]
    waits_for_others: list[float]
    """Each rank's seconds. The second count from the step's start until it has all the keys."""
    wants_save: bool
    stop: Reason

    @property
    def waited(self) -> float:
        """The longest that any rank waited for its data."""
        return max(self.waits_for_data)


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
    idle = waiting_for_others.seconds()
    notes = torch.cat(
        [means, means.new_tensor([batch.substituted, waited, idle, wants_save, stop])]
    )
    table = collectives.all_gather(torch.cat([notes, sample.flatten()]))
    spread = measure_spread(table[:, len(notes) :].reshape(-1, sample.shape[1]))
    distance, dimensions, gap = torch.stack([*spread, measure_view_gap(outcome.keys)]).tolist()
    columns = table[:, : len(notes)].cpu().double().unbind(1)
    losses, scores, blanks, substitutes, waits, idles, saves, stops = columns
    return StepRecord(
        step=step,
        loss=losses.mean().item(),
        score=scores.mean().item(),
        health=Health(distance, dimensions, gap, blanks.mean().item()),
        rates=outcome.rates,
        update=outcome.update,
        substituted=int(substitutes.sum()),
        seconds=time.perf_counter() - started,
        waits_for_data=waits.tolist(),
        waits_for_others=idles.tolist(),
        wants_save=bool(saves.any()),
        stop=Reason(int(stops.max())),
    )
