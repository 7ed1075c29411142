"""How a step's batch is divided into micro-batches and among the ranks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BatchLayout:
    """Micro-batch j is rows j·b to (j+1)·b of the batch, divided among the ranks in order."""

    per_rank: int
    micro_batches: int
    ranks: int

    @property
    def effective(self) -> int:
        return self.per_rank * self.ranks * self.micro_batches

    def rows(self, rank: int) -> list[slice]:
        """Return a rank's rows of the step's batch, one slice for each micro-batch."""
        starts = [(j * self.ranks + rank) * self.per_rank for j in range(self.micro_batches)]
        return [slice(start, start + self.per_rank) for start in starts]

    def in_batch_order(self, gathered: "Tensor") -> "Tensor":
        """Rearrange `(ranks, a rank's rows, ...)` as `(effective batch, ...)`."""
        return gathered.unflatten(1, (self.micro_batches, -1)).transpose(0, 1).flatten(0, 2)
