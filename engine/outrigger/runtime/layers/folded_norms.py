"""Folding a frozen network's BatchNorm into the convolutions before it."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import REFUSALS, graph_nodes, noise
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives


def fold_norms(network: Network) -> None:
    """It saves a pass over every activation. The network is in eval mode, in fp32. A collective."""
    encoder = network.encoder
    pairs = _foldable(encoder, network.spec) if collectives.rank() == 0 else []
    for conv_name, norm_name in collectives.from_first_rank(pairs):
        conv: Any = encoder.get_submodule(conv_name)
        norm: Any = encoder.get_submodule(norm_name)
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        encoder.set_submodule(norm_name, nn.Sequential(*norm.children()))  # timm's activation


def _foldable(encoder: nn.Module, spec: EncoderSpec) -> list[tuple[str, str]]:
    """Return each convolution that runs once and whose output only one norm reads, with that."""
    from timm.layers import BatchNormAct2d, Conv2dSame

    names = {layer: name for name, layer in encoder.named_modules()}
    convs = [layer for layer in names if type(layer) in (nn.Conv2d, Conv2dSame)]
    norms = [layer for layer in names if type(layer) in (nn.BatchNorm2d, BatchNormAct2d)]
    if not (norms := [norm for norm in norms if norm.track_running_stats]):
        return []
    made_by: dict[Any, nn.Module] = {}
    read_by: dict[nn.Module, Any] = {}
    calls = Counter[nn.Module]()

    def note(layer: nn.Module, inputs: Any, output: Any = None) -> None:
        calls[layer] += 1
        if output is None:
            read_by[layer] = inputs[0].grad_fn
        else:
            made_by[output.grad_fn] = layer

    hooks = [conv.register_forward_hook(note) for conv in convs]
    hooks += [norm.register_forward_pre_hook(note) for norm in norms]
    pixels = noise(spec.channels, spec.cropsize).requires_grad_()
    try:
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: pixels),
        ):
            nodes = list(graph_nodes(encoder(pixels).grad_fn))
    except REFUSALS:
        return []
    finally:
        for hook in hooks:
            hook.remove()
    readers = Counter(parent for node in nodes for parent, _ in node.next_functions)
    places = Counter(layer for _, layer in encoder.named_modules(remove_duplicate=False))
    return [
        (names[conv], names[norm])
        for norm, node in read_by.items()
        if node is not None and (conv := made_by.get(node)) is not None
        if readers[node] == calls[conv] == calls[norm] == places[norm] == 1
    ]
