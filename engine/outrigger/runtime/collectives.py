"""Who the ranks are, and what they say to each other. None of it carries a gradient."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outrigger.runtime import environment
from outrigger.runtime.meeting import meet
from outrigger.runtime.stopwatch import waiting_for_others
from outrigger_data.errors import some

T = TypeVar("T")

Scope = Literal["job", "host"]

MOST_NAMED = 4

LostContact = dist.DistError


@dataclass
class _Connection:
    store: dist.Store | None = None
    hosts: list[tuple[str, str]] = field(default_factory=list)
    waiting: timedelta | None = None


_connection = _Connection()


def connect(meeting: timedelta, waiting: timedelta) -> None:
    shared, own, ranks = next(dist.rendezvous("env://", timeout=meeting))
    shared = dist.PrefixStore(meet(shared, own, ranks, meeting), shared)
    shared.set_timeout(waiting)
    dist.init_process_group(
        "nccl" if uses_gpu() else "gloo",
        store=dist.PrefixStore("collectives", shared),
        rank=own,
        world_size=ranks,
        timeout=waiting,
    )
    _connection.store, _connection.waiting = dist.PrefixStore("outrigger", shared), waiting
    _connection.hosts = all_gather_objects(environment.host())


def disconnect() -> None:
    dist.destroy_process_group()
    _host_group.cache_clear()
    _connection.store = None


def store() -> dist.Store:
    """Return the job's keys and values, through which threads can speak beside the collectives."""
    assert _connection.store is not None
    return _connection.store


def rank() -> int:
    return dist.get_rank()


def world_size() -> int:
    return dist.get_world_size()


def ranks_by_host() -> list[tuple[str, list[int]]]:
    groups: dict[tuple[str, str], list[int]] = {}
    for number, host in enumerate(_connection.hosts):
        groups.setdefault(host, []).append(number)
    return [(host[0], ranks) for host, ranks in groups.items()]


def host_ranks() -> list[int]:
    return next(ranks for _, ranks in ranks_by_host() if rank() in ranks)


def size(scope: Scope) -> int:
    return world_size() if scope == "job" else len(host_ranks())


def name(rank: int) -> str:
    return f"rank {rank} on {_connection.hosts[rank][0]}"


def names(ranks: Sequence[int]) -> str:
    return some([name(rank) for rank in ranks], most=MOST_NAMED)


def group(scope: Scope) -> dist.ProcessGroup | None:
    """Every rank must make its first call for a scope at the same point."""
    return None if scope == "job" else _host_group()


@cache
def _host_group() -> dist.ProcessGroup:
    members = [ranks for _, ranks in ranks_by_host()]
    own, _ = dist.new_subgroups_by_enumeration(members, timeout=_connection.waiting)
    assert isinstance(own, dist.ProcessGroup)
    return own


def uses_gpu() -> bool:
    return os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()


@cache
def device() -> torch.device:
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if uses_gpu() else "cpu")


def all_gather(tensor: Tensor, scope: Scope = "job") -> Tensor:
    """Return every rank's `tensor`, as `(ranks, ...)`."""
    if (ranks := dist.get_world_size(group(scope))) == 1:
        return tensor[None]
    gathered = tensor.new_empty((ranks, *tensor.shape))
    with waiting_for_others.timing(tensor.device):
        dist.all_gather(list(gathered.unbind()), tensor.contiguous(), group(scope))
    return gathered


def all_sum(tensor: Tensor, scope: Scope = "job") -> Tensor:
    """Return the sum over the ranks, on the tensor's own device. May overwrite `tensor`."""
    if world_size() == 1:
        return tensor
    total = tensor.to(device())  # offloaded state is on the CPU, which NCCL cannot read
    dist.all_reduce(total, group=group(scope))
    return total.to(tensor.device)


def sum_to(tensor: Tensor, owner: int) -> None:
    """Leave the sum over the ranks in the owner's `tensor`."""
    dist.reduce(tensor, owner)


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        shared = tensor.detach().to(device()).contiguous()
        dist.broadcast(shared, 0)
        tensor.detach().copy_(shared)


def all_gather_objects(value: T) -> list[T]:
    values = [value] * world_size()
    dist.all_gather_object(values, value)
    return values


def from_first_rank(value: T) -> T:
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]


def barrier() -> None:
    all_sum(torch.zeros(1))
