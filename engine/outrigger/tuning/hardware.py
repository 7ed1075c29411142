"""The ranks to tune for, and how they are started."""

import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from outrigger.runtime.distributed import devices
from outrigger_data.errors import UserError

USABLE_SHARE = 0.9
"""The default budget leaves the rest to the driver, NCCL and fragmentation, or to the system."""

THIS_HOST = ("localhost", "127.0.0.1", socket.gethostname())
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Hardware:
    ranks: int
    on_gpu: bool
    hosts: dict[str, int] = field(default_factory=dict)
    """Each one's slots. Empty for `outrigger train` on this machine."""

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.on_gpu else "cpu")

    @property
    def ranks_on_a_host(self) -> int:
        return min(self.hosts.values(), default=self.ranks)

    @property
    def is_this_machine(self) -> bool:
        return len(self.hosts) < 2 and all(host in THIS_HOST for host in self.hosts)

    def deepspeed_flags(self, hostfile: Path) -> list[str]:
        """Return the `deepspeed` command's flags, up to the module's name."""
        if self.is_this_machine:  # a hostfile makes DeepSpeed try ssh, even to this machine
            way = ["--no_ssh_check", "--master_addr", "127.0.0.1"]
        else:  # and it would start a lone host's ranks here, whatever its name
            way = ["--force_multi"] * (len(self.hosts) == 1)
        return ["--hostfile", str(hostfile), *way, "--no_local_rank", "--module"]

    def hostfile_text(self) -> str:
        return "".join(f"{host} slots={slots}\n" for host, slots in self.hosts.items())

    def gpu_names(self) -> list[str]:
        """Return the model of the GPUs, where this machine shows it."""
        is_shown = self.on_gpu and _usable_gpus()
        return [devices.gpus().get_device_properties(0).name] if is_shown else []

    def usual_budget(self) -> int:
        """Return a rank's share of this machine. Other hosts are taken to have its GPUs."""
        if self.on_gpu and _usable_gpus():
            return int(USABLE_SHARE * devices.gpus().get_device_properties(0).total_memory)
        if self.on_gpu or not self.is_this_machine:
            raise UserError("this machine does not show a rank's memory; give it, as --memory 80GB")
        memory = psutil.virtual_memory().available
        if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()).isdecimal():
            memory = min(memory, int(limit))
        return int(USABLE_SHARE * memory / self.ranks)


def _usable_gpus() -> int:
    """A login node's own GPU may be unusable, and is no reason not to plan for other hosts."""
    try:
        return devices.count_gpus("auto")
    except UserError:
        return 0


def find_hardware(
    ranks: int | None, hostfile: Path | None, device: str, measures: bool
) -> Hardware:
    hosts = read_hostfile(hostfile) if hostfile else {}
    is_here = Hardware(1, False, hosts).is_this_machine
    gpus = (
        devices.count_gpus(device) if is_here and measures else _usable_gpus() * (device != "cpu")
    )
    if hosts and ranks not in (None, total := sum(hosts.values())):
        raise UserError(f"--ranks {ranks}, but {hostfile} has {total} slots; leave --ranks out")
    ranks = sum(hosts.values()) or ranks or max(gpus, 1)
    # A plan for other machines, or for more ranks than this one has cores, is a plan for GPUs.
    elsewhere = not is_here or (not measures and ranks > len(os.sched_getaffinity(0)))
    on_gpu = bool(gpus) or elsewhere if device == "auto" else device == "cuda"
    if measures and is_here and on_gpu and ranks > gpus:
        raise UserError(
            f"{ranks} GPU ranks cannot be tried on this machine's {gpus} GPUs; "
            "plan with --estimate-only, or name other hosts with --hostfile"
        )
    return Hardware(ranks, on_gpu, hosts)


def read_hostfile(path: Path) -> dict[str, int]:
    """Return each host's slots. It refuses what DeepSpeed's launcher would misread."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise UserError(f"--hostfile {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"--hostfile {path} is not UTF-8 text; save it as that") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        match = re.fullmatch(r"(\w[\w.@:-]*)\s+slots=([1-9][0-9]*)(\s+\S+=\S+)*", entry)
        if not match:
            raise UserError(
                f"{path}, line {number}, is {entry!r}; write a host and its GPUs, as in "
                "`node-1 slots=8`"
            )
        if match[1] in hosts:
            raise UserError(
                f"{path}, line {number}, names {match[1]} again; give each host one line"
            )
        hosts[match[1]] = int(match[2])
    if not hosts:
        raise UserError(f"--hostfile {path} names no host; write lines such as `node-1 slots=8`")
    return hosts
