"""Per-step metrics, all-gathered across ranks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from outrigger.data.async_copies import start_download, upload
from outrigger.data.batch import Batch
from outrigger.methods.schedules import Rates
from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.collective_timer import waiting_for_others
from outrigger.runtime.distributed.stop_requests import Reason
from outrigger.training.monitoring.collapse import (
    Health,
    measure_blank,
    measure_spread,
    measure_view_gap,
)
from outrigger.training.trainer import Outcome

SPREAD_ROWS = 128
"""The spread is measured on about so many of a step's embeddings."""


@dataclass(frozen=True)
class StepRecord:
    """But for `seconds` and `own_keys`, it is the same on every rank."""

    step: int
    """From 1."""
    loss: float
    terms: dict[str, float]
    view_metrics: dict[str, float]
    score: float
    health: Health
    rates: Rates
    applied: bool
    grad_norm: float
    loss_scale: float
    own_keys: list[str]
    substituted: int
    seconds: float
    waits_for_data: list[float]
    waits_for_others: list[float]
    """Each rank's seconds. The second count from the step's start until it has the targets."""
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
) -> Callable[[], StepRecord]:
    """Start the one collective that carries all that the ranks must see, and decide on, alike.

    Only the function that this returns waits for the device.
    """
    means = torch.stack([outcome.loss, outcome.score, measure_blank(batch.views[0])])
    on_host = torch.tensor(
        [batch.substituted, waited, waiting_for_others.seconds(), wants_save, stop]
    )
    terms = [term[None] for term in (*outcome.terms.values(), *outcome.view_metrics.values())]
    notes = torch.cat([means, upload(on_host, means.device), *terms])
    if outcome.embeddings is None or outcome.keys is None:
        table, health = collectives.all_gather(notes), notes.new_full((3,), torch.nan)
    else:
        sample = outcome.embeddings[: math.ceil(SPREAD_ROWS / collectives.world_size())]
        table = collectives.all_gather(torch.cat([notes, sample.flatten()]))
        spread = measure_spread(table[:, len(notes) :].reshape(-1, sample.shape[1]))
        health = torch.stack([*spread, measure_view_gap(outcome.keys)])
    rates, update, keys, names = outcome.rates, outcome.update, batch.keys, list(outcome.terms)
    view_names = list(outcome.view_metrics)
    download = start_download([table[:, : len(notes)], health, update.grad_norm])
    seconds = time.perf_counter() - started

    def read() -> StepRecord:
        columns, health, grad_norm = download()
        losses, scores, blanks, substitutes, waits, idles, saves, stops, *named = columns.double().T
        distance, dimensions, gap = health.tolist()
        values = (column.mean().item() for column in named)
        return StepRecord(
            step=step,
            loss=losses.mean().item(),
            terms={name: next(values) for name in names},
            view_metrics={name: next(values) for name in view_names},
            score=scores.mean().item(),
            health=Health(distance, dimensions, gap, blanks.mean().item()),
            rates=rates,
            applied=update.applied,
            grad_norm=grad_norm.item(),
            loss_scale=update.loss_scale,
            own_keys=keys,
            substituted=int(substitutes.sum()),
            seconds=seconds,
            waits_for_data=waits.tolist(),
            waits_for_others=idles.tolist(),
            wants_save=bool(saves.any()),
            stop=Reason(int(stops.max())),
        )

    return read
