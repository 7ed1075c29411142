"""A pool of daemon threads, for network I/O."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any

from outrigger_data.process_pool import Item, Result


class Threads:
    """Unlike `ThreadPoolExecutor`, it does not hold up the process's exit for a download."""

    def __init__(self, most: int) -> None:
        self._idle = most
        self._tasks: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._tasks.append((future, function, arguments))
            if self._idle:
                self._idle -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        futures = [self.submit(function, item) for item in items]
        try:
            yield from (future.result() for future in futures)
        finally:
            for future in futures:
                future.cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._idle += 1
                    return
                future, function, arguments = self._tasks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except BaseException as error:
                    future.set_exception(error)
