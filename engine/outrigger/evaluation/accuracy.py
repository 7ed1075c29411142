"""Top-1 and top-5 accuracy from class scores."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Accuracy:
    top1: float
    """In percent, like `top5`."""
    top5: float
    samples: int

    @classmethod
    def of(cls, hits: Tensor, samples: int) -> "Accuracy":
        top1, top5 = (100 * count / samples for count in hits.tolist())
        return cls(top1, top5, samples)


def count_hits(scores: Tensor, labels: Tensor) -> Tensor:
    """Count the rows of `(n, classes)` scores whose label is first, and in the first five: `(2,)`.

    Of equal scores the lower class goes first. A score that is not finite is never a hit.
    """
    own = scores.gather(1, labels[:, None])
    lower = torch.arange(scores.shape[1], device=scores.device) < labels[:, None]
    ahead = torch.where(lower, scores >= own, scores > own).sum(1)
    return torch.stack([((ahead < top) & own[:, 0].isfinite()).sum() for top in (1, 5)]).cpu()
