"""The KoLeo regulariser, which pushes each embedding away from its nearest neighbour."""

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.methods.step import MicroBatch
from outrigger.runtime.compiler import compiled


def koleo(features: Tensor, micro: MicroBatch, group: int) -> Tensor:
    """Return the sum over the views of `features`, `(rows, views, dim)`, of the mean loss.

    A neighbour is sought among `group` consecutive rows of the micro-batch, on whichever ranks.
    Rows that are left over join the last group.
    """
    points, group = F.normalize(features.float(), dim=2, eps=1e-8), min(group, micro.size)
    others, own = points, slice(0, len(points))
    if len(points) % group:
        others, own = micro.gather(points), micro.own
    with torch.no_grad():
        numbers = torch.arange(len(others), device=points.device)
        groups = (numbers // group).clamp(max=len(others) // group - 1)
        apart = (groups[own, None] != groups) | (numbers[own, None] == numbers)
        # A young network's points all but coincide, and only centred can fp32 tell them apart.
        centred = (others - others.mean(dim=0)).transpose(0, 1)
        gaps = centred.square().sum(dim=2)[:, None] - 2 * centred[:, own] @ centred.mT
        nearest = gaps.masked_fill(apart, torch.inf).argmin(dim=2).T
    return _mean_loss(points, others, nearest)


@compiled
def _mean_loss(points: Tensor, others: Tensor, nearest: Tensor) -> Tensor:
    neighbours = others.gather(0, nearest[:, :, None].expand_as(points))
    return -((points - neighbours).norm(dim=2) + 1e-8).log().mean(dim=0).sum()
