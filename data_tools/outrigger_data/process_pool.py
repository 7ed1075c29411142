"""A map over worker processes that keeps its order and holds few results at a time."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import TypeVar

from outrigger_data.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

# A task of this length pays for its messages, and holds many thumbnails but only one large photo.
_TASK_SECONDS = 0.05
_MOST_ITEMS = 64


class _Worker(SpawnProcess):
    _starting = threading.Lock()

    def start(self) -> None:
        """Hide the main module, or the worker would run a script that has no `__main__` guard.

        It inherits a blocked SIGINT, so that Ctrl-C during its imports prints no traceback.
        """
        with self._starting:
            main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Spawning(SpawnContext):
    Process = _Worker


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Map in this process if `workers` is 0 or 1. Otherwise `function` must be importable."""
    if workers <= 1:
        yield from map(function, items)
        return
    # Spawned, not forked: the caller has threads by now, the progress bar's and torch's.
    pool = ProcessPoolExecutor(workers, _Spawning(), _follow_parent)
    # Executor.map would take every item at once, and pile up results behind a slow disk.
    pending: deque[Future[tuple[list[Result], float]]] = deque()
    remaining, at_once = iter(items), 1
    try:
        while chunk := list(islice(remaining, at_once)):
            pending.append(pool.submit(_map_chunk, function, chunk))
            if len(pending) > 2 * workers:
                results, seconds = pending.popleft().result()
                fitting = int(len(results) * _TASK_SECONDS / max(seconds, 1e-6))
                at_once = max(1, min(fitting, 2 * at_once, _MOST_ITEMS))
                yield from results
        while pending:
            yield from pending.popleft().result()[0]
    except BrokenProcessPool:
        raise UserError(
            f"one of the {workers} workers was killed, most often for lack of memory; "
            "run again with fewer (-j)"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _map_chunk(function: Callable[[Item], Result], chunk: list[Item]) -> tuple[list[Result], float]:
    start = time.perf_counter()
    return [function(item) for item in chunk], time.perf_counter() - start


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it: a pool's orphans would wait for ever."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
