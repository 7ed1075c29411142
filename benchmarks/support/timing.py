"""Timing contenders in turns, so that a drift in the machine's speed favours none."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import psutil

ENDLESS = range(1_000_000)
"""More steps than any benchmark takes."""


def take_turns(turns: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, list[Any]]:
    """Return what each turn reports in each round. Every other round is reversed."""
    results: dict[Any, list[Any]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed(turns) if number % 2 else turns:
            results[name].append(turns[name]())
    return results


def timed(clock: Callable[[], float], work: Callable[..., object], *arguments: object) -> float:
    start = clock()
    work(*arguments)
    return clock() - start


def wait_for_idle_workers() -> float:
    """Return the CPU seconds of this process's children, once none of them has work left."""
    workers, before = psutil.Process().children(), -math.inf
    while True:
        used = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        if used == before and all(w.status() != psutil.STATUS_RUNNING for w in workers):
            return used
        before = used
        time.sleep(0.1)


def loader_turn(batches: Iterator[object], count: int, rows: int) -> float:
    """Take `count` batches, and return a sample's CPU milliseconds here and in the workers."""
    work = partial(deque, islice(batches, count), 0)
    return 1000 * timed(lambda: wait_for_idle_workers() + time.process_time(), work) / count / rows


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median, then the lowest and the highest."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def ratio(above: Sequence[float], below: Sequence[float], form: str = ".2f") -> str:
    """The spread of the rounds' own ratios."""
    return spread([a / b for a, b in zip(above, below, strict=True)], form)
