"""Gradient accumulation in fp32. In bf16, a sum of 256 like terms no longer grows.

Stages 2 and 3 reduce each micro-batch's gradient, and DeepSpeed can add up the partitions in fp32.
Below them it cannot, or takes two launches for each parameter, so `GradientSum` does it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from outrigger.runtime.zero.config.placement import Placement
from outrigger.runtime.zero.partitions import in_buckets

SUMMED_ELEMENTS = 1 << 23

BF16_RANKS = 32
"""The most ranks that add up their gradients in bf16. A ring rounds the sum at each of them."""


def with_fp32_sums(placement: Placement) -> dict[str, Any]:
    """Return the config with the keys that make DeepSpeed's own sums fp32, where that matters."""
    config = placement.config
    if placement.accumulates_half and placement.stage > 1:
        config = config | {
            "data_types": config.get("data_types", {}) | {"grad_accum_dtype": "fp32"}
        }
    if placement.precision == "bf16" and placement.layout.ranks > BF16_RANKS:
        config = {"communication_data_type": "fp32"} | config
    return config


class GradientSum:
    """A rank's whole gradient. It is rounded once, to be reduced like a single micro-batch's."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._buckets = in_buckets({p: p.numel() for p in parameters}, SUMMED_ELEMENTS)
        self._sums: dict[int, Tensor] = {}

    def add(self, is_last: bool) -> None:
        """Take the parameters' gradients. After the last micro-batch, give them the sum instead."""
        for number, bucket in enumerate(self._buckets):
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
            flat = _flatten_dense_tensors(gradients)
            total = self._sums.pop(number).add_(flat) if number in self._sums else flat.float()
            if is_last:
                torch._foreach_copy_(gradients, _unflatten_dense_tensors(total, gradients))
            else:
                self._sums[number] = total
            for parameter, gradient in zip(bucket, gradients, strict=True):
                parameter.grad = gradient if is_last else None
