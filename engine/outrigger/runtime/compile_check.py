"""A forward and backward pass that leaves no trace, to compare compiled code with eager code."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from outrigger.runtime.distributed import collectives

TOLERANCES = {torch.float16: 0.1, torch.bfloat16: 0.25}
FP32_TOLERANCE = 0.02
"""In relative norm. Rounding flips a share p of a block's ReLUs, which moves its gradient by √p."""

Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Pass:
    module: nn.Module | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, function: Callable[..., Any]) -> Results:
        """Every run has the same inputs, random draws and running statistics."""
        module, device = self.module or nn.Identity(), collectives.device()
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        copies = {x: _own_copy(x) for x in _tensors((self.args, self.kwargs))}
        args, kwargs = tree_map_only(Tensor, lambda x: copies[x][1], (self.args, self.kwargs))
        inputs = [leaf for leaf, _ in copies.values() if leaf.requires_grad]
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gpus = [] if device.type == "cpu" else [device]
        try:
            with (
                torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
                # In place of any hooks around the call, such as those of a checkpoint.
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            ):
                outputs = [y for y in _tensors(function(*args, **kwargs)) if y.is_floating_point()]
                moved = [now - before for now, before in buffers if now.is_floating_point()]
                gradients = _gradients(outputs, [*inputs, *trained])
            return {
                "outputs": [output.detach() for output in outputs],
                "gradients of its inputs": gradients[: len(inputs)],
                "gradients of its parameters": gradients[len(inputs) :],
                "running statistics": moved,
            }
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)  # past autograd, which may hold it from an earlier call


def largest_gap(found: Results, expected: Results) -> tuple[str, float]:
    """Return the kind of result that differs most, and by how much in relative norm."""
    gaps = {"results": 0.0}
    for kind, tensors in expected.items():
        size = _norm(tensors)
        if math.isfinite(size):  # an overflow in eager code says nothing
            gap = _norm([ours - theirs for ours, theirs in zip(found[kind], tensors, strict=True)])
            gaps[kind] = gap / max(size, 1e-30) if math.isfinite(gap) else math.inf
    return max(gaps.items(), key=lambda pair: pair[1])


def tolerance(results: Results) -> float:
    dtypes = {tensor.dtype for tensors in results.values() for tensor in tensors}
    return max((TOLERANCES[dtype] for dtype in dtypes & TOLERANCES.keys()), default=FP32_TOLERANCE)


@torch.enable_grad()
def _own_copy(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a leaf, and a copy that may be changed in place. Other strides would compile anew."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
    leaf = tensor.detach().as_strided((span,), (1,)).requires_grad_(tensor.requires_grad)
    return leaf, leaf.clone().as_strided(tensor.shape, tensor.stride())


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _gradients(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    if not (outputs := [output for output in outputs if output.requires_grad]):
        return []
    noise = torch.Generator(outputs[0].device).manual_seed(0)
    upstream = [torch.empty_like(y).copy_(_noise_like(y, noise)) for y in outputs]
    return list(torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True))


def _noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=tensor.dtype)


def _norm(tensors: list[Tensor]) -> float:
    wide = ((tensor, torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors)
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=dtype)) for t, dtype in wide))
