"""Signatures of what a plug-in's code computes, from fixed weights and inputs.

A hash of its text would change with a comment, and miss a change in a module that it imports.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrigger.models.architectures import base_name, create, resolve, shapes_only
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.stems import RGB
from outrigger_data.errors import UserError

TOLERANCE = 1e-3
"""Far above what another CPU's rounding makes of a deep network."""
PROJECTIONS, OFFSETS = 8, 64


def fixed_noise(count: int, seed: int = 0) -> Tensor:
    """Uniform with variance 1. NumPy promises to keep this generator's stream."""
    values = np.random.RandomState(seed).random_sample(count)
    return torch.from_numpy((values - 0.5) * math.sqrt(12)).float()


def fixed_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return values that depend only on names and shapes. Those of one shape share their memory."""

    @cache
    def pool(shape: torch.Size, is_gain: bool) -> Tensor:
        noise = fixed_noise(shape.numel() + OFFSETS)
        return 1 + noise / 4 if is_gain else noise / math.sqrt(max(shape[1:].numel(), 4))

    def fixed(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor)
        is_gain = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
        start = zlib.crc32(name.encode()) % OFFSETS
        return pool(tensor.shape, is_gain)[start : start + tensor.numel()].view(tensor.shape)

    return {name: fixed(name, tensor) for name, tensor in tensors.items()}


def projected(values: Tensor) -> list[float]:
    """Return a few numbers that change, in proportion, when any of `values` do."""
    flat = values.detach().flatten().float().nan_to_num(0, 0, 0)
    return [float(flat @ fixed_noise(len(flat), seed)) for seed in range(1, PROJECTIONS + 1)]


def differ(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) != len(other) or math.dist(one, other) > TOLERANCE * math.hypot(*one)


def is_plugin_encoder(arch: str) -> bool:
    from timm.models import is_model, model_entrypoint

    name = base_name(arch)
    return is_model(name) and not model_entrypoint(name).__module__.startswith("timm.")


@torch.no_grad()
def encoder_signature(arch: str, cropsize: int, channels: int = RGB) -> dict[str, Any] | None:
    """None for an architecture that is not a plug-in's."""
    if not is_plugin_encoder(arch):
        return None
    spec, shape = EncoderSpec(arch, cropsize).with_channels(channels), (cropsize, cropsize)
    with torch.random.fork_rng(devices=[]):
        module = create(resolve(spec), spec).eval()
        module.load_state_dict(fixed_weights(module.state_dict()))
        features = module(fixed_noise(channels * cropsize**2).view(1, channels, *shape))
    return {"arch": arch, "cropsize": cropsize, "features": projected(features)}


def check_encoder(spec: EncoderSpec, source: object, remedy: str = "") -> None:
    """Raise if the plug-in's encoder no longer computes what it did when `source` was trained."""
    if not (stored := spec.signature) or stored["arch"] != spec.arch or shapes_only():
        return
    now = encoder_signature(spec.arch, stored["cropsize"], spec.channels)
    if now and differ(stored["features"], now["features"]):
        raise UserError(
            f"the plug-in's {spec.arch} computes other features than when {source} was trained; "
            f"restore the plug-in as it was{remedy}"
        )
