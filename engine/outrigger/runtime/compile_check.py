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
        args, kwargs = tree_map_only(Tensor, _own_copy, (self.args, self.kwargs))
        inputs = [x for x in _tensors((args, kwargs)) if x.requires_grad]
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        gpus = [] if device.type == "cpu" else [device]
        try:
            with (
                torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
                # In place of any hooks around the call, such as those of a checkpoint.
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            ):
                outputs = _tensors(function(*args, **kwargs))
                moved = [now.clone() for now, before in buffers if not now.equal(before)]
                gradients = _gradients(outputs, inputs + trained)
            return {
                "outputs": [output.detach() for output in outputs],
                "gradients of its inputs": gradients[: len(inputs)],
                "gradients of its parameters": gradients[len(inputs) :],
                "statistics": moved,
            }
        finally:
            for buffer, before in buffers:
                buffer.data.copy_(before)  # past autograd, which may hold it from an earlier call


def difference(found: Results, expected: Results) -> str | None:
    """Return the first kind of result that differs by more than rounding explains."""
    dtypes = {tensor.dtype for tensors in expected.values() for tensor in tensors}
    tolerance = max(TOLERANCES.get(dtype, FP32_TOLERANCE) for dtype in dtypes)
    for kind, tensors in expected.items():
        if [t.shape for t in tensors] != [t.shape for t in found[kind]]:
            return f"other {kind}"
        size = _norm(tensors)
        gap = _norm([ours - theirs for ours, theirs in zip(found[kind], tensors, strict=True)])
        if math.isfinite(size) and not gap <= tolerance * size:  # an overflow says nothing
            return f"{kind} that are {gap / size if size else math.inf:.0%} off"
    return None


def _own_copy(tensor: Tensor) -> Tensor:
    """No leaf, so that the function may change it in place."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def _gradients(outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    if not (outputs := [output for output in outputs if output.requires_grad]):
        return []
    noise = torch.Generator(outputs[0].device).manual_seed(0)
    upstream = [torch.empty_like(y).copy_(_noise_like(y, noise)) for y in outputs]
    return list(torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True))


def _noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=tensor.dtype)


def _norm(tensors: list[Tensor]) -> float:
    floats = (tensor for tensor in tensors if tensor.is_floating_point())
    wide = ((tensor, torch.promote_types(tensor.dtype, torch.float32)) for tensor in floats)
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=dtype)) for t, dtype in wide))
