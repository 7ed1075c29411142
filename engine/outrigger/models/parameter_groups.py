"""Which learning rate, weight decay and clipping each of the student's parameters gets."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from outrigger.models.blocks import block_numbers
from outrigger.models.network import Network
from outrigger.settings.definitions import Settings

ENCODER = "encoder"
"""The `schedule` of its parameters, with --freeze-encoder-steps."""


@dataclass(frozen=True)
class ParameterGroup:
    lr_scale: float = 1.0
    decay_scale: float = 1.0
    """These multiply the step's learning rate and weight decay."""
    schedule: str = ""
    """A name under which `Rates` may give the group a learning rate or weight decay of its own."""
    clipped_with: str = ""
    """`--clip-grad` bounds the norm of each set of parameters that share this name."""


Regroup = Callable[[str, ParameterGroup], ParameterGroup]


def parameter_groups(
    student: Network, settings: Settings, regroup: Regroup
) -> dict[nn.Parameter, ParameterGroup]:
    """Return the group of each trained parameter: the flags' choice, as `regroup` changes it."""
    depths: dict[str, int] = {}
    decay, decays_all = settings.layer_decay, settings.decay_norm_bias
    if decay < 1:
        numbers, blocks = block_numbers(student.encoder, settings.arch, "--layer-decay")
        depths = {f"encoder.{name}": blocks + 1 - number for name, number in numbers.items()}
        # What a network holds outside its encoder and heads, such as a mask token, is an input.
        depths |= {name: blocks + 1 for name, _ in student.named_parameters(recurse=False)}
    # Equal groups share their kernels, so the encoder's is set apart only where it must be.
    schedule = ENCODER if settings.freeze_encoder_steps else ""

    def group(name: str, parameter: nn.Parameter) -> ParameterGroup:
        decay_scale = float(decays_all or parameter.ndim > 1)
        if "." in name and not name.startswith("encoder."):
            return ParameterGroup(settings.head_lr_scale, decay_scale)
        return ParameterGroup(decay ** depths.get(name, 0), decay_scale, schedule)

    return {
        parameter: regroup(name, group(name, parameter))
        for name, parameter in student.named_parameters()
        if parameter.requires_grad
    }
