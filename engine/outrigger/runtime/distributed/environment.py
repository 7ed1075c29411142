"""The environment variables in which a launcher gives the rank and the world size."""

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

SLURM_PORTS = range(15_000, 30_000)
"""Below those that Linux hands out by itself."""


def is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


@contextmanager
def changed(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables`, and afterwards put the whole environment back as it was."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def is_rank(asked_ranks: int | None) -> bool:
    """Whether a launcher or srun has started this process as one rank of a job."""
    if asked_ranks is None:  # with --ranks, each of srun's tasks is a job of its own
        become_slurm_rank()
    return is_launched()


def become_slurm_rank() -> None:
    """Make each of the tasks that `srun` started a rank, unless another launcher lies between.

    A batch script, an interactive shell and a lone task are no ranks: they start their own.
    """
    env = os.environ
    if is_launched() or int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PTY_PORT" in env:
        return
    local_size = tasks_on_nodes(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=env["SLURM_LOCALID"],
        LOCAL_SIZE=str(local_size),
        CROSS_RANK=env["SLURM_NODEID"],
    )
    env.setdefault("MASTER_ADDR", first_node(env["SLURM_STEP_NODELIST"]))
    step = 101 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])  # jobs may share a node
    env.setdefault("MASTER_PORT", str(SLURM_PORTS[step % len(SLURM_PORTS)]))


def first_node(nodes: str) -> str:
    """Return `gpu07` for SLURM's `gpu[07-09,12],other`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def tasks_on_nodes(counts: str) -> list[int]:
    """Return `[8, 8, 4]` for SLURM's `8(x2),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def host() -> tuple[str, str]:
    """Return this host's name, and the launcher's number for it: containers may share a name."""
    return socket.gethostname(), os.environ.get("CROSS_RANK") or os.environ.get("GROUP_RANK", "0")


def allotted_cores() -> int | None:
    """Return the cores that srun gave this task, whether or not it bound the task to them."""
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("WORLD_SIZE", "")
    cores = os.environ.get("SLURM_CPUS_PER_TASK")
    return int(cores) if is_task and cores else None


def restore_visible_devices() -> None:
    """Keep a rank within the GPUs that the user or the scheduler chose. Call it before CUDA starts.

    Given a hostfile, DeepSpeed's launcher replaces CUDA_VISIBLE_DEVICES by the slots' numbers, 0
    and up, which may be other people's GPUs. Its own environment still has the choice.
    """
    with suppress(psutil.Error, KeyError):
        launcher = psutil.Process(os.getppid())
        if "deepspeed.launcher.launch" in launcher.cmdline():
            name = "CUDA_VISIBLE_DEVICES"
            os.environ[name] = slots_within(os.environ[name], launcher.environ()[name])


def missing_hostfile(launchers: Sequence[psutil.Process]) -> str | None:
    """Return the mistake, if the `deepspeed` command found no hostfile and so used one host."""
    for launcher in launchers[1:2]:
        with suppress(psutil.Error):
            words = [part for word in launcher.cmdline() for part in word.split("=", 1)]
            for flag, file in pairwise(words):
                if flag in ("--hostfile", "-H") and not Path(launcher.cwd(), file).is_file():
                    return f"--hostfile {file} does not exist; correct it, or leave it out"
    return None


def slots_within(slots: str, chosen: str) -> str:
    """Return `4,6` for the slots `0,1` of the GPUs `4,6,7`."""
    numbers, gpus = slots.split(","), [gpu.strip() for gpu in chosen.split(",")]
    if set(numbers) <= set(gpus):  # as when --include names the chosen GPUs themselves
        return slots
    if all(number.isdecimal() and int(number) < len(gpus) for number in numbers):
        return ",".join(gpus[int(number)] for number in numbers)
    return chosen  # if the ranks are too many for these, they will say so
