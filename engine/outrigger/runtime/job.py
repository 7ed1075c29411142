"""A rank's life: joining the job, and leaving it with at most one message for the whole job."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from outrigger.runtime import collectives, logs, stopping
from outrigger_data.errors import UserError

TIMEOUT = timedelta(minutes=30)
"""How long a rank waits in a collective. It covers a download or a save on a slow disk."""

LINGER_SECONDS = 5.0
MOST_DEFAULT_WORKERS = 16


def is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def check_ranks(asked: int | None) -> None:
    if asked not in (None, collectives.world_size()):
        raise UserError(
            f"--ranks {asked}, but the launcher started {collectives.world_size()}; "
            "leave --ranks out"
        )


def cores_per_rank() -> int:
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, len(psutil.Process().cpu_affinity() or [0]) // local_ranks)


def default_workers() -> int:
    """On a CPU the model needs the cores."""
    return min(cores_per_rank(), MOST_DEFAULT_WORKERS) if collectives.uses_gpu() else 1


def join() -> dist.Store:
    """Meet the other ranks, and return the store that they share."""
    stopping.launchers()
    device = collectives.device()
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        # fp32 must be fp32: TF32 would put SEED's target off, at a temperature of 1e-4.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    else:
        # Gloo's polling thread otherwise pre-empts the thread that it is waiting for, which makes a
        # small all-reduce six times slower when every core is in use.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores_per_rank())  # otherwise every rank takes every core
    store, rank, ranks = next(dist.rendezvous("env://", timeout=TIMEOUT))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore("collectives", store),
        rank=rank,
        world_size=ranks,
        timeout=TIMEOUT,
    )
    return dist.PrefixStore("outrigger", store)


def run_rank(work: Callable[[], None]) -> int:
    """Run `work` as one rank of a launched job. If it fails, the process ends here."""
    try:
        store = join()
    except dist.DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT')}"
        raise UserError(
            f"the ranks could not meet at {address} ({_first_line(error)}); "
            "check --master_addr, or choose another --master_port"
        ) from None
    logs.start(collectives.rank())
    try:
        work()
        collectives.barrier()
    except KeyboardInterrupt:
        _fail(store, "interrupted", 130)
    except Exception as error:
        _fail(store, _describe(error), 1)
    dist.destroy_process_group()
    return 0


def _describe(error: Exception) -> str:
    rank = collectives.rank()
    if isinstance(error, UserError | OSError):
        return f"error: {error}"
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"error: rank {rank} ran out of memory. Halve --batch-size and double --grad-accum, "
            "add --activation-checkpointing, or use a higher ZeRO stage"
        )
    if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
        return f"error: rank {rank} lost contact with another rank ({_first_line(error)})"
    return f"rank {rank} failed:\n{traceback.format_exc()}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _fail(store: dist.Store, message: str, code: int) -> NoReturn:
    """The first rank to fail speaks for the job: later failures are the same, or follow from it."""
    ranks, deadline = collectives.world_size(), time.monotonic() + LINGER_SECONDS
    # The store lives in rank 0. If it is gone, rank 0 has spoken or the launcher will, and the
    # C++ stack that PyTorch prints about it would bury their message.
    terminal = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with contextlib.suppress(dist.DistError, KeyboardInterrupt):
        if store.add("failed", 1) == 1:
            os.write(terminal, f"{message}\n".encode(errors="backslashreplace"))
            store.set("reported", "1")
        # A launcher kills the whole job when a rank exits, so none may go before the message is
        # out; and rank 0 stays a little, so that the others can still ask it.
        waits_for = ranks if collectives.rank() == 0 else 1
        while time.monotonic() < deadline and not (
            store.check(["reported"]) and store.add("leaving", 0) >= waits_for - 1
        ):
            time.sleep(0.05)
        store.add("leaving", 1)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(code)  # a normal exit would wait for collectives that will never finish
