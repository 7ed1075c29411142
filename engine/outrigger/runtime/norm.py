"""BatchNorm with fp32 statistics in every precision, taken over all ranks on CPU and GPU alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from outrigger.runtime import collectives
from outrigger_data.errors import UserError


class BatchNorm(nn.Module):
    """Stands in for a BatchNorm module, with the same tensors under the same names."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, original: _BatchNorm, across_ranks: bool) -> None:
        super().__init__()
        if original.momentum is None or not original.track_running_stats:
            raise UserError(f"the encoder's {original} keeps no moving statistics, as ours must")
        self.eps, self.momentum = original.eps, original.momentum
        self.across_ranks = across_ranks
        self.recomputing = False
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            self.register_buffer(name, getattr(original, name))
        # timm's BatchNormAct2d goes on to its `drop` and `act`.
        for name, child in original.named_children():
            self.add_module(name, child)
        self.train(original.training)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (p if p is None else p.float() for p in (self.weight, self.bias))
        mean, var = self.running_mean, self.running_var
        if self.recomputing:
            mean, var = mean.clone(), var.clone()
        elif self.training:
            self.num_batches_tracked.add_(1)
        if self.training and self.across_ranks:
            x = _AcrossRanks.apply(x, weight, bias, mean, var, self.momentum, self.eps)
        else:
            x = F.batch_norm(x, mean, var, weight, bias, self.training, self.momentum, self.eps)
        for child in self.children():
            x = child(x)
        return x


def replace_norms(module: nn.Module, across_ranks: bool) -> None:
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, BatchNorm(child, across_ranks and collectives.world_size() > 1))
        else:
            replace_norms(child, across_ranks)


@contextmanager
def recomputing(norms: list[BatchNorm]) -> Iterator[None]:
    """Within this, forward passes leave the running statistics alone."""
    for norm in norms:
        norm.__dict__["recomputing"] = True  # past nn.Module's slow __setattr__
    try:
        yield
    finally:
        for norm in norms:
            norm.__dict__["recomputing"] = False


class _AcrossRanks(torch.autograd.Function):
    """One collective each way. Every rank has the same number of rows.

    The passes over the activations are PyTorch's own fused kernels, run as if in evaluation,
    with the statistics of the whole batch.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_var: Tensor,
        momentum: float,
        eps: float,
    ) -> Tensor:
        # The fp32 scratch tensors make the kernel return fp32 statistics for half-precision input.
        scratch = running_mean.new_zeros(2, len(running_mean))
        local = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
        # Means and variances are combined, since sums of squares cancel badly.
        means, variances = collectives.all_gather(torch.stack(local)).unbind(1)
        between, mean = torch.var_mean(means, dim=0, correction=0)
        var = variances.mean(dim=0) + between

        ctx.eps, ctx.count = eps, x.numel() // x.shape[1] * len(means)
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * (ctx.count / (ctx.count - 1)), momentum)
        ctx.save_for_backward(x, weight, mean, var)
        return F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        gain = torch.ones_like(mean) if weight is None else weight
        invstd = (var + ctx.eps).rsqrt()
        # With the statistics held fixed: dx = dy·gain·invstd, dweight = Σ dy·x̂, dbias = Σ dy.
        dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(
            dy, x, gain, mean, var, mean, invstd, False, ctx.eps, [True, True, True]
        )
        # Through the statistics, dx also gets −gain·invstd·(x̂·mean(dy·x̂) + mean(dy)), with the
        # means over all ranks. That is one more affine map of x̂.
        sums = collectives.all_sum(torch.stack([dweight, dbias]))
        slope, offset = sums * (-gain * invstd / ctx.count)
        dx += F.batch_norm(x, mean, var, slope, offset, False, 0.0, ctx.eps)
        # dweight and dbias stay local: DeepSpeed averages them with the other gradients.
        wanted = ctx.needs_input_grad
        return dx, dweight if wanted[1] else None, dbias if wanted[2] else None, *[None] * 4
