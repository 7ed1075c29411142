"""Whether a loss sizes its blocks for a CPU's cache, or to fill a GPU with few launches."""

from contextvars import ContextVar

from torch import Tensor

traced_for = ContextVar("traced_for", default="gpu")
"""The device that tensors with only a shape stand for."""


def device_kind(tensor: Tensor) -> str:
    return traced_for.get() if tensor.is_meta else "cpu" if tensor.is_cpu else "gpu"
