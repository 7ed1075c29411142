"""Asynchronous copies between the host and the device, and prefetching on a side stream."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pageable memory, even a few bytes would wait for all that the device has queued."""
    if device.type in ("cpu", "meta"):
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Return a function that gives the tensors on the CPU. It waits for no work queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cpu:
        return lambda: copies
    arrived = torch.get_device_module(tensors[0].device).current_stream().record_event()

    def finish() -> list[Tensor]:
        arrived.synchronize()
        return copies

    return finish


def prefetched(
    uploads: Iterable[T], tensors_of: Callable[[T], Iterable[Tensor]], device: torch.device
) -> Iterator[T]:
    """Take each of `uploads` one turn early, on a side stream, so its copies overlap the work."""
    if device.type == "cpu":
        yield from uploads
        return
    streams, source = torch.get_device_module(device), iter(uploads)
    side = streams.Stream()

    def start() -> tuple[T | None, torch.Event]:
        with streams.stream(side):
            return next(source, None), side.record_event()

    item, arrived = start()
    while item is not None:
        try:
            coming: tuple[T | None, torch.Event] | Exception = start()
        except Exception as error:  # it belongs to the next turn: this one may have a save to make
            coming = error
        streams.current_stream().wait_event(arrived)
        for tensor in tensors_of(item):  # or the side stream could reuse its memory too early
            tensor.record_stream(streams.current_stream())
        yield item
        if isinstance(coming, Exception):
            raise coming
        item, arrived = coming
