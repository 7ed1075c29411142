"""Which sample each row of each step gets: a function of the seed, with no state.

Each epoch the shards are permuted, the joined sequence is rotated, and it is cut into one lane
for each row of the effective batch. A lane moves forward through its stretch, shuffled within
windows. What the lanes leave at the end of the sequence is that epoch's remainder. In a mix,
the stretches of `repeats.py` take the place of the shards.

Checkpoints record `VERSION`: any change to the order needs a new one, with this one kept. That is
also why the randomness is a hash of our own, since a library's generator may change its stream.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrigger.data.repeats import Repeat, stretches
from outrigger_data.errors import UserError
from outrigger_data.limits import MOST_SHARDS_AN_EPOCH

VERSION = 1
WINDOW = 32

_SHARDS, _ROTATION, _LANES, _WINDOW, _VIEWS, _DROPOUT, _METHOD, _RING = range(8)


def mix(*values: ArrayLike) -> NDArray[np.uint64]:
    """Hash non-negative integers, or arrays of them, into 64 bits with SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(mix(seed, _DROPOUT, step, rank)[0])


def method_seed(seed: int, step: int, row: int | None) -> int:
    """For a method's own draws: those of one row, or those of the whole step."""
    return int(mix(seed, _METHOD, step, 0 if row is None else row + 1)[0])


@dataclass(frozen=True)
class _Epoch:
    number: int
    firsts: NDArray[np.int64]
    """The first draw of each shard, in this epoch's order."""
    starts: NDArray[np.int64]
    """Where each of those begins in the joined sequence."""
    rotation: int
    lanes: NDArray[np.intp]
    """The lane of each row, permuted so that a rank's rows come from all over a sorted set."""


class Order:
    """A sample's *position* counts through the shards as they are stored. Steps count from 0."""

    def __init__(
        self, shard_sizes: Sequence[int], batch: int, seed: int, repeats: Sequence[Repeat] = ()
    ) -> None:
        self.sizes = np.asarray(shard_sizes, np.int64)
        self.batch, self.seed, self.repeats = batch, seed, repeats
        if sum(repeat.shards * repeat.times for repeat in repeats) > MOST_SHARDS_AN_EPOCH:
            raise UserError(
                f"--data-repeats puts more than the limit of {MOST_SHARDS_AN_EPOCH:,} shards in an "
                "epoch; divide all of them by one number"
            )
        self.stored = int(self.sizes.sum())
        self.samples = int(self._stretches(0)[1].sum())
        """In an epoch."""
        self.steps_per_epoch = self.samples // batch
        if self.steps_per_epoch == 0:
            raise UserError(
                f"the data has {self.samples} samples, fewer than one effective batch of {batch}; "
                "lower --batch-size or --grad-accum"
            )
        self._latest: _Epoch | None = None

    def positions(self, step: int, rows: ArrayLike) -> NDArray[np.int64]:
        """Return the samples in `rows` of a step's batch."""
        return self.draws(step, rows) % self.stored

    def draws(self, step: int, rows: ArrayLike) -> NDArray[np.int64]:
        """Return those positions, plus `stored` for each earlier copy that the epoch has."""
        number, turn = divmod(step, self.steps_per_epoch)
        epoch = self._epoch(number)
        lanes = epoch.lanes[np.asarray(rows)]
        first = turn - turn % WINDOW
        window = np.arange(first, min(first + WINDOW, self.steps_per_epoch))
        shuffled = np.argsort(
            mix(self.seed, _WINDOW, number, lanes[:, None], window), kind="stable"
        )
        along = window[shuffled[:, turn - first]]
        return self._drawn(epoch, lanes * self.steps_per_epoch + along)

    def substitutes(self, step: int, row: int, limit: int) -> list[int]:
        """Return stand-ins for a corrupt sample, in the order in which to try them.

        They are the row's own samples at other steps, then its share of the remainder, so none
        is in this batch, and no two rows have one in common.
        """
        number, turn = divmod(step, self.steps_per_epoch)
        ahead = range(1, min(limit + 1, self.steps_per_epoch))
        steps = [step - turn + (turn + n) % self.steps_per_epoch for n in ahead]
        found = [int(self.positions(other, [row])[0]) for other in steps]
        if (spare := self.batch * self.steps_per_epoch + row) < self.samples:
            found.append(int(self._drawn(self._epoch(number), np.array([spare]))[0]) % self.stored)
        return found[:limit]

    def last_resorts(self, step: int, row: int, limit: int) -> Iterator[int]:
        """Give stand-ins from the next rows' lanes, since damage often covers a stretch of one."""
        if self.steps_per_epoch > 1:
            turn = step % self.steps_per_epoch
            before = step - turn + (turn - 1) % self.steps_per_epoch
            yield from self.positions(before, (row + 1 + np.arange(limit)) % self.batch).tolist()

    def view_seed(self, step: int, draw: int) -> int:
        return int(mix(self.seed, _VIEWS, step // self.steps_per_epoch, draw)[0])

    def _stretches(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if not self.repeats:
            return np.cumsum(self.sizes) - self.sizes, self.sizes
        return stretches(self.sizes, self.repeats, epoch, partial(self._permutation, _RING))

    def _drawn(self, epoch: _Epoch, places: NDArray[np.int64]) -> NDArray[np.int64]:
        places = (places + epoch.rotation) % self.samples
        slot = np.searchsorted(epoch.starts, places, side="right") - 1
        return epoch.firsts[slot] + places - epoch.starts[slot]

    def _epoch(self, number: int) -> _Epoch:
        if self._latest is None or self._latest.number != number:
            firsts, sizes = self._stretches(number)
            shards = self._permutation(_SHARDS, number, len(sizes))
            firsts, sizes = firsts[shards], sizes[shards]
            rotation = int(mix(self.seed, _ROTATION, number)[0]) % self.samples
            lanes = self._permutation(_LANES, number, self.batch)
            self._latest = _Epoch(number, firsts, np.cumsum(sizes) - sizes, rotation, lanes)
        return self._latest

    def _permutation(self, purpose: int, epoch: int, size: int) -> NDArray[np.intp]:
        return np.argsort(mix(self.seed, purpose, epoch, np.arange(size)), kind="stable")
