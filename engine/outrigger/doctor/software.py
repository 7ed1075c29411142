"""The checks of what is installed on a host."""

import importlib
import os
import platform
import shutil
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from outrigger.doctor.findings import Finding, failure
from outrigger.models.encoders import first_line
from outrigger.runtime.distributed import collectives, devices
from outrigger.runtime.launch import job
from outrigger_data.errors import UserError

SHOWN = ("outrigger-ssl", "torch", "torchvision", "deepspeed", "timm")
FOR_SHARDING = ("tifffile", "imagecodecs", "pyarrow")
"""Large, and of no use to a host that only trains."""

SHARED_MEMORY = Path("/dev/shm")
WORKER_BYTES = 4 * 32 * 2 * 224 * 224 * 3
"""A loader's worker holds about four pieces of 32 rows. These have two views."""


def versions(seconds: float) -> Finding:
    installed = {"Python": platform.python_version()}
    installed |= {name: metadata.version(name) for name in SHOWN}
    detail = ", ".join(f"{name} {version}" for name, version in installed.items())
    everyones = collectives.exchange("doctor/installed", detail, seconds)

    for needed in map(Requirement, metadata.requires("outrigger-ssl") or ()):
        if needed.marker is None and needed.name not in FOR_SHARDING:
            found = next((one.version for one in metadata.distributions(name=needed.name)), None)
            if found is None or not needed.specifier.contains(found, prereleases=True):
                problem = f"{needed.name} is {found or 'missing'}"
                return Finding(False, problem, f"run `pip install '{needed}'`")
    try:
        importlib.import_module("torchvision")
    except (ImportError, RuntimeError, OSError) as error:
        problem = f"torchvision does not load beside this PyTorch ({first_line(error)})"
        return Finding(False, problem, "install torch and torchvision in one pip command")
    if detail != everyones[0]:
        return Finding(
            True, f"{detail}; rank 0 has {everyones[0]}", "give the hosts one environment"
        )
    return Finding(True, detail)


def driver(asked_device: str) -> Finding:
    try:
        if not devices.count_gpus(asked_device):
            return Finding(True, "not needed on the CPU")
    except UserError as error:
        return failure(str(error))
    version = devices.driver_version() or "of an unknown version"
    return Finding(True, f"{version}, with PyTorch's build for CUDA {torch.version.cuda}")


def shared_memory() -> Finding:
    ranks = len(collectives.host_ranks())
    workers = ranks * job.default_workers()
    needed, free = workers * WORKER_BYTES, shutil.disk_usage(SHARED_MEMORY).free
    detail = (
        f"{free / 1e6:,.0f} MB free in {SHARED_MEMORY}; {workers} loader workers need about "
        f"{needed / 1e6:,.0f} MB at 224 px"
    )
    if free < needed:
        return Finding(False, detail, "enlarge it (Docker's --shm-size), or use fewer --workers")
    return Finding(True, detail)


def compiler() -> Finding:
    """PyTorch builds a CPU's kernels as C++, and Triton builds a GPU's launchers as C."""
    variable, usual = ("CXX", "g++") if collectives.device().type == "cpu" else ("CC", "gcc")
    name = os.environ.get(variable, usual)
    if path := shutil.which(name):
        return Finding(True, f"{path}, for --compile; offload needs none")
    advice = f"for --compile, install {usual} or name a compiler in {variable}"
    return Finding(
        True, f"{name} is missing; only --compile needs it, and offload does not", advice
    )
