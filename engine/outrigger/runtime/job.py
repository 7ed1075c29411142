"""A rank's life: joining the job, doing its work, and leaving."""

import contextlib
import os
import resource
import traceback
from collections.abc import Callable
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist

from outrigger.models.encoders import first_line
from outrigger.runtime import collectives, environment, failure, launcher, logs, stopping
from outrigger_data.errors import UserError

COLLECTIVE_SECONDS = 30 * 60.0
"""A rank waits at least so long in a collective. It covers a download before the first step."""

MEETING_SECONDS = 120.0
"""And at least so long for the others to start."""

MOST_DEFAULT_WORKERS = 16


def check_ranks(asked: int | None) -> None:
    if asked not in (None, collectives.world_size()):
        raise UserError(
            f"--ranks {asked}, but the launcher started {collectives.world_size()}; "
            "leave --ranks out"
        )


def default_workers() -> int:
    """On a CPU the model needs the cores."""
    return min(environment.cores_per_rank(), MOST_DEFAULT_WORKERS) if collectives.uses_gpu() else 1


def join(timeout: float = COLLECTIVE_SECONDS) -> None:
    """Meet the other ranks."""
    stopping.launchers()
    device = collectives.device()
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cuda":
        if device.index >= (gpus := torch.cuda.device_count()):
            raise UserError(
                f"{environment.host()[0]} has more ranks than its {gpus} GPUs; give it fewer slots"
            )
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
        torch.set_num_threads(environment.cores_per_rank())  # or every rank takes every core
    # Rank 0 holds several connections from every rank, and the usual soft limit is 1,024 files.
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    collectives.connect(
        meeting=timedelta(seconds=max(timeout, MEETING_SECONDS)),
        # The watchdog must come first, since it leaves the stacks.
        waiting=timedelta(seconds=max(timeout, COLLECTIVE_SECONDS) + 60),
    )


def run_rank(work: Callable[[], None], timeout: float = COLLECTIVE_SECONDS) -> int:
    """Run `work` as one rank of a launched job. If it fails, the process ends here."""
    try:
        join(timeout)
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT')}"
        raise UserError(
            f"the ranks could not meet at {address} ({first_line(error)}); check that every host "
            "started, --master_addr and --master_port, and the network interface in "
            f"{'NCCL' if collectives.uses_gpu() else 'GLOO'}_SOCKET_IFNAME"
        ) from None
    logs.start(collectives.rank())
    try:
        with failure.watching_peers():
            work()
            collectives.barrier()
        collectives.barrier()  # no rank may go while another still watches it
    except KeyboardInterrupt:
        failure.leave("interrupted", 130)
    except Exception as error:
        failure.leave(_describe(error))
    collectives.disconnect()
    return 0


def run_alone(work: Callable[[], None]) -> None:
    """Be the only rank of a job, in a process that may be a user's program and must live on."""
    ours = launcher.rank_environment(0, 1, launcher.free_port())
    with patch.dict(os.environ, ours), logs.only_to_standard_error():
        join()
        try:
            work()
        except RuntimeError as error:
            if (message := _describe(error)).startswith("error: "):
                raise UserError(message.removeprefix("error: ")) from error
            raise
        finally:
            collectives.disconnect()


def _describe(error: Exception) -> str:
    rank = collectives.rank()
    if isinstance(error, UserError | OSError):
        return f"error: {error}"
    if isinstance(error, torch.OutOfMemoryError):
        return (
            f"error: rank {rank} ran out of memory. Halve --batch-size and double --grad-accum, "
            "add --activation-checkpointing, or use a higher ZeRO stage"
        )
    if str(error).startswith("DataLoader worker"):
        return (
            f"error: a loader's worker of {collectives.name(rank)} has died "
            f"({first_line(error)}); if the host ran out of memory, use fewer --workers"
        )
    if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
        return f"error: rank {rank} lost contact with another rank ({first_line(error)})"
    return f"rank {rank} failed:\n{traceback.format_exc()}"
