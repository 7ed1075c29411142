"""Requests to save and stop: signals, a STOP file, a time limit. The loop shares them."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from outrigger_data.stop_signals import SIGNALS


class Reason(IntEnum):
    NONE = 0
    SIGNAL = 1
    STOP_FILE = 2
    TIME_LIMIT = 3
    LAUNCHER_GONE = 4


EXPLANATIONS = {
    Reason.SIGNAL: "a signal arrived",
    Reason.STOP_FILE: "the run folder had a STOP file",
    Reason.TIME_LIMIT: "--time-limit has passed",
    Reason.LAUNCHER_GONE: "the launcher has ended",
}


owns_process = threading.Event()
"""Set where a failure of the job ends the process, and so not in a program that calls `embed`."""


@cache
def launchers() -> list[psutil.Process]:
    """Return the processes that started this rank. Call it early, while they are surely there.

    The `deepspeed` command starts the ranks through a second launcher, and does not pass SIGTERM
    on to it, so both are watched. On another host, an ssh session stands in the command's place.
    """
    found = psutil.Process().parents()[:3]
    with suppress(psutil.Error, IndexError):
        if "deepspeed.launcher.launch" in found[0].cmdline():
            if {"deepspeed", "ds"} & {Path(word).name for word in found[1].cmdline()[:2]}:
                return found[:2]
            for depth, process in enumerate(found, 1):  # a shell may lie between
                if process.name().startswith("sshd") and "@notty" in " ".join(process.cmdline()):
                    return found[:depth]
    return found[:1]


@contextmanager
def handling_signals(handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in SIGNALS}
    try:
        yield
    finally:
        for number, original in before.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, original)


def ignore_further_requests() -> None:
    """For a rank that is already leaving: dying of another signal would fail a job that saved."""
    for number in set(SIGNALS) - {signal.SIGINT}:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """For slow work that has to clear up. A launcher passes Ctrl-C on as SIGTERM."""

    def interrupt(*_: object) -> None:
        ignore_further_requests()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    # A plug-in may open data inside the loop, whose handler saves a checkpoint.
    is_unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    may_handle = owns_process.is_set() and is_main and is_unhandled
    with handling_signals(interrupt) if may_handle else nullcontext():
        yield


class StopRequests:
    """What this rank knows. Its signals count only within `handling_signals(self.on_signal)`."""

    def __init__(self, file: Path | None, time_limit: float | None) -> None:
        self.file, self.signalled = file, False
        self.deadline = psutil.Process().create_time() + (time_limit or float("inf"))

    def on_signal(self, *_: object) -> None:
        self.signalled = True

    def reason(self) -> Reason:
        if self.file and self.file.exists():
            self.file.unlink(missing_ok=True)  # or it would stop the resumed run too
            return Reason.STOP_FILE
        if self.signalled:
            return Reason.SIGNAL
        if time.time() > self.deadline:
            return Reason.TIME_LIMIT
        return Reason.NONE if all(map(is_alive, launchers())) else Reason.LAUNCHER_GONE


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
