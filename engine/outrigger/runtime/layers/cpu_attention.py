"""Attention's backward pass in bf16 on a CPU, where PyTorch's fused one is up to 5 times slower."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 1 << 20
"""Attention weights that are held at once, so that they stay in the cache."""


def attention(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
    is_ours = query.dtype == torch.bfloat16 and query.requires_grad and not dropout_p
    if is_ours and not torch.compiler.is_compiling():
        return _Attention.apply(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout_p)


class _Attention(torch.autograd.Function):
    """Without a mask or dropout. The weights are made again, for a few images at a time."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        return F.scaled_dot_product_attention(query, key, value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        inputs = query, key, _ = ctx.saved_tensors
        gradients = tuple(torch.empty(t.shape, dtype=t.dtype) for t in inputs)
        images = max(1, BLOCK // (query.shape[1:-1].numel() * key.shape[-2]))
        scale = query.shape[-1] ** -0.5
        for pieces in zip(*(t.split(images) for t in (*inputs, upstream, *gradients)), strict=True):
            q, k, v, dy = (piece.contiguous() for piece in pieces[:4])
            dq, dk, dv = pieces[4:]
            # Rounded to bf16, large scores would lose their differences. A softmax ignores this.
            k = k.sub(k.mean(dim=-2, keepdim=True)).mul_(scale)
            weights = (q @ k.mT).softmax(dim=-1)
            scores = torch._softmax_backward_data(dy @ v.mT, weights, -1, weights.dtype)
            torch.matmul(weights.mT, dy, out=dv)
            torch.matmul(scores, k, out=dq)
            torch.matmul(scores.mT, q, out=dk).mul_(scale)
        return gradients
