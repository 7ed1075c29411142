"""Where this rank's piece of each parameter lies in the fp32 tensors that the optimizer sees.

This is the one place that knows ZeRO's memory layout. With it, LARS finds its tensors in a flat
partition, and state is saved and loaded by name, on any stage.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.runtime.distributed import collectives

Name = TypeVar("Name")

GATHER_ELEMENTS = 1 << 25
"""The most of a ZeRO-3 student that is made whole at once, to be scored."""


@dataclass(frozen=True, eq=False)
class Fragment:
    """Elements `start` to `start + size` of a parameter, which lie from `offset` on in `master`.

    Every rank has a fragment of every parameter, though it may be empty.
    """

    shape: torch.Size
    master: Tensor
    offset: int
    start: int
    size: int

    def within(self, held: Tensor) -> Tensor:
        """Return this piece of `master`, or of its gradient or optimizer state, as a view."""
        return held.detach().view(-1)[self.offset : self.offset + self.size]

    def of(self, whole: Tensor) -> Tensor:
        """Return this piece of a tensor in the parameter's shape."""
        return whole.reshape(-1)[self.start : self.start + self.size]


def locate(engine: Any, parameters: list[nn.Parameter]) -> dict[nn.Parameter, Fragment]:
    """Find `parameters`, which are the optimizer's one group, in its order."""
    stage = engine.zero_optimization_stage()
    masters = engine.basic_optimizer.param_groups[0]["params"]
    if stage == 0:  # whole tensors: the parameters themselves, or DeepSpeed's fp32 copies
        pairs = zip(parameters, masters, strict=True)
        return {p: Fragment(p.shape, master, 0, 0, p.numel()) for p, master in pairs}
    if stage == 3:
        return dict(_in_sub_groups(engine.optimizer))
    (master,) = masters
    return {parameter: _in_flat_buffer(parameter, master) for parameter in parameters}


def _in_flat_buffer(parameter: nn.Parameter, master: Tensor) -> Fragment:
    """Stages 1 and 2 make the parameters views of one buffer, and cut that into equal parts."""
    begin = int(parameter.storage_offset()) - collectives.rank() * master.numel()
    first, last = max(begin, 0), min(begin + parameter.numel(), master.numel())
    return Fragment(parameter.shape, master, first, first - begin, max(last - first, 0))


def _in_sub_groups(zero: Any) -> Iterator[tuple[nn.Parameter, Fragment]]:
    """Stage 3 pads and cuts each parameter by itself, and joins a rank's pieces in sub-groups."""
    for group, master in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
        offset = 0
        for parameter in group:
            yield parameter, shard_fragment(parameter.ds_shape, master, offset)
            offset += parameter.partition_numel()


def shard_fragment(shape: torch.Size, master: Tensor, offset: int) -> Fragment:
    """Return the fragment of an `own_shard` that lies from `offset` on in `master`."""
    width = shard_width(shape)
    start = collectives.rank() * width
    return Fragment(shape, master, offset, start, min(max(shape.numel() - start, 0), width))


def collect(fragments: dict[str, Fragment], owner: int, partitioned: bool) -> dict[str, Tensor]:
    """Bring the fp32 tensors of which these are the fragments whole to the owner's CPU."""
    sizes = [fragment.shape.numel() for fragment in fragments.values()]
    flat = torch.zeros(sum(sizes), device=collectives.device())
    for fragment, whole in zip(fragments.values(), flat.split(sizes), strict=True):
        fragment.of(whole).copy_(fragment.within(fragment.master))
    if partitioned:
        # One rank has each element and the others zero. Summed as integers, no bit changes.
        collectives.sum_to(flat.view(torch.int32), owner)
    if collectives.rank() != owner:
        return {}
    pieces = zip(fragments.items(), flat.cpu().split(sizes), strict=True)
    return {name: whole.view(fragment.shape) for (name, fragment), whole in pieces}


def gather_partitioned(parameters: list[Any]) -> list[Tensor]:
    """Return whole copies of ZeRO-3 parameters, with one collective.

    Unlike DeepSpeed's own gathering, this leaves its prefetching and bookkeeping untouched.
    """
    pieces = [parameter.ds_tensor.detach().to(collectives.device()) for parameter in parameters]
    return gather_shards(torch.cat(pieces), [parameter.ds_shape for parameter in parameters])


def own_shard(whole: Tensor) -> Tensor:
    """Return this rank's part of a tensor, flat and padded, as stage 3 cuts it."""
    width = shard_width(whole.shape)
    piece = whole.detach().reshape(-1)[collectives.rank() * width :][:width]
    return piece if len(piece) == width else F.pad(piece, (0, width - len(piece)))


def gather_shards(own: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """Return whole tensors, from each rank's shards of them, joined end to end."""
    columns = collectives.all_gather(own).split(list(map(shard_width, shapes)), dim=1)
    pairs = zip(columns, shapes, strict=True)
    return [column.reshape(-1)[: shape.numel()].view(shape) for column, shape in pairs]


def shard_width(shape: torch.Size) -> int:
    return -(-shape.numel() // collectives.world_size())


def in_buckets(sizes: dict[Name, int], limit: int) -> list[list[Name]]:
    """Group names, in order, so that a group passes `limit` only if one name does."""
    buckets: list[list[Name]] = []
    total = limit + 1
    for name, size in sizes.items():
        if total + size > limit:
            buckets.append([])
            total = 0
        buckets[-1].append(name)
        total += size
    return buckets
