"""What the ranks say to each other. None of it carries a gradient."""

import os
from collections.abc import Iterable
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank()


def world_size() -> int:
    return dist.get_world_size()


def uses_gpu() -> bool:
    return os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()


@cache
def device() -> torch.device:
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if uses_gpu() else "cpu")


def all_gather(tensor: Tensor) -> Tensor:
    """Return every rank's `tensor`, as `(ranks, ...)`."""
    if world_size() == 1:
        return tensor[None]
    gathered = tensor.new_empty((world_size(), *tensor.shape))
    dist.all_gather(list(gathered.unbind()), tensor.contiguous())
    return gathered


def all_sum(tensor: Tensor) -> Tensor:
    """Return the sum over the ranks, on the tensor's own device. May overwrite `tensor`."""
    if world_size() == 1:
        return tensor
    total = tensor.to(device())  # offloaded state is on the CPU, which NCCL cannot read
    dist.all_reduce(total)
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
