"""The training loop."""

import math
import time
from collections.abc import Iterator

import torch

from outrigger.data.loader import Batch
from outrigger.runtime import collectives
from outrigger.training.guards import Guards
from outrigger.training.reporting import Reporter, StepRecord
from outrigger.training.saving import Saver
from outrigger.training.trainer import Trainer


def run_steps(
    trainer: Trainer, steps: range, batches: Iterator[Batch], reporter: Reporter, saver: Saver
) -> None:
    """Take `steps`, which count from 0. Logs and checkpoints count the steps that are done."""
    guards = Guards(trainer.layout.effective)
    for step in steps:
        started = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        outcome = trainer.step(step, batch.views)

        # One collective carries all that the ranks must see, and decide on, alike.
        own = outcome.loss.new_tensor([batch.substituted, waited, saver.is_overdue()])
        table = collectives.all_gather(torch.cat([outcome.loss[None], own])).cpu().double()
        losses, substituted, waits, overdue = table.unbind(1)
        record = StepRecord(
            step=step + 1,
            loss=losses.mean().item(),
            rates=outcome.rates,
            update=outcome.update,
            substituted=int(substituted.sum()),
            seconds=time.perf_counter() - started,
            waited=waits.max().item(),
        )
        reporter.report(record, batch.keys)

        is_last = record.step == steps.stop
        guards.check(record, is_last)
        is_due = saver.is_due(record.step) or bool(overdue.any())
        # A diverged run must not push its good checkpoints out.
        if is_last or (is_due and math.isfinite(record.loss)):
            saver.save(record.step)
