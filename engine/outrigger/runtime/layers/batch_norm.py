"""BatchNorm and SyncBN with fp32 statistics in every precision, on CPU and GPU alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.collectives import Scope
from outrigger_data.errors import UserError

Sync = Scope | Literal[False]
"""The ranks over which statistics are taken."""


class BatchNorm(nn.Module):
    """Stands in for a BatchNorm module, with the same tensors under the same names."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, original: _BatchNorm, sync: Sync) -> None:
        super().__init__()
        if original.momentum is None or not original.track_running_stats:
            raise UserError(f"the encoder's {original} keeps no moving statistics, as ours must")
        self.eps, self.momentum = original.eps, original.momentum
        self.is_frozen = getattr(original, "is_frozen", False)
        self.sync: Sync = False if self.is_frozen else sync
        if self.sync:  # as constants, for the compiler
            self._group, self._ranks = (
                collectives.group_name(self.sync),
                collectives.size(self.sync),
            )
        self.views = 1
        """The input holds so many views, one after the other, each with statistics of its own."""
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
        training = self.training and not self.is_frozen
        if self.recomputing:
            mean, var = mean.clone(), var.clone()
        elif training:
            self.num_batches_tracked.add_(self.views)
        shared = training, self.momentum, self.eps
        if training and torch.compiler.is_compiling():
            x = self._in_plain_operators(x, weight, bias)
        elif training and self.sync:
            x = _AcrossRanks.apply(x, weight, bias, mean, var, self)
        elif training and self.views > 1:
            views = x.chunk(self.views)
            x = torch.cat([F.batch_norm(view, mean, var, weight, bias, *shared) for view in views])
        else:
            x = F.batch_norm(x, mean, var, weight, bias, *shared)
        for child in self.children():
            x = child(x)
        return x

    def _in_plain_operators(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """For the compiler to fuse with the layers around it, and to differentiate."""
        views, wide = x.unflatten(0, (self.views, -1)).float(), (-1, *[1] * (x.ndim - 2))
        variances, means = torch.var_mean(views, [1, *range(3, views.ndim)], correction=0)
        count = views[0].numel() // x.shape[1]
        if self.sync:
            means, variances = _PooledStatistics.apply(means, variances, self._group, self._ranks)
            count *= self._ranks
        for mean, var in zip(means.detach(), variances.detach(), strict=True):
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * (count / (count - 1)), self.momentum)
        gains = (variances + self.eps).rsqrt() * (1 if weight is None else weight)
        y = (views - means.view(self.views, 1, *wide)) * gains.view(self.views, 1, *wide)
        return (y if bias is None else y + bias.view(wide)).flatten(0, 1).to(x.dtype)


def spans_ranks(module: nn.Module) -> bool:
    """Whether it holds a SyncBN layer, and so a collective."""
    return any(isinstance(layer, BatchNorm) and layer.sync for layer in module.modules())


def replace_norms(module: nn.Module, sync: Sync) -> None:
    """Every rank calls this with the same `sync`."""
    if sync:
        collectives.group(sync)  # all ranks make the groups together, even one that is alone
        # A rank that is alone on its host still runs the others' code, in the same order.
        spans = collectives.world_size() > (
            1 if sync == "job" else len(collectives.ranks_by_host())
        )
        sync = sync if spans else False
    ours = {one: BatchNorm(one, sync) for one in module.modules() if isinstance(one, _BatchNorm)}
    for name, layer in list(module.named_modules(remove_duplicate=False)):  # a layer may be shared
        if layer in ours:
            module.set_submodule(name, ours[layer])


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


class _PooledStatistics(torch.autograd.Function):
    """From each rank's means and variances, `(views, C)`, to those of all ranks.

    Its collectives have the shapes of `_AcrossRanks`', so a rank that cannot compile can join in.
    """

    @staticmethod
    def forward(
        ctx: Any, means: Tensor, variances: Tensor, group: str, ranks: int
    ) -> tuple[Tensor, Tensor]:
        own = torch.stack([means, variances], dim=1)
        gathered = collectives.traceable_all_gather(own, group, ranks)
        between, pooled = torch.var_mean(gathered[:, :, 0], dim=0, correction=0)
        ctx.save_for_backward(means - pooled)
        ctx.group, ctx.ranks = group, ranks
        return pooled, gathered[:, :, 1].mean(dim=0) + between

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        totals = collectives.traceable_all_sum(torch.stack(upstream, dim=1), ctx.group)
        to_means, to_variances = (totals / ctx.ranks).unbind(1)
        return to_means + 2 * ctx.saved_tensors[0] * to_variances, to_variances, None, None


