"""Timing contenders in turns, and printing what came out as Markdown."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import psutil

Clock = Callable[[], float]

ENDLESS = range(1_000_000)
"""More steps than any benchmark takes."""


def take_turns(turns: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Return the seconds that each turn reports in each round. Every other round is reversed."""
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed(turns) if number % 2 else turns:
            seconds[name].append(turns[name]())
    return seconds


def timed(clock: Clock, work: Callable[..., object], *arguments: object) -> float:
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


@contextmanager
def adding_time(clock: Clock, seconds: list[float]) -> Iterator[None]:
    start = clock()
    yield
    seconds.append(clock() - start)


def each_call(
    owner: object, name: str, within: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[Any]:
    """For the length of a `with` block, put each call of `owner.name` inside `within()`."""
    original = getattr(owner, name)

    def wrapped(*arguments: object, **keywords: object) -> object:
        with within():
            return original(*arguments, **keywords)

    return patch.object(owner, name, wrapped)


def spread(values: Sequence[float], form: str = ".2f") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def ratio(above: Sequence[float], below: Sequence[float], form: str = ".2f") -> str:
    """The median of the rounds' own ratios, then the lowest and the highest."""
    return spread([a / b for a, b in zip(above, below, strict=True)], form)


def say(text: str, end: str = "\n\n") -> None:
    print(text, end=end, file=sys.__stdout__, flush=True)  # a rank's `sys.stdout` is its log


def table(title: str, method: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return f"## {title}\n\n{method}\n\n" + "\n".join(lines)
