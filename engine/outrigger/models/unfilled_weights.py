"""Building networks without filling memory that is about to be overwritten or partitioned."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_DRAWS = {"uniform_", "normal_", "kaiming_uniform_", "trunc_normal_"}
_SHAPES_A_DRAW = {"erfinv_", "mul_", "add_", "clamp_"}
_LARGE = 1 << 14


class SparingMemory(TorchFunctionMode):
    """Within it, a copy of a large tensor shares its memory until either is written to.

    Without `draws`, large parameters also get no random values. Memory that is never written to
    costs nothing, but holds anything: the caller must replace every such parameter.
    """

    def __init__(self, draws: bool) -> None:
        super().__init__()
        self.draws = draws

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if name == "clone" and type(first) is Tensor and not first.requires_grad:
            if kwargs.get("memory_format") is torch.preserve_format:
                return shared_copy(first)  # which is how a parameter is deep-copied
        elif not self.draws and isinstance(first, nn.Parameter) and name.endswith("_"):
            is_blank = vars(first).get("_is_blank", False)
            if (name in _DRAWS and first.numel() >= _LARGE) or (
                name in _SHAPES_A_DRAW and is_blank
            ):
                vars(first)["_is_blank"] = True
                return first
            if name == "copy_":
                vars(first).pop("_is_blank", None)
        return func(*args, **kwargs)


def shared_copy(tensor: Tensor) -> Tensor:
    with suppress(RuntimeError):  # a mapped file cannot be shared so
        if tensor.is_cpu and _LARGE <= tensor.nbytes == tensor.untyped_storage().nbytes():
            return torch._lazy_clone(tensor)
    return tensor.clone()
