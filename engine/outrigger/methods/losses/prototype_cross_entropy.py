"""Cross-entropy between softmaxes over prototypes, a block of tokens at a time.

The logits of all tokens would take gigabytes. Centring and Sinkhorn both come down to a bias on
each prototype, so the targets can be made again from the teacher's bottleneck vectors.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrigger.methods.losses.block_sizes import device_kind
from outrigger.models.backbone import concatenated
from outrigger.runtime.compiler import compiled
from outrigger.runtime.layers.cpu_layers import is_native

BLOCK_BYTES = {"cpu": 1 << 25, "gpu": 1 << 28}
"""Of the logits from one matrix product."""
PIECE = {"cpu": 1 << 19, "gpu": 1 << 24}
"""Eager code widens so many to fp32 at once: what a CPU's cache holds, or a GPU is busy with."""
SINKHORN_ROUNDS = 3
FP16_ROOM = 2.0**14


class Targets(NamedTuple):
    """The teacher's softmax is that of `vectors @ prototypes.T / temperature + bias`."""

    prototypes: Tensor
    temperature: float
    bias: Tensor


@torch.no_grad()
def sinkhorn(
    vectors: Tensor, prototypes: Tensor, temperature: float, over_ranks: Callable[[Tensor], Tensor]
) -> Targets:
    """Return targets that use all prototypes alike. `vectors` are this rank's, `(tokens, dim)`."""
    prototypes = _for_products(prototypes)
    blocks = _blocks(
        (vectors / temperature).to(prototypes.dtype), _block_count(vectors, prototypes)
    )
    totals = vectors.new_zeros(len(prototypes), dtype=torch.float64)  # fp32's exp would overflow
    for block in blocks:
        totals = _add_exponentials(block @ prototypes.T, totals)
    bias = -over_ranks(totals).log().float()
    for _ in range(SINKHORN_ROUNDS - 1):
        totals = torch.zeros_like(bias)
        for block in blocks:
            totals = _add_softmaxes(block @ prototypes.T, bias, totals)
        bias = bias - over_ranks(totals).log()
    return Targets(prototypes, temperature, bias)


@partial(compiled, varying=(0,))
def _add_exponentials(logits: Tensor, totals: Tensor) -> Tensor:
    for (piece,) in _pieces(logits):
        totals = totals + piece.float().logsumexp(dim=0).double().exp()
    return totals


@partial(compiled, varying=(0,))
def _add_softmaxes(logits: Tensor, bias: Tensor, totals: Tensor) -> Tensor:
    for (piece,) in _pieces(logits):
        totals = totals + (piece + bias).softmax(dim=1).sum(dim=0)
    return totals


def prototype_cross_entropy(
    student: Tensor,
    prototypes: Tensor,
    temperature: float,
    teacher: Tensor,
    targets: Targets,
    weights: Tensor,
    mixes: Tensor | None = None,
) -> Tensor:
    """Return the sum of each student token's cross-entropy, times its `weights`, `(items, S)`.

    `student` is `(items, S, dim)` and `teacher` is `(items, T, dim)`, both fp32. A token's target
    is the mix of its item's T that `mixes`, `(S, T)`, gives; without it, that of its own place.
    Products are taken in the prototypes' precision, and softmaxes in fp32.
    """
    return _CrossEntropy.apply(student, prototypes, temperature, teacher, targets, weights, mixes)


class _CrossEntropy(torch.autograd.Function):
    """The gradient is found in the forward pass, while each block's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        student: Tensor,
        prototypes: Tensor,
        temperature: float,
        teacher: Tensor,
        targets: Targets,
        weights: Tensor,
        mixes: Tensor | None,
    ) -> Tensor:
        ctx.dtype, prototypes = prototypes.dtype, _for_products(prototypes)
        theirs, dtype = _for_products(targets.prototypes), prototypes.dtype
        weighted, gain = student * weights[:, :, None], student.new_ones(())
        if dtype != torch.float32 and len(student):
            # No loss scale has been applied yet, so the products are kept in fp16's range by hand.
            gain = FP16_ROOM / weighted.abs().sum(dim=(0, 1)).max().clamp(min=1e-20)
        operands = student / temperature, teacher / targets.temperature, weighted * gain
        count = _block_count(student, prototypes)
        losses, to_student = [weights[:0]], [student[:0].to(dtype)]
        to_prototypes = torch.zeros_like(prototypes, dtype=torch.float32)
        for own, wanted, right in zip(
            *(_blocks(x.to(dtype), count) for x in operands), strict=True
        ):
            loss, errors = _errors(own @ prototypes.T, wanted @ theirs.T, targets.bias, mixes)
            losses.append(loss)
            to_student.append(errors @ prototypes)
            _add_product(to_prototypes, errors.flatten(0, 1).T, right.flatten(0, 1))
            del errors  # before the next block's logits
        ctx.save_for_backward(torch.cat(to_student) * weights[:, :, None], to_prototypes)
        ctx.temperature, ctx.gain = temperature, gain
        return (torch.cat(losses) * weights).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (to_student, to_prototypes), factor = ctx.saved_tensors, upstream / ctx.temperature
        to_prototypes = to_prototypes.mul_(factor / ctx.gain).to(ctx.dtype)
        return to_student * factor, to_prototypes, *[None] * 5


@partial(compiled, varying=(0, 1))
def _errors(
    logits: Tensor, teacher_logits: Tensor, bias: Tensor, mixes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and its logits' gradient: the softmax less its target."""
    losses, errors = [], torch.empty_like(logits)
    for own, theirs, error in _pieces(logits, teacher_logits, errors):
        wanted = (theirs + bias).softmax(dim=2)
        if mixes is not None:
            wanted = _mixed(wanted, mixes)
        logs = own.log_softmax(dim=2, dtype=torch.float32)
        losses.append(-(wanted * logs).sum(dim=2))
        error.copy_(logs.exp_().sub_(wanted))
    return concatenated(losses), errors


def _mixed(softmaxes: Tensor, mixes: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a matrix product would cut the kernel in two
        return sum(mixes[:, n, None] * softmaxes[:, n, None] for n in range(mixes.shape[1]))  # type: ignore[return-value]
    return mixes @ softmaxes


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for part, own in _pieces(total, left):
        part.add_(own @ right)


def _for_products(prototypes: Tensor) -> Tensor:
    is_emulated = prototypes.is_cpu and not is_native(prototypes.dtype)
    return prototypes.float() if is_emulated else prototypes


def _block_count(vectors: Tensor, prototypes: Tensor) -> int:
    size = vectors.shape[:-1].numel() * len(prototypes) * prototypes.itemsize
    return min(len(vectors), -(-size // BLOCK_BYTES[device_kind(vectors)]))


def _blocks(vectors: Tensor, count: int) -> tuple[Tensor, ...]:
    """Of nearly one size, since a last block of one row would be compiled anew."""
    return vectors.tensor_split(count) if count else ()


def _pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Compiled code takes them whole: it keeps no widened copy."""
    if torch.compiler.is_compiling():
        return [tensors]
    rows = max(1, PIECE[device_kind(tensors[0])] // tensors[0].shape[1:].numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
