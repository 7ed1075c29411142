"""The Linear of ZeRO-3, which keeps the parameter for the backward pass and no view of it.

A view would hold on to the gathered memory. DeepSpeed puts such a function in place of
`F.linear`, but PyTorch 2.11 cannot compile that one.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

_stock_linear = torch._C._nn.linear


def replace_deepspeeds_linear() -> None:
    module = importlib.import_module("deepspeed.runtime.zero.partition_parameters")
    vars(module)["zero3_linear_wrap"] = _linear


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not torch.is_grad_enabled() or weight.ndim != 2 or weight.dtype != input.dtype:
        return _stock_linear(input, weight, bias)
    rows = _Linear.apply(input.reshape(-1, weight.shape[1]), weight, bias)
    return rows.view(*input.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _stock_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        upstream = upstream.to(rows.dtype)  # which an encoder's own autocast may have changed
        return (
            upstream @ weight if wanted[0] else None,
            upstream.T @ rows if wanted[1] else None,
            upstream.sum(dim=0) if wanted[2] else None,
        )
