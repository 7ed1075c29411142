"""Methods whose loss compares the student's embeddings, the queries, with the teacher's keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outrigger.methods.base import Losses, Method, S
from outrigger.methods.step import MicroBatch, Step


class ContrastiveMethod(Method[S]):
    """A subclass gives `loss`. The keys are all-gathered, so negatives span the effective batch.

    Plug-ins know it as `Method`, and those of another shape override `student_losses` instead.
    """

    def loss(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor | Mapping[str, Tensor]:
        """Return the mean loss of `queries`, `(rows, views, dim)`, or its terms by name.

        `keys` is `(batch, views, dim)` for the whole effective batch, and `keys[rows]` are the
        keys of the queries' own samples. Both are fp32 unit vectors.
        """
        raise NotImplementedError("a method defines loss or student_losses")

    def score(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        """Return how well the student does, for the log. The arguments are those of `loss`.

        By default: the share of first views whose nearest second-view key is their own.
        """
        return share_nearest_own(queries[:, 0], keys[:, 1], rows)

    def teacher_targets(self, outputs: list[Any], step: Step) -> Any:
        return step.gather(outputs)

    def student_losses(self, output: Any, targets: Any, micro: MicroBatch) -> Losses:
        loss = self.loss(output, targets, micro.rows)
        return Losses(loss, output, self.score(output.detach(), targets, micro.rows), targets)

    def allows_micro_batch(self, size: int) -> bool:
        sees_rows_apart = type(self).student_losses is ContrastiveMethod.student_losses
        return sees_rows_apart or super().allows_micro_batch(size)


def share_nearest_own(queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
    """Return the share of `queries`, `(rows, dim)`, nearest their own of `keys`, `(batch, dim)`."""
    nearest = (queries @ keys.T).argmax(dim=1)
    return (nearest == torch.arange(rows.start, rows.stop, device=keys.device)).float().mean()
