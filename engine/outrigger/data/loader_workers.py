"""DataLoader workers with shared memory, which fail in one clear line instead of hanging."""

import gc
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from outrigger.data.rendering import prepare_worker
from outrigger_data.errors import UserError
from outrigger_data.stop_signals import SIGNALS

Task = TypeVar("Task")
Result = TypeVar("Result")

PIECE_BYTES = 64 << 20
"""Workers hand a batch over in pieces of at most so many bytes, or of one row."""


@contextmanager
def in_workers(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    device: torch.device,
    ahead: int = 0,
) -> Iterator[Iterator[Result]]:
    """Start at once, and give the results in order, with at least `ahead` tasks under way.

    Copy a result's `pixel_buffer` before taking the next, for the workers write over it: new
    shared memory costs as much as a seventh of the rendering.
    """
    prepare_worker()  # with no workers, this process does the work
    queued = max(2, math.ceil(ahead / max(workers, 1)))
    # The workers take turns, and each is at most `queued` tasks past its latest result.
    buffers = queued + 1
    answers = iter(
        DataLoader(
            _Work(work, deque(maxlen=buffers)),
            batch_size=None,
            sampler=tasks,
            num_workers=workers,
            prefetch_factor=queued if workers else None,
            pin_memory=device.type != "cpu",
            # The workers inherit their work and its shared counters. Python 3.14 would pickle them.
            multiprocessing_context="fork" if workers else None,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or it would take a seed from the global one
        )
    )
    # While a result lives, its buffer stays mapped here, and is not faulted in again when reused.
    mapped = deque[Result](maxlen=workers * buffers if device.type == "cpu" else 0)

    def result_of(answer: Result | UserError) -> Result:
        if isinstance(answer, UserError):
            raise answer
        mapped.append(answer)
        return answer

    try:
        yield map(result_of, answers)
    finally:
        if workers:
            answers._shutdown_workers()  # type: ignore[attr-defined]


def pixel_buffer(size: int) -> Tensor:
    """Return uint8 memory for a result. A task asks for it once.

    A worker shares it here. Left to its queue, a failure would drop the result and hang the run.
    """
    if (worker := get_worker_info()) is None:
        return torch.empty(size, dtype=torch.uint8)
    used = cast(_Work, worker.dataset).buffers
    is_free = used and len(used) == used.maxlen and len(used[0]) >= size
    used.append(pixels := used[0] if is_free else _shared_bytes(size))
    return pixels[:size]


def _shared_bytes(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8).share_memory_()
    except RuntimeError as error:
        raise UserError(
            f"a loader's worker cannot get shared memory ({error}); enlarge /dev/shm (Docker's "
            "--shm-size), raise `ulimit -n`, or use fewer --workers"
        ) from error


@dataclass
class _Work(Dataset[Any]):
    work: Callable[[Any], Any]
    buffers: deque[Tensor]
    """Those of this worker's latest tasks, the oldest first."""

    def __getitem__(self, task: Any) -> Any:
        try:
            return self.work(task)
        except (UserError, OSError) as error:
            # Returned, because PyTorch would put the worker's traceback into a raised message.
            return UserError(str(error))


def _start_worker(_: int) -> None:
    gc.freeze()  # freeing a GPU tensor among the rank's garbage would abort a forked process
    # Terminals and schedulers signal every process, but the rank needs its workers to finish the
    # step. A worker leaves when its rank does.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_with_the_rank, daemon=True).start()
    sys.excepthook = _report_unless_disconnected
    vars(multiprocessing.connection)["arbitrary_address"] = _abstract_address
    prepare_worker()


def _abstract_address(family: str) -> str:
    """Name the socket over which a worker hands its memory to the rank, after an HMAC handshake.

    Python would put it under TMPDIR. But a socket's path has at most 107 bytes, and a worker that
    cannot listen drops its results unseen. Linux's abstract namespace needs no folder.
    """
    return f"\0outrigger-{uuid.uuid4().hex}"


def _report_unless_disconnected(kind: type[BaseException], *details: Any) -> None:
    """The thread that hands memory over would print a traceback when its rank is killed."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def _leave_with_the_rank() -> None:
    """A worker holds copies of its rank's sockets, and while it lives no peer sees the rank go.

    PyTorch looks for that every 5 s, and never while the worker waits for a disk or a server.
    """
    if rank := multiprocessing.parent_process():
        rank.join()
        os._exit(1)
