"""A watchdog thread that ends a job that hangs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from outrigger.runtime.distributed import collectives, failure

FIRST_STEP_SECONDS = 30 * 60.0
"""The first step also fills the loader, tunes kernels and compiles, so it has at least so long.

So has any later compilation.
"""

_progress = threading.Event()
_first_step_done = threading.Event()
_compiling = threading.Event()


def note_progress(*_: object) -> None:
    """Call this after each piece of work: a pass through an encoder, a file of a checkpoint."""
    _progress.set()


def note_step() -> None:
    _first_step_done.set()
    _progress.set()


def begin_compiling(*_: object) -> None:
    _progress.set()
    _compiling.set()


def end_compiling(*_: object) -> None:
    _progress.set()
    _compiling.clear()


@contextmanager
def expecting_progress(timeout: float) -> Iterator[None]:
    done = threading.Event()
    _first_step_done.clear()
    watcher = threading.Thread(target=_watch, args=(timeout, done), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()


def _watch(timeout: float, done: threading.Event) -> None:
    idle, before = 0.0, time.monotonic()
    while not done.wait(failure.POLL_SECONDS):
        # A job that a scheduler suspended for hours has not been idle for hours.
        elapsed, before = min(time.monotonic() - before, 2.0), time.monotonic()
        is_slow_work = _compiling.is_set() or not _first_step_done.is_set()
        idle = 0.0 if _progress.is_set() else idle + elapsed
        _progress.clear()
        limit = max(timeout, FIRST_STEP_SECONDS) if is_slow_work else timeout
        if idle > limit:
            failure.leave(
                f"error: {collectives.name(collectives.rank())} has made no progress for "
                f"{limit:g} s, so the job ends; train.log shows where each rank was. If the work "
                "is only slow, raise --timeout",
                name_the_silent=True,
            )