class _AcrossRanks(torch.autograd.Function):
    """One collective each way, for all views. Every rank has the same number of rows.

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
        norm: BatchNorm,
    ) -> Tensor:
        ctx.eps, ctx.sync, views = norm.eps, norm.sync, x.chunk(norm.views)
        # The fp32 scratch tensors make the kernel return fp32 statistics for half-precision input.
        one, other = scratch = running_mean.new_zeros(2, len(running_mean))
        local = [t for v in views for t in torch.batch_norm_update_stats(v, one, other, 0.0)]
        # Means and variances are combined, since sums of squares cancel badly.
        gathered = collectives.all_gather(torch.stack(local), ctx.sync)  # (ranks, 2·views, C)
        between, means = torch.var_mean(gathered[:, 0::2], dim=0, correction=0)
        variances = gathered[:, 1::2].mean(dim=0) + between
        ctx.ranks, ctx.count = len(gathered), views[0].numel() // x.shape[1] * len(gathered)
        ctx.save_for_backward(x, weight, means, variances)

        y, unused = torch.empty_like(x), (scratch.new_empty(0), scratch.new_empty(0))
        for view, out, mean, var in zip(views, y.chunk(len(views)), means, variances, strict=True):
            running_mean.lerp_(mean, norm.momentum)
            running_var.lerp_(var * (ctx.count / (ctx.count - 1)), norm.momentum)
            torch.native_batch_norm(
                view, weight, bias, mean, var, False, 0.0, ctx.eps, out=(out, *unused)
            )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, means, variances = ctx.saved_tensors
        gain = torch.ones_like(means[0]) if weight is None else weight
        backward = _backward_on_cpu if x.is_cpu else _backward_on_gpu
        # dweight and dbias stay local: DeepSpeed averages them with the other gradients.
        dx, dweight, dbias = backward(ctx, dy, x, gain, means, variances)
        wanted = ctx.needs_input_grad
        return dx, dweight if wanted[1] else None, dbias if wanted[2] else None, *[None] * 3


def _backward_on_gpu(
    ctx: Any, dy: Tensor, x: Tensor, gain: Tensor, means: Tensor, variances: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """With the two kernels of PyTorch's SyncBatchNorm, which a CPU lacks."""
    # They take their fast form only if both are channels-last, and pooling's gradient is not.
    is_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    xs, dys = (t.contiguous(memory_format=layout).chunk(len(means)) for t in (x, dy))
    views = list(zip(dys, xs, means, (variances + ctx.eps).rsqrt(), strict=True))
    sums = [torch.batch_norm_backward_reduce(*view, gain, True, True, True) for view in views]
    # (views, 2, C): Σ dy and Σ dy·(x − mean), over all ranks.
    local = torch.stack([t for view in sums for t in view[:2]]).unflatten(0, (-1, 2))
    totals, ranks = collectives.all_sum(local, ctx.sync), ctx.ranks
    counts = torch.full((ranks,), ctx.count // ranks, dtype=torch.int32, device=x.device)
    dxs = [
        torch.batch_norm_backward_elemt(*view, gain, sum_dy, sum_dy_xmu, counts)
        for view, (sum_dy, sum_dy_xmu) in zip(views, totals, strict=True)
    ]
    own = torch.stack([t for view in sums for t in view[2:]]).unflatten(0, (-1, 2))
    dweight, dbias = own.sum(dim=0)
    return torch.cat(dxs) if len(dxs) > 1 else dxs[0], dweight, dbias


def _backward_on_cpu(
    ctx: Any, dy: Tensor, x: Tensor, gain: Tensor, means: Tensor, variances: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    invstds, dx = (variances + ctx.eps).rsqrt(), torch.empty_like(x)
    xs, dys, dxs = (tensor.chunk(len(means)) for tensor in (x, dy, dx))
    # With the statistics held fixed: dx = dy·gain·invstd, dweight = Σ dy·x̂, dbias = Σ dy.
    fixed = [
        torch.ops.aten.native_batch_norm_backward(
            dys[v], xs[v], gain, mean, var, mean, invstds[v], False, ctx.eps, [True] * 3
        )
        for v, (mean, var) in enumerate(zip(means, variances, strict=True))
    ]
    local = torch.stack([t for _, *sums in fixed for t in sums]).unflatten(0, (-1, 2))
    dweight, dbias = local.sum(dim=0)
    # Through the statistics, dx also gets −gain·invstd·(x̂·mean(dy·x̂) + mean(dy)), with the
    # means over all ranks. That is one more affine map of x̂.
    maps = collectives.all_sum(local, ctx.sync) * (-gain * invstds / ctx.count)[:, None]
    for v, (slope, offset) in enumerate(maps):
        rest = F.batch_norm(xs[v], means[v], variances[v], slope, offset, False, 0.0, ctx.eps)
        torch.add(fixed[v][0], rest, out=dxs[v])
    return dx, dweight, dbias
