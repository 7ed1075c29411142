"""Making ZeRO-3 gather a block at once, outside the block's compiled code."""

import importlib
from typing import Any

import deepspeed
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from outrigger.models.network import Network

ALIGNMENT = 16


def gather_by_block(student: Network, blocks: list[nn.Module]) -> None:
    """Call this before DeepSpeed starts."""
    for block in blocks:
        set_z3_leaf_module(block, True)
    # DeepSpeed would reduce a leaf's gradients once that of its input is known. That is too early
    # if the input needs none, or if another view is still to come. So each keeps its own hook.
    stage3 = importlib.import_module("deepspeed.runtime.zero.stage3")
    vars(stage3)["z3_leaf_parameter"] = lambda parameter: False
    # The backbone reads the tokens and positions without calling the module that owns them.
    if student.encoder not in blocks:
        for parameter in student.encoder.parameters(recurse=False):
            deepspeed.zero.register_external_parameter(student, parameter)


def align_gathered(engine: Any) -> None:
    """On one rank, or when it gathers by all-reduce, ZeRO-3 lays parameters end to end.

    Compiled kernels take it for granted that all are aligned as the first block's were.
    """
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    fetch = coordinator.fetch_sub_module

    def fetch_aligned(module: nn.Module, forward: bool) -> None:
        fetch(module, forward=forward)
        for parameter in module.parameters(recurse=getattr(module, "_z3_leaf", False)):
            if parameter.data_ptr() % ALIGNMENT:
                parameter.data = parameter.data.clone()

    coordinator.fetch_sub_module = fetch_aligned
