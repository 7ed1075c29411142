"""`--precision auto` leaves fp16 for weights whose activations would overflow it."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from outrigger.data.dataset import Dataset
from outrigger.evaluation.view_matching import fixed_views
from outrigger.methods.base import Method
from outrigger.models.encoders import trying_out
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives, devices
from outrigger.runtime.zero.config.placement import Placement, place

log = logging.getLogger(__name__)

LARGEST_SAFE = torch.finfo(torch.float16).max / 4
"""The margin is for other images, and for what training does to the weights."""
SAMPLES = 2


def without_overflow(method: Method[Any], placement: Placement, data: Dataset) -> Placement:
    """Return `placement`, in another precision if fp16 is too narrow. A collective.

    fp16 stays wherever it can, since it is several times closer to fp32 than bf16 is.
    """
    settings = method.settings
    if placement.precision != "fp16" or not placement.other_precisions:
        return placement
    loaded = {f"the {n}": one.network for n, one in method.teachers.items() if not one.is_ema}
    if settings.starting_weights:
        loaded = {"the starting weights": method.student} | loaded
    largest = {}
    if collectives.rank() == 0 and loaded:
        pixels = fixed_views(data, settings.cropsize, range(min(SAMPLES, len(data))))[:, 0]
        largest = {who: largest_activation(one, pixels) for who, one in loaded.items()}
    for who, value in collectives.from_first_rank(largest).items():
        if value > LARGEST_SAFE:
            has_bf16 = devices.has_bf16() and "bf16" in placement.other_precisions
            precision = "bf16" if has_bf16 else "fp32"
            log.info(
                "%s, as activations of %s reach %.3g, too much for fp16", precision, who, value
            )
            method.settings = settings.model_copy(update={"precision": precision})
            return place(method.settings, collectives.world_size(), collectives.device())
    return placement


def largest_activation(network: Network, pixels: Tensor) -> float:
    """Return the largest magnitude that a layer of the encoder gives for uint8 views, in fp32."""
    found = [0.0]

    def note(_: object, __: object, output: Any) -> None:
        tensors = (one for one in tree_leaves(output) if isinstance(one, Tensor) and one.numel())
        found.extend(one.abs().max().item() for one in tensors if one.is_floating_point())

    hooks = [layer.register_forward_hook(note) for layer in network.encoder.modules()]
    try:
        with trying_out(network):
            network.encoder(network.normalised(pixels))
    finally:
        for hook in hooks:
            hook.remove()
    return max(found)
