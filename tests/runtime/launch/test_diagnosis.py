"""The libraries' errors, worded as they word them, get their own cause and advice."""

import errno

import pytest
import torch
import torch.distributed as dist

from outrigger.runtime.launch.diagnosis import exhausted_memory, explain
from outrigger_data.errors import UserError

SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed. "
CUDA = "ncclUnhandledCudaError: Call to CUDA function failed."


def nccl(kind, cause):
    return dist.DistBackendError(
        "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled system "
        f"error (run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9\n{kind}\n"
        f"Last error:\n{cause}\nException raised from create at NCCLUtils.cpp:94\nframe #0: c10"
    )


@pytest.mark.parametrize(
    ("kind", "cause", "advice"),
    [
        (SYSTEM, "socketStartConnect: Connect to 172.17.0.1<4021> failed", "NCCL_SOCKET_IFNAME"),
        (SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-Ab", "--shm-size"),
        (SYSTEM, "Call to ibv_reg_mr failed with error Cannot allocate memory", "`ulimit -l`"),
        (CUDA, "Cuda failure 101 'invalid device ordinal'", "--gpu-bind=none"),
        (SYSTEM, "something new", "NCCL_DEBUG=INFO shows more"),
    ],
)
def test_nccls_error_keeps_its_cause(kind, cause, advice):
    line = explain(nccl(kind, cause), "rank 3 on b")
    assert line.startswith("NCCL failed in rank 3 on b (")
    assert cause in line
    assert advice in line.partition("); ")[2]
    assert not any(word in line for word in ("\n", "frame #", "GLOO", "lost contact"))


def real_failure_to_allocate():
    with pytest.raises(RuntimeError) as error:
        torch.empty(1 << 60, dtype=torch.uint8)
    return error.value


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "GPU"),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported"), "GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), "GPU"),
        (nccl(CUDA, "Cuda failure 2 'out of memory'"), "GPU"),
        (real_failure_to_allocate(), "host"),
        (MemoryError(), "host"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "host"),
        (UserError("a loader's worker cannot get shared memory (Cannot allocate memory)"), None),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
    ],
)
def test_running_out_of_memory_is_known_in_all_its_forms(error, memory):
    assert exhausted_memory(error) == memory
    assert (f"ran out of {memory} memory" in (explain(error, "rank 0") or "")) == bool(memory)
