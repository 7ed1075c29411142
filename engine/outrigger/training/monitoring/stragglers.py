"""Detecting a straggler: a rank that holds the others up, step after step.

Collectives make every rank's step equally long. But the slow rank reaches them last, and so is the
one that waits in them least.
"""

from dataclasses import dataclass

import numpy as np

STEPS = 50
"""The ranks are compared over stretches of so many steps."""

LAST_IN = 0.8
"""A slow rank comes last in at least this share of a stretch's steps."""

COSTS = 0.05
"""And keeps the others waiting for at least this share of their time."""

QUIET_STRETCHES = 20
"""A rank that has been named is not named again for so long."""


@dataclass(frozen=True)
class Straggler:
    rank: int
    last_in: int
    share: float
    by_its_loader: bool

    def describe(self) -> str:
        cause = (
            "its loader is behind, so look at that host's disk, network and --workers"
            if self.by_its_loader
            else "its loader keeps up, so look at its device and at what else runs on that host"
        )
        return (
            f"is slow: it came last in {self.last_in} of {STEPS} steps, and the others waited for "
            f"it for at least {self.share:.0%} of their time; {cause}"
        )


class StragglerWatch:
    def __init__(self) -> None:
        self.steps: list[tuple[float, list[float], list[float]]] = []
        self.stretches = 0
        self.named: dict[int, int] = {}

    def observe(
        self, seconds: float, waits_for_others: list[float], waits_for_data: list[float]
    ) -> Straggler | None:
        """Take one step's length, and each rank's waits within it."""
        if len(waits_for_others) < 2:
            return None
        self.steps.append((seconds, waits_for_others, waits_for_data))
        if len(self.steps) < STEPS:
            return None
        lengths, idle, starved = map(np.array, zip(*self.steps, strict=True))
        self.steps, self.stretches = [], self.stretches + 1

        last_in = np.bincount(idle.argmin(axis=1))
        rank = int(last_in.argmax())
        # Medians, so that neither one long step nor one other rank decides.
        behind = np.median(np.median(np.delete(idle, rank, axis=1), axis=1) - idle[:, rank])
        share = float(behind / np.median(lengths))
        is_news = self.stretches >= self.named.get(rank, -QUIET_STRETCHES) + QUIET_STRETCHES
        if last_in[rank] < LAST_IN * STEPS or share < COSTS or not is_news:
            return None
        self.named[rank] = self.stretches
        by_its_loader = bool(np.median(starved[:, rank]) > behind / 2)
        return Straggler(rank, int(last_in[rank]), min(share, 1.0), by_its_loader)
