"""Stochastic depth (drop-path) for packed tokens.

The draws are made outside the blocks, so a block is the same function eager, compiled and
recomputed, whatever its rate.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outrigger.models.backbone import concatenated

Shapes = tuple[tuple[int, int], ...]
"""For each size of crop among the packed tokens: how many crops, and the tokens of each."""


class Drop(NamedTuple):
    """What one residual branch drops."""

    gain: Tensor
    """`(tokens, 1)`: the factor of the branch's output, which is 0 for a dropped crop."""
    shapes: Shapes
    """Of the tokens that the branch computes."""
    kept: Tensor | None = None
    """Those tokens, unless it computes all."""
    slots: Tensor | None = None
    """Each token's place among them, and any place for a dropped one."""

    def take(self, x: Tensor) -> Tensor:
        """Return the branch's input."""
        if self.kept is None:
            return x
        return _Select.apply(x, self.kept, None, self.slots, self.gain.sign())

    def add(self, x: Tensor, branch: Tensor) -> Tensor:
        """Return `x` plus the branch's output."""
        if self.kept is None:
            return x + branch * self.gain
        return x + _Select.apply(branch, self.slots, self.gain, self.kept, self.gain[self.kept])


def drop_a_share(rate: float, branches: int, shapes: Shapes, device: torch.device) -> list[Drop]:
    """DINOv2's form: each branch skips the work of the same number of crops of each size."""
    gains, kept, slots, own_shapes, start, own_start = [], [], [], [], 0, 0
    for crops, length in shapes:
        count, within = max(1, round(crops * (1 - rate))), torch.arange(length, device=device)
        order = torch.rand(branches, crops, device=device).argsort(dim=1)
        places = order.argsort(dim=1)[:, :, None]
        gains.append(((places < count) * (crops / count)).expand(-1, -1, length).flatten(1))
        kept.append((order[:, :count, None] * length + start + within).flatten(1))
        slots.append((places.clamp(max=count - 1) * length + own_start + within).flatten(1))
        own_shapes.append((count, length))
        start, own_start = start + crops * length, own_start + count * length
    by_branch = zip(*(concatenated(parts, dim=1) for parts in (gains, kept, slots)), strict=True)
    return [Drop(gain[:, None], tuple(own_shapes), *indices) for gain, *indices in by_branch]


def drop_by_chance(layer: nn.Module, shapes: Shapes, x: Tensor) -> Drop | None:
    """timm's form: its `DropPath` decides for each crop, and the branch computes all of them."""
    if not layer.training or getattr(layer, "drop_prob", 0.0) == 0:
        return None
    gains = [layer(x.new_ones(crops, 1)).expand(-1, length).flatten() for crops, length in shapes]
    return Drop(concatenated(gains)[:, None], shapes)


class _Select(torch.autograd.Function):
    """Rows of `x`, times a gain. None counts twice, so the gradient is a selection too.

    Autograd would scatter it with atomic additions, which no other kernel fuses with.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rows: Tensor, gain: Tensor | None, back: Tensor, back_gain: Tensor
    ) -> Tensor:
        ctx.save_for_backward(back, back_gain)
        chosen = x.index_select(0, rows)
        return chosen if gain is None else _scaled(chosen, gain)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        back, back_gain = ctx.saved_tensors
        return _scaled(upstream.index_select(0, back), back_gain), None, None, None, None


def _scaled(rows: Tensor, gain: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return rows.mul_(gain)
    # PyTorch 2.11 drops the gradient of a Function whose last operator returns its own input.
    return (rows * gain).to(rows.dtype, copy=True)
