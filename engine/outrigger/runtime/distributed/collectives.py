"""The process group and its collectives: all-gather, all-reduce, broadcast. No gradients."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cache, partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outrigger.runtime.distributed import environment
from outrigger.runtime.distributed.collective_timer import waiting_for_others
from outrigger.runtime.distributed.rendezvous import meet
from outrigger.runtime.distributed.topology import RankResources, Topology
from outrigger_data.thread_pool import Threads

T = TypeVar("T")

Scope = Literal["job", "host"]

LostContact = dist.DistError

STORE_SECONDS = 6.0
"""A sound store may stall for so long."""

# PyTorch has renamed it, and warns of the old name.
GATHER_INTO_ONE = next(filter(vars(dist).get, ("all_gather_single", "all_gather_into_tensor")))


@dataclass
class _Connection:
    rank: int = 0
    attempt: str = ""
    store: dist.Store | None = None
    collectives_store: dist.Store | None = None
    """The process groups have keys and a connection of their own, since PyTorch blocks on it."""
    topology: Topology = field(default_factory=lambda: Topology([]))
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


_connection = _Connection()


def rendezvous(own: RankResources, patience: timedelta) -> None:
    """Find the other ranks. From here on they can speak through the store, with no device."""

    def join() -> int:
        shared, _connection.rank, ranks = next(dist.rendezvous("env://", timeout=patience))
        # Opened now and never later. PyTorch makes a reverse DNS lookup for each new connection,
        # also in the server's one thread, so a lost packet stalls the store for every rank by 5 s.
        for_threads = shared.clone()
        _connection.attempt = meet(shared, rank(), ranks, patience)
        _connection.store = dist.PrefixStore(attempt(), for_threads)
        _connection.collectives_store = dist.PrefixStore(f"{attempt()}/collectives", shared)
        return ranks

    ranks = answered_in(2 * patience.total_seconds() + STORE_SECONDS, join)
    everyones = exchange("resources", asdict(own), patience.total_seconds(), ranks)
    if None in everyones:
        raise dist.DistStoreError(f"rank {everyones.index(None)} came and then fell silent")
    _connection.topology = Topology([RankResources(**theirs) for theirs in everyones])


def exchange(name: str, value: Any, seconds: float, ranks: int | None = None) -> list[Any]:
    """Return every rank's JSON `value`, through the store; None for one that is late.

    A `name` serves once. Any thread may call this, also while a collective hangs.
    """
    return answered_in(2 * seconds + STORE_SECONDS, partial(_exchange, name, value, seconds, ranks))


def answered_in(seconds: float, question: Callable[[], T]) -> T:
    """Ask the store, whose own time-outs do not hold if rank 0's process has frozen."""
    try:
        return Threads(1).submit(question).result(seconds)
    except TimeoutError:
        raise dist.DistStoreError(f"rank 0 has not answered in {seconds:g} s") from None


def _exchange(name: str, value: Any, seconds: float, ranks: int | None) -> list[Any]:
    own = store()
    own.set(f"{name}/{rank()}", json.dumps(value))
    if rank() == 0:  # one reader, or a thousand ranks would ask a million times
        keys = [f"{name}/{other}" for other in range(ranks or world_size())]
        _poll(keys, seconds)
        own.set(
            name, json.dumps([json.loads(own.get(k)) if own.check([k]) else None for k in keys])
        )
    if not _poll([name], 2 * seconds):
        raise dist.DistStoreError(f"rank 0 has not answered in {2 * seconds:g} s")
    return json.loads(own.get(name))


def _poll(keys: list[str], seconds: float) -> bool:
    """Return whether the keys came in time. A long wait asks less often."""
    started = time.monotonic()
    while not store().check(keys):
        if (waited := time.monotonic() - started) > seconds:
            return False
        time.sleep(min(0.01 + waited / 10, 0.25))
    return True


def use_device(device: torch.device) -> None:
    _connection.device = device


