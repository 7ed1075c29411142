"""What a launcher tells a rank about its place in the job."""

import os
import re
import socket

import psutil
import torch

SLURM_PORTS = range(15_000, 30_000)
"""Below those that Linux hands out by itself."""


def is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def adopt_slurm() -> None:
    """Make each of the tasks that `srun` started a rank, unless another launcher lies between.

    A batch script, an interactive shell and a lone task are no ranks: they start their own.
    """
    env = os.environ
    if is_launched() or int(env.get("SLURM_STEP_NUM_TASKS", 1)) < 2 or "SLURM_PTY_PORT" in env:
        return
    # With --gpus-per-task, every task sees just its own GPU, as number 0.
    local_rank = "0" if torch.cuda.device_count() == 1 else env["SLURM_LOCALID"]
    local_size = tasks_on_nodes(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK=local_rank,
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


def cores_per_rank() -> int:
    cores = len(psutil.Process().cpu_affinity() or [0])
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    is_task = os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ.get("WORLD_SIZE", "")
    if is_task and "SLURM_CPUS_PER_TASK" in os.environ:  # srun may have divided the cores already
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, cores // local_ranks)
