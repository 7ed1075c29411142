"""The peak memory of the losses that are computed in blocks, forward and backward, on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.support.allocator import peak_allocated
from outrigger.methods.losses.prototype_cross_entropy import prototype_cross_entropy, sinkhorn
from outrigger.methods.losses.queue_cross_entropy import queue_cross_entropy


def unit_vectors(dim: int, *counts: int) -> list[Tensor]:
    return [F.normalize(torch.randn(count, dim)) for count in counts]


def dinov2(tokens: int = 5500, prototypes: int = 65_536) -> str:
    student, teacher, ours, theirs = unit_vectors(256, tokens, tokens, prototypes, prototypes)

    def step() -> None:
        targets = sinkhorn(teacher, theirs, 0.04, lambda sums: sums)
        arguments = 0.1, teacher[:, None], targets, teacher.new_ones(tokens, 1)
        rows = student.requires_grad_()[:, None]
        prototype_cross_entropy(rows, ours.requires_grad_(), *arguments).backward()

    peak = peak_allocated(step) - ours.nbytes
    return f"DINOv2: {peak / 1e6:.0f} MB beyond the prototypes and their gradient"


def seed(rows: int = 1536, length: int = 65_536) -> str:
    student, teacher, queue = unit_vectors(128, rows, rows, length)
    student.requires_grad_()

    def logits(x: Tensor) -> Tensor:
        return torch.cat([(x * teacher).sum(dim=1, keepdim=True), x @ queue.T], dim=1)

    def whole() -> None:
        target = (logits(teacher) / 1e-4).softmax(dim=1)
        F.cross_entropy(logits(student) / 0.2, target).backward()

    def in_blocks() -> None:
        queue_cross_entropy(student, teacher, queue, 0.2, 1e-4).backward()

    ours, theirs = peak_allocated(in_blocks), peak_allocated(whole)
    return f"SEED: {ours / 1e6:.1f} MB in blocks, and {theirs / 1e6:,.0f} MB with whole matrices"


if __name__ == "__main__":
    print(dinov2(), seed(), sep="\n")
