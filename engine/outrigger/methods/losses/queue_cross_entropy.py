"""A cross-entropy over a queue, computed without a full matrix of similarities."""

from typing import Any

import torch
from torch import Tensor

from outrigger.methods.losses.block_sizes import device_kind
from outrigger.runtime.compiler import compiled

# Elements in a block of similarities. A CPU is fastest while the block stays in its cache, a GPU
# with few launches.
BLOCK = {"cpu": 1 << 19, "gpu": 1 << 24}

# exp() of anything lower is a denormal or zero, which CPUs compute many times more slowly. Beside
# the largest term, which is 1, such a term is lost to rounding either way.
LOWEST_EXPONENT = -60.0


def queue_cross_entropy(
    student: Tensor, teacher: Tensor, queue: Tensor, temp: float, teacher_temp: float
) -> Tensor:
    """Return the mean cross-entropy of the student's softmax against the teacher's.

    `student` and `teacher` are `(rows, dim)` and `queue` is `(entries, dim)`, all fp32. The
    candidates of a row are its own teacher embedding, then the queue.

    With p the teacher's softmax, a row's loss is logsumexp(s·c / T) − s·(Σ p c) / T, and its
    gradient is (Σ q c − Σ p c) / T, with q the student's softmax. So all that is needed of
    either softmax is its normaliser and its mean candidate.
    """
    return _QueueCrossEntropy.apply(student, teacher, queue, temp, teacher_temp)


class _QueueCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, queue: Tensor, temp: float, teacher_temp: float
    ) -> Tensor:
        _, target = _softmax_summary(teacher / teacher_temp, teacher, queue)
        log_sum, mean = _softmax_summary(student / temp, teacher, queue)
        ctx.save_for_backward((mean - target) / (temp * len(student)))
        return (log_sum - (student * target).sum(dim=1) / temp).mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream * ctx.saved_tensors[0], None, None, None, None


def _softmax_summary(scaled: Tensor, own: Tensor, queue: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's logsumexp, `(rows,)`, and softmax-weighted candidate, `(rows, dim)`.

    The queue is met block by block; the running sums are rescaled whenever the maximum rises.
    """
    top = (scaled * own).sum(dim=1, keepdim=True)
    total, weighted = torch.ones_like(top), own
    for entries in queue.split(max(1, BLOCK[device_kind(queue)] // len(scaled))):
        top, total, weighted = _add_block(scaled, entries, top, total, weighted)
    return (top + total.log()).squeeze(1), weighted / total


@compiled
def _add_block(
    scaled: Tensor, entries: Tensor, top: Tensor, total: Tensor, weighted: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    logits = scaled @ entries.T
    new_top = torch.maximum(top, logits.amax(dim=1, keepdim=True))
    weights = logits.sub_(new_top).clamp_(min=LOWEST_EXPONENT).exp_()
    shrink = (top - new_top).exp_()
    total = total * shrink + weights.sum(dim=1, keepdim=True)
    return new_top, total, torch.addmm(weighted * shrink, weights, entries)
