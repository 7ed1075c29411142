"""Detecting gradient overflow without a kernel launch or a host wait for each tensor.

Below stage 3, DeepSpeed asks each gradient in turn. It then takes their norm, and skips the step
if that is not finite, which tells the same.
"""

from typing import Any

import torch
from torch import Tensor

from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.config.placement import Placement
from outrigger.runtime.zero.optimizers import squared_norms


def wait_once_for_overflow(zero: Any, placement: Placement) -> None:
    """`zero` is DeepSpeed's wrapper around the optimizer."""
    if placement.stage == 0 and placement.precision != "fp32":
        zero.overflow_checker.check = lambda: False
    elif placement.stage in (1, 2) and not placement.offloads:
        zero.check_overflow = lambda partition_gradients: None
        zero.get_grad_norm_direct = _norm_over_ranks
    elif placement.stage in (1, 2):
        zero.update_offload_overflow_tracker = lambda gradient: None
        add_up = zero.complete_grad_norm_calculation_for_cpu_offload

        def add_up_on_the_host(parameters: list[Any]) -> Any:
            if norms := zero.norm_for_param_grads:
                norms.update(zip(list(norms), torch.stack(list(norms.values())).cpu(), strict=True))
            return add_up(parameters)

        zero.complete_grad_norm_calculation_for_cpu_offload = add_up_on_the_host


def _norm_over_ranks(gradients: list[Tensor], *_: object, **__: object) -> Tensor:
    return collectives.all_sum(squared_norms(list(gradients)).sum()).sqrt()
