"""Oversampling and subsampling the data sets of a mix, by `--data-repeats`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Repeat:
    """How often an epoch holds the samples of some consecutive shards."""

    shards: int
    times: float

    def count(self, samples: int) -> int:
        return round(self.times * samples)


def stretches(
    sizes: Numbers, repeats: Sequence[Repeat], epoch: int, ring: Callable[[int, int], Numbers]
) -> tuple[Numbers, Numbers]:
    """Return the first *draw* and the length of each stretch, which lies within one shard.

    A draw is a sample's position, plus the number of stored samples for each earlier copy of it.
    A fraction is a window that moves on each epoch, round the set's shards in the fixed order
    `ring(set, shards)`. So it comes back to a sample only when it has had all of the others.
    """
    starts, stored = np.cumsum(sizes) - sizes, int(sizes.sum())
    firsts, lengths, first_shard = [], [], 0
    for number, repeat in enumerate(repeats):
        own = np.arange(first_shard, first_shard := first_shard + repeat.shards)
        samples = int(sizes[own].sum())
        copies, rest = divmod(repeat.count(samples), samples)
        firsts.append((starts[own] + stored * np.arange(copies)[:, None]).ravel())
        lengths.append(np.tile(sizes[own], copies))
        own = own[ring(number, len(own))]
        begins, window = np.cumsum(sizes[own]) - sizes[own], epoch * rest % samples
        for low in (window, window - samples):  # it may pass the ring's end
            inside = [np.clip(edge - begins, 0, sizes[own]) for edge in (low, low + rest)]
            firsts.append(starts[own] + inside[0] + stored * copies)
            lengths.append(inside[1] - inside[0])
    length = np.concatenate(lengths)
    return np.concatenate(firsts)[length > 0], length[length > 0]
