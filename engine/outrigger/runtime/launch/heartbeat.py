"""Telling the launcher that its ranks are alive. If all are frozen, no rank can report that."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from outrigger.runtime.distributed import environment

VARIABLE = "OUTRIGGER_HEARTBEAT"
INTERVAL_SECONDS = 0.25


def start() -> None:
    """Beat for the rest of this process's life, if the launcher listens."""

    def beat(file: str) -> None:
        with suppress(OSError):  # the launcher has gone
            while True:
                os.utime(file)
                time.sleep(INTERVAL_SECONDS)

    if file := os.environ.get(VARIABLE):
        threading.Thread(target=beat, args=(file,), daemon=True).start()


@contextmanager
def listening(seconds: float) -> Iterator[Callable[[], None]]:
    """Give a function to poll. It raises `TimeoutError` once no rank has beaten for `seconds`."""
    with tempfile.NamedTemporaryFile(prefix="outrigger-") as file:
        last_beat, polled, silence = 0, time.monotonic(), 0.0

        def poll() -> None:
            nonlocal last_beat, polled, silence
            beat, now = os.fstat(file.fileno()).st_mtime_ns, time.monotonic()
            # Time for which the launcher itself was suspended does not count.
            silence = silence + min(now - polled, 1.0) if beat == last_beat else 0.0
            last_beat, polled = beat, now
            if silence > seconds:
                raise TimeoutError(f"no rank has answered in {seconds:g} s")

        with environment.changed({VARIABLE: file.name}):
            yield poll
