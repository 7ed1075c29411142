"""Putting a network on its device, with our norms and in the run's precision."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives, devices, watchdog
from outrigger.runtime.layers.batch_norm import Sync, replace_norms
from outrigger.runtime.layers.cpu_layers import use_cpu_layers

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


Take = Callable[[list[str], Tensor], None]
"""Is given a tensor's names and its fp32 values on the device, once it has been rounded."""


def prepare(network: Network, dtype: torch.dtype, sync_bn: Sync, take: Take | None = None) -> None:
    """Make `network` rank 0's, on the device and in `dtype`, one parameter at a time.

    So the device never holds it whole in fp32, nor at all if `take` partitions each parameter.
    `take` also gets those buffers of a checkpoint that were rounded.
    """
    device, is_first = collectives.device(), collectives.rank() == 0
    replace_norms(network, sync_bn)
    for part in (network.encoder, *network.backbone.blocks()[:1]):  # a backbone may call only these
        part.register_forward_hook(watchdog.note_progress)
    if device.type == "cpu":
        use_cpu_layers(network)
    fuse_window_attention(network, on_gpu=device.type != "cpu")
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    waiting = {parameter: parameter.data for parameter in names}

    # Stand-ins that take no memory, while the rest moves and is tried out.
    for parameter in names:
        parameter.data = torch.zeros((), dtype=dtype).expand(parameter.shape)
    network._apply(lambda t: _to_device(t, isinstance(t, nn.Parameter)))
    # Hosts with different CPUs draw slightly different weights from one seed.
    stored = network.state_dict(keep_vars=True).items()
    buffers = {name: t.detach() for name, t in stored if not isinstance(t, nn.Parameter)}
    collectives.copy_from_first_rank(buffers.values())
    cast(network, dtype)
    for name, now in network.state_dict().items():
        if take and name in buffers and not _is_kept(buffers[name], now.dtype):
            take([name], buffers[name])

    for old, own_names in names.items():
        values = waiting.pop(old)
        whole = torch.empty(values.shape, dtype=values.dtype, device=device)
        collectives.copy_from_first_rank([whole.copy_(values) if is_first else whole])
        rounded = whole.to(dtype)
        for name in own_names:  # on some devices, moving makes new parameters
            network.get_parameter(name).data = rounded
        if take:
            take(own_names, whole)


def unrounded(tensors: dict[str, Tensor], taken: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a network's `tensors` in fp32. `taken` has the constants that rounding has changed."""
    halves = torch.float16, torch.bfloat16
    return {
        name: taken[name] if name in taken else tensor.float() if tensor.dtype in halves else tensor
        for name, tensor in tensors.items()
    }


def _is_kept(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or torch.equal(tensor, tensor.to(dtype).to(tensor.dtype))


def _to_device(tensor: Tensor, is_stand_in: bool) -> Tensor:
    if is_stand_in:
        return torch.zeros((), dtype=tensor.dtype, device=collectives.device()).expand(tensor.shape)
    return tensor.to(collectives.device()).contiguous()


def fuse_window_attention(network: Network, on_gpu: bool) -> None:
    """timm leaves this off for Swin. On a CPU, a bias that is learnt has no fused kernel."""
    from timm.models.swin_transformer import WindowAttention

    for layer in network.modules():
        if isinstance(layer, WindowAttention):
            layer.fused_attn = on_gpu or not layer.relative_position_bias_table.requires_grad


def inference_precision(asked: str, device: torch.device) -> str:
    """Without a loss to scale, bf16 is the safer: no activation overflows it."""
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return "fp32"
    return "bf16" if devices.has_bf16() else "fp16"


def prepare_for_inference(network: Network, dtype: torch.dtype) -> None:
    """Put a network in eval mode on the device, with rank 0's weights."""
    if dtype == torch.float32:  # it runs as its library built it
        collectives.copy_from_first_rank(network.to(collectives.device()).state_dict().values())
    else:
        prepare(network, dtype, sync_bn=False)


def cast(network: Network, dtype: torch.dtype) -> None:
    """Make `network` compute in `dtype`."""
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    network.compute_dtype = dtype
    if dtype != torch.float32:
        _cast_buffers(network, dtype)


def _cast_buffers(network: Network, dtype: torch.dtype) -> None:
    """DeepSpeed casts none, but an fp32 buffer promotes the activations that it meets.

    A mask loses nothing in `dtype`. A table, such as RoPE's, stays fp32, and the next layer rounds
    its input instead. So do running statistics, and any stored buffer that starts as one number.
    """
    tables: dict[str, list[Tensor]] = {}
    stored = network.state_dict().keys()
    for name, buffer in network.named_buffers():
        if "." in name and buffer.is_floating_point() and "running_" not in name:
            if buffer.is_meta or (
                _is_kept(buffer, dtype) and not (name in stored and len(buffer.unique()) == 1)
            ):
                buffer.data = buffer.data.to(dtype)
            else:
                tables.setdefault(name.rpartition(".")[2], []).append(buffer)
    if not tables:
        return

    def round_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        is_float = inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point()
        return (inputs[0].to(dtype), *inputs[1:]) if is_float else inputs

    for layer in network.modules():
        if list(layer.parameters(recurse=False)) and not list(layer.children()):
            layer.register_forward_pre_hook(round_input)
    if _runs(network):
        return
    # Some are operands of a product, as weights are. Only those are rounded, as autocast would.
    exact = {table: table.data for alike in tables.values() for table in alike}

    def convert(chosen: Iterable[Tensor], rounds: bool) -> None:
        for table in chosen:
            table.data = exact[table].to(dtype) if rounds else exact[table]

    convert(exact, rounds=True)
    for alike in tables.values():
        convert(alike, rounds=False)
        convert(alike, rounds=not _runs(network))


def _runs(network: Network) -> bool:
    was_training, size = network.training, network.spec.cropsize
    blank = torch.zeros(1, size, size, network.view_channels, device=network.scale.device)
    try:
        with torch.no_grad():
            network.eval().embed(blank)
    except RuntimeError:
        return False
    finally:
        network.train(was_training)
    return True
