"""Dividing slow work among ranks, none of which may wait long in a collective."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from outrigger_data.errors import UserError
from outrigger_data.process_pool import Item, Result, ordered_map
from outrigger_data.storage.retrying import recent_retries
from outrigger_data.thread_pool import Threads

log = logging.getLogger("outrigger.data")

ROUND_SECONDS = 1.0
PROGRESS_SECONDS = 30.0
THREADS = 8


def _alone(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class RankGroup:
    """The ranks that open the data together. The default is one process on its own."""

    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = _alone
    """Returns every rank's value."""
    cores: int = 1
    """That this rank may use."""
    neighbours: int = 1
    """The ranks on this machine, this one included."""
    first_neighbour: int = 0
    """The lowest of those ranks."""

    def each(self, work: Callable[[], Result], stage: str | None) -> Result:
        """Return this rank's own result, once every rank has one. A collective."""
        results: list[Result] = []
        self.map(lambda _: results.append(work()), range(self.size), stage)
        return results[0]

    def map(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        stage: str | None,
        heavy: bool = False,
    ) -> list[Result]:
        """Return all results on every rank, or raise the same error on all. A collective.

        Item n goes to rank n modulo the size, and to a process if it is `heavy`. The ranks meet
        every round, however long an item takes. Without a `stage`, no progress is logged.
        """
        numbers, stop = range(self.rank, len(items), self.size), threading.Event()
        finished: deque[tuple[int, Result]] = deque()

        def work_through() -> None:
            own = [items[number] for number in numbers]
            processes = min(self.cores, len(own)) if heavy else 0
            mapped = (
                ordered_map(work, own, processes)
                if processes > 1
                else Threads(THREADS).map(work, own)
            )
            with closing(mapped):
                for result in zip(numbers, mapped, strict=True):
                    finished.append(result)
                    if stop.is_set():
                        return

        results: dict[int, Result] = {}
        worker, reported = Threads(1).submit(work_through), time.monotonic()
        try:
            while len(results) < len(items):
                error = worker.exception() if wait([worker], ROUND_SECONDS).done else None
                if error and not isinstance(error, UserError | OSError):
                    raise error
                news = [finished.popleft() for _ in range(len(finished))]
                report = news, recent_retries(), error and str(error)
                for theirs, retries, problem in self.gather(report):
                    for retry in retries if self.rank == 0 else ():
                        log.warning("%s", retry)
                    if problem:
                        raise UserError(problem)
                    results.update(theirs)
                if stage and time.monotonic() > reported + PROGRESS_SECONDS:
                    log.info("%s: %s of %s", stage, f"{len(results):,}", f"{len(items):,}")
                    reported = time.monotonic()
        finally:
            stop.set()
        return [results[number] for number in range(len(items))]
