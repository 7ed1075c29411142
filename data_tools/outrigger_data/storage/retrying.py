"""Retries with exponential backoff, for every store.

urllib3's `Retry` covers only HTTP up to the headers: it resumes no body, and has no deadline.
"""

import mmap
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing

from outrigger_data.errors import UserError
from outrigger_data.process_pool import Result
from outrigger_data.storage import retry_after
from outrigger_data.storage.http_client import forget_redirect
from outrigger_data.storage.pipe_files import Pipe
from outrigger_data.storage.retry_after import LONGEST_WAIT, Paused
from outrigger_data.storage.stores import CHUNK, Chunks, File, TransientError, Unseekable

FIRST_PAUSE = 0.25
LEAST_ATTEMPTS = 3
LEAST_PROGRESS = 16 << 10
"""A source that gives less than this in its `stall_seconds` has stalled."""
HEARTBEAT_SECONDS = 0.1

_retries: deque[str] = deque(maxlen=20)
_announced: dict[str, int] = {}  # the end of each server's pause, so that one thread reports it
_heartbeat = memoryview(mmap.mmap(-1, 8)).cast("Q")  # forked workers share it with their rank


def heartbeat() -> int:
    """Return a number that changes when a transfer advances, here or in a worker.

    Waiting as long as a server has asked counts as advancing.
    """
    return _heartbeat[0]


def recent_retries() -> list[str]:
    """Hand over what this process has retried, for the log, which a worker cannot reach."""
    return [_retries.popleft() for _ in range(len(_retries))]


def wait_out(pause: Paused) -> None:
    if (seconds := pause.until - time.time()) <= 0:
        return
    if _announced.get(pause.server) != round(pause.until):
        _announced[pause.server] = round(pause.until)
        _retries.append(f"{pause.server} asks for a pause of {seconds:.0f} s; waiting")
    spread = random.SystemRandom().uniform(0, seconds / 20)  # or all ranks return at once
    end = time.monotonic() + seconds + spread
    while (left := end - time.monotonic()) > 0:
        _heartbeat[0] += 1
        time.sleep(min(left, HEARTBEAT_SECONDS))


class _Backoff:
    def __init__(self, file: File, seconds: float) -> None:
        self.file, self.seconds = file, seconds
        self.since, self.count = time.monotonic(), 0
        self.waited = 0.0  # at a server's request, which is no failure

    def pause_or_give_up(self, error: TransientError) -> None:
        if isinstance(error, Paused):
            self._wait_as_asked(error)
            return
        forget_redirect(self.file.address)  # the server may know a better place by now
        self.count += 1
        spent = time.monotonic() - self.since - self.waited
        if spent > self.seconds and self.count >= LEAST_ATTEMPTS:
            raise UserError(
                f"{self.file} could not be read in {self.count} attempts over {spent:.0f} s: "
                f"{error}"
            ) from None
        _retries.append(f"{self.file}: {error}; trying again")
        pause = min(FIRST_PAUSE * 2 ** (self.count - 1), self.file.patience / 12)
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # or all ranks return at once

    def _wait_as_asked(self, pause: Paused) -> None:
        if (total := self.waited + pause.until - time.time()) > LONGEST_WAIT:
            raise UserError(
                f"{self.file} could not be read: {pause.server} asks for pauses of {total:,.0f} s "
                f"in a row, over the limit of {LONGEST_WAIT:,.0f} s; run again later, or copy the "
                "shards elsewhere"
            ) from None
        # A process that waits for our copy knows the file's server, and not where that redirects.
        retry_after.pause(self.file.server, pause.until)
        began = time.monotonic()
        wait_out(pause)
        self.waited += time.monotonic() - began


def _at_first_contact(file: File) -> _Backoff:
    """A mistyped host or command should not take minutes to be reported."""
    return _Backoff(file, file.patience / 6)


def retried(file: File, action: Callable[[], Result]) -> Result:
    backoff = _at_first_contact(file)
    while True:
        try:
            return action()
        except TransientError as error:
            backoff.pause_or_give_up(error)


def chunks(file: File, start: int = 0, end: int | None = None, *, known: bool = True) -> Chunks:
    """Give the bytes from `start` to `end` or the file's end, going on from where a failure was.

    `known` says that the file has answered before.
    """
    backoff = _Backoff(file, file.patience) if known else _at_first_contact(file)
    at, seekable, advanced = start, True, start
    while True:
        try:
            for chunk in _attempt(file, at if seekable else 0, at, end):
                at += len(chunk)
                yield chunk
                if at >= advanced + LEAST_PROGRESS:
                    backoff, advanced = _Backoff(file, file.patience), at
            return
        except Unseekable:
            seekable = False
        except TransientError as error:
            backoff.pause_or_give_up(error)


def _attempt(file: File, at: int, start: int, end: int | None) -> Chunks:
    """Read from `at`, and give what lies from `start` on."""
    held, received, since = bytearray(), 0, time.monotonic()
    try:
        with closing(file.pieces(at, end)) as pieces:
            for piece in pieces:
                held += piece[max(0, start - at) : None if end is None else end - at]
                at += len(piece)
                received += len(piece)
                _heartbeat[0] += len(piece)
                if end is not None and at >= end:
                    break
                if received < LEAST_PROGRESS and time.monotonic() > since + file.stall_seconds:
                    raise TransientError(f"only {received} bytes came in {file.stall_seconds:g} s")
                if len(held) >= CHUNK:
                    yield bytes(held)
                    held.clear()
                    received = LEAST_PROGRESS  # the consumer's time is not the source's
                if received >= LEAST_PROGRESS:
                    received, since = 0, time.monotonic()
    except TransientError:
        if held and not isinstance(file, Pipe):  # a failed command may have printed a complaint
            yield bytes(held)
        raise
    if held:
        yield bytes(held)


def read_all(file: File) -> bytes:
    return b"".join(chunks(file, known=False))
