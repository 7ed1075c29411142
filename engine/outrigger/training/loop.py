"""The training loop."""

import math
import time
from collections.abc import Iterator

from outrigger.data.loader import Batch
from outrigger.runtime import collectives, watchdog
from outrigger.runtime.stopping import StopRequests, handling_signals, ignore_further_requests
from outrigger.training.guards import Guards
from outrigger.training.monitor import KnnMonitor
from outrigger.training.profiling import profiling
from outrigger.training.records import StepRecord, record_step
from outrigger.training.reporting import Reporter
from outrigger.training.run_folder import STOP
from outrigger.training.saving import Saver
from outrigger.training.trainer import Trainer
from outrigger_data.errors import UserError


def run_steps(
    trainer: Trainer,
    steps: range,
    batches: Iterator[Batch],
    reporter: Reporter,
    saver: Saver,
    monitor: KnnMonitor | None = None,
) -> StepRecord:
    """Take `steps`, which count from 0, and return the record of the last one that was taken."""
    guards, settings = Guards(trainer.layout.effective), trainer.method.settings
    stop_file = settings.output_dir / STOP if collectives.rank() == 0 else None
    requests = StopRequests(stop_file, settings.time_limit)

    with watchdog.expecting_progress(settings.timeout):
        if monitor and steps.start == 0:
            reporter.report_knn(0, monitor.score(trainer.engine))
        with handling_signals(requests.on_signal), profiling(settings, steps) as end_step:
            for step in steps:
                started = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - started
                outcome = trainer.step(step, batch.views)
                done = step + 1
                wishes = saver.is_due(done), requests.reason()
                record = record_step(done, batch, outcome, started, waited, *wishes)
                reporter.report(record, batch)
                watchdog.note_step()
                end_step()

                is_last = done == steps.stop or bool(record.stop)
                try:
                    guards.check(record, is_last)
                except UserError:  # raised on all ranks alike, so the save under way can finish
                    saver.finish()
                    raise
                # A diverged run must not push its good checkpoints out.
                if is_last or (record.wants_save and math.isfinite(record.loss)):
                    saver.save(done)
                if record.stop:
                    ignore_further_requests()
                    break
                if monitor and monitor.is_due(done):
                    saver.finish()  # a failure in here must not cost the checkpoint
                    reporter.report_knn(done, monitor.score(trainer.engine))
            saver.finish()
    return record
