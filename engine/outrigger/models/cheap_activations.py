"""Selective activation recomputation for LayerNorm and GELU.

Their inputs are kept anyway, so their outputs need not be. It saves a third of a ViT's activations,
and no matrix product is repeated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timm import layers
from torch import Tensor, nn
from torch.nn import functional as F


def mark_cheap_layers(block: nn.Module) -> None:
    vars(block)["recomputes_cheap_layers"] = True  # for the compiler, which has its own way
    for layer in block.modules():
        if type(layer) in (nn.LayerNorm, layers.LayerNorm, nn.GELU, layers.GELU):
            layer.register_forward_hook(_note_recipe)


def not_keeping_cheap_outputs() -> torch.autograd.graph.saved_tensors_hooks:
    """Enter this outside activation checkpointing, whose hooks it would otherwise replace."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def cheaply_concatenated(tensors: list[Tensor]) -> Tensor:
    """For tensors that are kept anyway, as attention's outputs are."""
    if len(tensors) == 1:
        return tensors[0]
    output = torch.cat(tensors)
    if not torch.compiler.is_compiling() and output.requires_grad:
        vars(output)["remake"] = partial(torch.cat, [tensor.detach() for tensor in tensors])
    return output


def _note_recipe(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    if torch.compiler.is_compiling() or not output.requires_grad:
        return
    remake = partial(layer.forward, inputs[0].detach())
    if isinstance(layer, nn.LayerNorm):  # copies, since ZeRO-3 will have let go of its own
        weight, bias = (p if p is None else p.detach().clone() for p in (layer.weight, layer.bias))
        shape = layer.normalized_shape
        remake = partial(F.layer_norm, inputs[0].detach(), shape, weight, bias, layer.eps)
    vars(output)["remake"] = remake


def _pack(tensor: Tensor) -> Any:
    if isinstance(tensor, nn.Parameter):
        return tensor  # a detached one would keep the memory that ZeRO-3 releases
    remake = getattr(tensor if tensor._base is None else tensor._base, "remake", None)
    if remake is None or tensor._version:
        return tensor.detach()
    return partial(_remade, remake, tensor.shape, tensor.stride(), tensor.storage_offset())


def _unpack(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()


def _remade(remake: Callable[[], Tensor], *view: Any) -> Tensor:
    return remake().as_strided(*view)