def connect(waiting: timedelta) -> None:
    """Start the collectives. Each may wait so long for the other ranks."""
    assert _connection.collectives_store is not None
    _connection.collectives_store.set_timeout(waiting)
    # A later group does not inherit the first one's time-out, and DeepSpeed gives its own none.
    vars(dist.distributed_c10d).update(default_pg_timeout=waiting, default_pg_nccl_timeout=waiting)
    dist.init_process_group(
        dist.get_default_backend_for_device(device()),
        store=_connection.collectives_store,
        rank=rank(),
        world_size=world_size(),
    )


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _host_group.cache_clear()
    _connection.store = _connection.collectives_store = None


def is_connected() -> bool:
    return _connection.store is not None


def store() -> dist.Store:
    """Return the job's keys and values, through which threads can speak beside the collectives.

    They share one connection, so none may block it: no `wait`, and no `get` before `check`.
    """
    assert _connection.store is not None
    return _connection.store


def rank() -> int:
    return _connection.rank


def attempt() -> str:
    """Return a name for this start of the job, which is the same on every rank."""
    return _connection.attempt


def world_size() -> int:
    return len(topology().ranks)


def device() -> torch.device:
    return _connection.device


def topology() -> Topology:
    return _connection.topology


def ranks_by_host() -> list[tuple[str, list[int]]]:
    return topology().by_host()


def host_ranks() -> list[int]:
    return topology().on_host_of(rank())


def own_cores() -> int:
    """Return this rank's share of its host's cores."""
    return min(cores := topology().cores_of(rank()), environment.allotted_cores() or cores)


def size(scope: Scope) -> int:
    return world_size() if scope == "job" else len(host_ranks())


def name(rank: int) -> str:
    return names([rank])


def names(ranks: Sequence[int]) -> str:
    return topology().names(list(ranks))


def group(scope: Scope) -> dist.ProcessGroup | None:
    """Every rank must make its first call for a scope at the same point."""
    return None if scope == "job" else _host_group()


@cache
def _host_group() -> dist.ProcessGroup:
    members = [ranks for _, ranks in ranks_by_host()]
    own, _ = dist.new_subgroups_by_enumeration(members)
    assert isinstance(own, dist.ProcessGroup)
    return own


def all_gather(tensor: Tensor, scope: Scope = "job") -> Tensor:
    """Return every rank's `tensor`, as `(ranks, ...)`."""
    if (ranks := dist.get_world_size(group(scope))) == 1:
        return tensor[None]
    gathered = tensor.new_empty((ranks, *tensor.shape))
    with waiting_for_others.timing(tensor.device):
        gather = getattr(dist, GATHER_INTO_ONE)
        gather(gathered.view(-1), tensor.contiguous().view(-1), group(scope))
    return gathered


def all_sum(tensor: Tensor, scope: Scope = "job") -> Tensor:
    """Return the sum over the ranks, on the tensor's own device. May overwrite `tensor`."""
    if world_size() == 1:
        return tensor
    total = tensor.to(device())  # offloaded state is on the CPU, which NCCL cannot read
    dist.all_reduce(total, group=group(scope))
    return total.to(tensor.device)


def group_name(scope: Scope) -> str:
    """For the two functional collectives, which compiled code can hold."""
    return str((group(scope) or dist.distributed_c10d._get_default_group()).group_name)


def traceable_all_gather(tensor: Tensor, group: str, ranks: int) -> Tensor:
    functional = torch.ops._c10d_functional
    gathered = functional.all_gather_into_tensor(tensor.flatten(), ranks, group)
    return functional.wait_tensor(gathered).view(ranks, *tensor.shape)


def traceable_all_sum(tensor: Tensor, group: str) -> Tensor:
    functional = torch.ops._c10d_functional
    return functional.wait_tensor(functional.all_reduce(tensor.contiguous(), "sum", group))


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
