"""From the libraries' exceptions to their cause, and what to do about it."""

import errno
import re
from typing import Literal

import torch
import torch.distributed as dist

from outrigger.models.encoders import first_line

# Only PyTorch's own allocator raises OutOfMemoryError. CUDA, cuBLAS, cuDNN and NCCL allocate too.
_GPU_IS_FULL = re.compile(
    r"CUDA (driver )?error: out of memory|Cuda failure (2 )?'out of memory'|Failed to CUDA calloc"
    r"|CU(BLAS|DNN)_STATUS_(ALLOC_FAILED|INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)"
)
_HOST_IS_FULL = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
)

_NCCL_ADVICE = {
    r"/dev/shm|shared memory segment": "enlarge /dev/shm (Docker's --shm-size)",
    r"Duplicate GPU": "start one rank for each GPU",
    r"invalid device ordinal|ByPciBusId|peer access": (
        "let each rank see all of its host's GPUs: under SLURM, give srun --gpu-bind=none"
    ),
    r"ibv_|NET/IB": (
        "check InfiniBand, NCCL_IB_HCA and `ulimit -l`; NCCL_IB_DISABLE=1 shows whether it is the "
        "cause"
    ),
    r"ncclRemoteError": "see whether another rank or its host has died",
    r"socket[A-Z]|[Ss]ocket interface|NET/Socket": (
        "name the network that joins the hosts in NCCL_SOCKET_IFNAME"
    ),
}


def exhausted_memory(error: BaseException) -> Literal["GPU", "host"] | None:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "host"
    if not isinstance(error, RuntimeError):
        return None
    if _HOST_IS_FULL.search(str(error)):
        return "host"
    if isinstance(error, torch.OutOfMemoryError) or _GPU_IS_FULL.search(str(error)):
        return "GPU"
    return None


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo/transport" in str(error)


def explain(error: Exception, who: str) -> str | None:
    """Return one line on a failure of the rank `who`, if it is of a known kind."""
    text = str(error)
    if memory := exhausted_memory(error):
        advice = {
            "GPU": "Halve --batch-size and double --grad-accum, add --activation-checkpointing, "
            "or use a higher ZeRO stage",
            "host": "Ask for more, or use fewer --workers, a smaller --batch-size, or no offload",
        }
        return f"{who} ran out of {memory} memory. {advice[memory]}"
    if text.startswith("DataLoader worker"):
        return (
            f"a loader's worker of {who} has died ({first_line(error)}); if the host ran out of "
            "memory, use fewer --workers"
        )
    if "NCCL" in text and isinstance(error, RuntimeError):
        return _explain_nccl(text, who)
    if is_lost_contact(error):
        return f"{who} lost contact with another rank ({first_line(error)})"
    return None


def _explain_nccl(text: str, who: str) -> str:
    """The first line gives only a place in PyTorch's source. The kind and the cause follow it."""
    lines = text.partition("Exception raised from")[0].strip().splitlines()
    cause = " ".join(" ".join(lines[1:] or lines).replace("Last error:", "").split())
    found = (advice for sign, advice in _NCCL_ADVICE.items() if re.search(sign, cause))
    return f"NCCL failed in {who} ({cause}); {next(found, 'NCCL_DEBUG=INFO shows more')}"
