"""An fp32 EMA of the student's master weights, in each of the layouts that ZeRO gives those.

Each rank averages the masters that it holds, so no fp32 weight travels. The ranks gather only the
result, rounded to the run's precision, into the teacher's parameters.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor, nn

from outrigger.checkpoint.format import FILE_ELEMENTS
from outrigger.data.async_copies import upload
from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.engine import Engine
from outrigger.runtime.zero.partitions import (
    Fragment,
    collect,
    gather_shards,
    in_buckets,
    own_shard,
    shard_fragment,
)


class Ema(ABC):
    def __init__(self, student: Engine, home: torch.device) -> None:
        self._student, self._home = student, home
        self._parameters: dict[str, nn.Parameter] = {}
        self.fragments: dict[str, Fragment] = {}
        """This rank's piece of each average, under every name of a tied parameter."""

    def add(self, names: list[str], parameter: nn.Parameter, start: Tensor) -> None:
        """Make the teacher's `parameter`, whose fp32 values are `start`, follow its namesake."""
        self._parameters[names[0]] = parameter
        self.fragments |= dict.fromkeys(names, self._keep(names[0], start))

    @abstractmethod
    def _keep(self, name: str, start: Tensor) -> Fragment: ...

    @abstractmethod
    def follow(self, momentum: float) -> None:
        """Move the averages, and round them into the parameters. A collective."""

    def collect(self, names: list[str], owner: int) -> dict[str, Tensor]:
        """Bring copies of these averages, whole, to the owner's CPU. A collective."""
        return collect({name: self.fragments[name] for name in names}, owner, partitioned=True)

    def _move(self, average: Tensor, master: Tensor, momentum: float) -> Tensor:
        """Return the new average, rounded and on the device."""
        average.lerp_(_to(master, self._home), 1 - momentum)
        return _to(average.to(self._student.placement.dtype), collectives.device())


class WholeEma(Ema):
    """For a rank that has all of the student in fp32. It needs no communication."""

    def _keep(self, name: str, start: Tensor) -> Fragment:
        return Fragment(start.shape, start, 0, 0, start.numel())

    def follow(self, momentum: float) -> None:
        names, student = list(self._parameters), self._student
        averages = [self.fragments[name].master for name in names]
        if student.placement.precision == "fp32":  # the averages are the parameters
            torch._foreach_lerp_(averages, next(student.weights(names))[1], 1 - momentum)
        else:
            masters = [student.fragments[name].master for name in names]
            torch._foreach_lerp_(averages, masters, 1 - momentum)
            torch._foreach_copy_(list(self._parameters.values()), averages)

    def collect(self, names: list[str], owner: int) -> dict[str, Tensor]:
        own = names if collectives.rank() == owner else []
        return {name: self.fragments[name].master.to("cpu", copy=True) for name in own}


class FlatEma(Ema):
    """As under stages 1 and 2, the parameters are views of one buffer, of which a rank has a part.

    The buffer also has room for what only the student has, such as a predictor.
    """

    def __init__(self, student: Engine, home: torch.device) -> None:
        super().__init__(student, home)
        self._master = next(iter(student.fragments.values())).master
        self._average = torch.zeros_like(self._master, device=home)
        shape, dtype = (collectives.world_size(), len(self._master)), student.placement.dtype
        self._rounded = torch.zeros(shape, dtype=dtype, device=collectives.device())

    def _keep(self, name: str, start: Tensor) -> Fragment:
        theirs = self._student.fragments[name]
        own = Fragment(theirs.shape, self._average, theirs.offset, theirs.start, theirs.size)
        own.within(self._average).copy_(own.of(start))
        begin = collectives.rank() * len(self._master) + own.offset - own.start
        view = self._rounded.view(-1)[begin : begin + start.numel()].view(start.shape)
        self._parameters[name].data = view.copy_(start)
        return own

    def follow(self, momentum: float) -> None:
        flats = self._average, self._master, self._rounded
        pieces = (flat.split(FILE_ELEMENTS // len(self._rounded), dim=-1) for flat in flats)
        for average, master, rounded in zip(*pieces, strict=True):
            rounded.copy_(collectives.all_gather(self._move(average, master, momentum)))


class ShardedEma(Ema):
    """As under stage 3, each rank has a shard of every tensor."""

    def _keep(self, name: str, start: Tensor) -> Fragment:
        return shard_fragment(start.shape, own_shard(start).to(self._home, copy=True), 0)

    @cached_property
    def _buckets(self) -> list[tuple[list[str], Tensor]]:
        sizes, buckets = {name: p.numel() for name, p in self._parameters.items()}, []
        for names in in_buckets(sizes, FILE_ELEMENTS):
            shards = [self.fragments[name].master for name in names]
            buckets.append((names, flat := torch.cat(shards)))
            for shard, piece in zip(shards, flat.split(list(map(len, shards))), strict=True):
                shard.data = piece
        return buckets

    def follow(self, momentum: float) -> None:
        for names, average in self._buckets:
            rounded = self._move(average, torch.cat(self._student.shards(names)), momentum)
            parameters: list[Tensor] = [self._parameters[name] for name in names]
            torch._foreach_copy_(parameters, gather_shards(rounded, [p.shape for p in parameters]))


def _to(tensor: Tensor, device: torch.device) -> Tensor:
    return upload(tensor, device) if tensor.is_cpu else tensor.to(device)
