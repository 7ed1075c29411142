"""The training loop."""

import math
import time
from collections.abc import Iterator

from outrigger.data.loader import Batch
from outrigger.training.guards import Guards
from outrigger.training.monitor import KnnMonitor
from outrigger.training.records import record_step
from outrigger.training.reporting import Reporter
from outrigger.training.saving import Saver
from outrigger.training.trainer import Trainer


def run_steps(
    trainer: Trainer,
    steps: range,
    batches: Iterator[Batch],
    reporter: Reporter,
    saver: Saver,
    monitor: KnnMonitor | None = None,
) -> None:
    """Take `steps`, which count from 0. Logs and checkpoints count the steps that are done."""
    guards = Guards(trainer.layout.effective)
    if monitor and steps.start == 0:
        reporter.report_knn(0, monitor.score(trainer.engine))

    for step in steps:
        started = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - started
        outcome = trainer.step(step, batch.views)
        done, is_last = step + 1, step + 1 == steps.stop
        record = record_step(done, batch, outcome, started, waited, saver.is_due(done))

        reporter.report(record, batch)
        guards.check(record, is_last)
        # A diverged run must not push its good checkpoints out.
        if is_last or (record.wants_save and math.isfinite(record.loss)):
            saver.save(done)
        if monitor and monitor.is_due(done):  # after the save, which a failure here must not cost
            reporter.report_knn(done, monitor.score(trainer.engine))
