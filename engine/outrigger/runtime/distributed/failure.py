"""Ending a job that has failed: one message for the user, each rank's stack in the log, no hang.

The ranks speak through the job's store, not through collectives, so this works from any thread
and whatever the main thread is stuck in.
"""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil
import torch.distributed as dist

from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.stop_requests import is_alive
from outrigger_data.escaping import RESPELL
from outrigger_data.storage.redaction import with_urls_redacted

log = logging.getLogger(__name__)

INTERRUPTED = 130
POLL_SECONDS = 0.5
LINGER_SECONDS = 3.0
"""How long a rank that is leaving waits for the others to write their stacks."""

LEAVING_SECONDS = 20.0
"""After so long it leaves anyway: over a cut link, neither the store nor the disk answers."""

_leaving = threading.Lock()
_listeners: list[Path] = []


@contextmanager
def watching_peers() -> Iterator[None]:
    """Leave as soon as another rank fails or dies. With NCCL, a collective would only wait."""
    if collectives.world_size() == 1:
        yield
        return
    done = threading.Event()
    watcher = _in_background(partial(_watch, _neighbour(), done))
    try:
        yield
    finally:
        done.set()
        watcher.join(LINGER_SECONDS)


@contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """End the job with `message` unless the block is done in time."""
    timer = threading.Timer(seconds, leave, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _neighbour() -> tuple[int, psutil.Process] | None:
    """Return the next rank of this host, if its process can be seen from here."""
    marks = [(rank.pid, rank.started) for rank in collectives.topology().ranks]
    local = collectives.host_ranks()
    rank = local[(local.index(collectives.rank()) + 1) % len(local)]
    with suppress(psutil.Error):
        process = psutil.Process(marks[rank][0])
        if process.pid != os.getpid() and process.create_time() == marks[rank][1]:
            return rank, process
    return None


def _watch(neighbour: tuple[int, psutil.Process] | None, done: threading.Event) -> None:
    try:
        store = collectives.store()
        while not done.wait(POLL_SECONDS):
            if store.check(["failed"]):
                # A rank that waits in a collective cannot hear its own interrupt.
                code = INTERRUPTED if store.check(["interrupted"]) else 1
                leave("error: another rank has failed", code)
            if neighbour and not is_alive(neighbour[1]):
                leave(f"error: {collectives.name(neighbour[0])} has died")
    except dist.DistError:
        if not done.is_set():
            leave(f"error: rank {collectives.rank()} lost contact with {collectives.name(0)}")


def leave(message: str, code: int = 1, name_the_silent: bool = False) -> NoReturn:
    """The first rank to fail speaks for the job: later failures are the same, or follow from it."""
    _leaving.acquire()  # a second thread waits here for the end
    threading.Timer(LEAVING_SECONDS, exit_now, [code]).start()
    try:
        writing = _in_background(lambda: log.debug("%s\n%s", message, _stacks()))
        answered = threading.Event()
        conferring = _in_background(
            partial(_confer, message, code, name_the_silent, writing, answered)
        )
        if answered.wait(2 * LINGER_SECONDS):
            conferring.join()
        elif collectives.rank() == spokesman():
            _say(message)  # cut off from the store, each host has to speak for itself
    finally:
        exit_now(code)


def _confer(
    message: str,
    code: int,
    name_the_silent: bool,
    writing: threading.Thread,
    answered: threading.Event,
) -> None:
    ranks = range(collectives.world_size())
    with suppress(dist.DistError):
        store = collectives.store()
        if code == INTERRUPTED:
            store.set("interrupted", "")
        speaks = store.add("failed", 1) == 1
        answered.set()
        if speaks:
            _say(message)
        # A launcher kills the whole job when a rank exits, so none goes before all have written.
        writing.join(LINGER_SECONDS / 2)
        store.set(f"wrote/{collectives.rank()}", "")
        store.add("wrote", 1)
        _wait(lambda: store.add("wrote", 0) == len(ranks))
        if speaks:
            silent = [rank for rank in ranks if not store.check([f"wrote/{rank}"])]
            if silent and name_the_silent:
                _say(words := f"no answer from {collectives.names(silent)}")
                log.debug(words)
            store.set("reported", "")
        _wait(lambda: store.check(["reported"]))
        store.add("left", 1)
        if collectives.rank() == 0:  # the store lives here
            _wait(lambda: store.add("left", 0) >= store.add("wrote", 0))


def say_it_in(file: Path) -> None:
    """Leave the job's last words in `file`, for a caller that raises them."""
    _listeners.append(file)


def _say(text: str) -> None:
    text = with_urls_redacted(text)
    with suppress(OSError):
        out = os.open(_listeners[0], os.O_WRONLY | os.O_CREAT | os.O_APPEND) if _listeners else 2
        os.write(out, f"{text}\n".encode("utf-8" if _listeners else sys.stderr.encoding, RESPELL))


def spokesman() -> int:
    """Return this host's first rank; or the next, in place of rank 0, whose store is lost."""
    return next((rank for rank in collectives.host_ranks() if rank), 0)


def _stacks() -> str:
    """Return where the main thread is, and our own helper threads."""
    frames, parts = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread is threading.main_thread() or thread.name.startswith("outrigger"):
            stack = "".join(traceback.format_stack(frames.get(thread.ident or 0)))
            parts.append(f"stack of rank {collectives.rank()}, {thread.name}:\n{stack}")
    return "".join(parts).rstrip()


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + LINGER_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def exit_now(code: int) -> NoReturn:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(code)  # a normal exit would wait for collectives that will never finish
