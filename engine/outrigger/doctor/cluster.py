"""The checks that the ranks make together: devices, collectives, a shared folder, and training."""

import io
import json
import math
import shutil
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from outrigger.doctor.findings import Finding
from outrigger.runtime.distributed import collectives, devices
from outrigger.runtime.launch import job
from outrigger.training.recipes import resolve
from outrigger_data.shards.writer import Sample, write_dataset

GRADIENT_BYTES = 40_000_000
"""As much as one of the named configs' buckets holds in fp32."""

REPEATS = 5
LEAST_BANDWIDTH = 1e9
"""Below this, in bytes a second, GPUs would spend much of a step in waiting for gradients."""

STEPS, ROWS = 4, 4
TINY = {"arch": "test_resnet", "cropsize": 32, "moco_dim": 16, "moco_mlp_dim": 32}


def device() -> Finding:
    own, hosts = job.take_device(), collectives.ranks_by_host()
    where = "ranks: " + ", ".join(f"{len(ranks)} on {host}" for host, ranks in hosts)
    cores = f"cores a rank: {collectives.own_cores()}"
    if own.type == "cpu":
        return Finding(True, f"CPU; {where}; {cores}")
    name = devices.gpus().get_device_properties(own.index).name
    free, total = devices.gpus().mem_get_info(own)
    detail = f"{name}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free; {where}; {cores}"
    if free < 0.8 * total:
        return Finding(True, detail, "another process is using this GPU; `nvidia-smi` names it")
    return Finding(True, detail, job.HIDDEN_GPUS if collectives.topology().hides_gpus() else None)


def collective_operations() -> Finding:
    job.connect()
    ranks, own = collectives.world_size(), collectives.device()
    number = torch.tensor([float(collectives.rank())], device=own)
    gathered = collectives.all_gather(number).flatten().tolist()
    summed = collectives.all_sum(number.repeat(GRADIENT_BYTES // 4))
    if gathered != list(range(ranks)) or not (summed == ranks * (ranks - 1) / 2).all():
        advice = "try NCCL_P2P_DISABLE=1, and have the hosts' ACS and IOMMU settings checked"
        return Finding(False, "a collective gave wrong values", advice)
    if ranks == 1:
        return Finding(True, "one rank has nothing to send")
    latency, seconds = _all_reduce_seconds(number), _all_reduce_seconds(summed)
    bandwidth = 2 * (ranks - 1) / ranks * GRADIENT_BYTES / seconds  # NCCL's "bus bandwidth"
    detail = f"all-reduce: {bandwidth / 1e9:.2f} GB/s; {latency * 1e3:.2f} ms for one number"
    if own.type != "cpu" and bandwidth < LEAST_BANDWIDTH:
        advice = "NCCL_DEBUG=INFO shows whether NCCL found InfiniBand and NVLink"
        return Finding(True, f"{detail}, which is slow for GPUs", advice)
    return Finding(True, detail)


def _all_reduce_seconds(tensor: torch.Tensor) -> float:
    collectives.barrier()
    started = time.perf_counter()
    for _ in range(REPEATS):
        collectives.all_sum(tensor.zero_())
    tensor[0].item()  # a GPU has only queued the work
    return (time.perf_counter() - started) / REPEATS


class TrialRuns:
    """Short real runs, in a scratch folder that rank 0 makes."""

    def __init__(self, parent: Path, seconds: float) -> None:
        self.seconds = seconds
        self.folder = parent.absolute() / f"outrigger-doctor-{collectives.attempt()[:8]}"

    def shared_folder(self) -> Finding:
        problem = None
        if collectives.rank() == 0:
            try:
                self.folder.mkdir()
                _write_noise(self.folder / "shards", STEPS * ROWS * collectives.world_size())
            except OSError as error:
                problem = f"{self.folder.parent} cannot be written to ({error.strerror})"
        advice = "give --output-dir a folder that all hosts share and you may write to"
        if problem := collectives.exchange("doctor/written", problem, self.seconds)[0]:
            return Finding(False, problem, advice)
        deadline = time.monotonic() + self.seconds / 3
        while not (self.folder / "shards").exists():
            if time.monotonic() > deadline:
                return Finding(
                    False, f"rank 0's files in {self.folder.parent} are not seen", advice
                )
            time.sleep(0.1)
        return Finding(True, f"all ranks see {self.folder.parent}")

    def train(self, ds_config: str) -> Finding:
        from outrigger.checkpoint.format import find_checkpoint
        from outrigger.training.run import train  # imports DeepSpeed
        from outrigger.training.run_folder import METRICS

        run, on_cpu = self.folder / ds_config, collectives.device().type == "cpu"
        values = TINY | {"data": self.folder / "shards", "output_dir": run, "ds_config": ds_config}
        values |= {"batch_size": ROWS * collectives.world_size(), "iters": STEPS, "workers": 1}
        values["compile"] = False  # which would take longer than all the checks
        # Not fp16, whose first steps are skipped while it finds its loss scale.
        has_bf16 = not on_cpu and devices.has_bf16()
        values |= {"precision": "bf16" if has_bf16 else "fp32", "warmup_epochs": 0}
        train(resolve(values))
        if collectives.rank() != 0:
            return Finding(True, "")
        steps = [json.loads(line) for line in (run / METRICS).read_bytes().splitlines()]
        if any(step["skipped"] or not math.isfinite(step["loss"] or math.nan) for step in steps):
            advice = "reinstall PyTorch; if it stays so, have the hardware checked"
            return Finding(False, "a tiny network's loss or gradient is not finite", advice)
        find_checkpoint(run)
        what = f"{STEPS} steps of training with {ds_config} in {values['precision']}"
        return Finding(True, f"{what}, and a checkpoint")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _write_noise(shards: Path, count: int) -> None:
    random, samples = np.random.default_rng(0), []
    for number in range(count):
        pixels = random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((48, 48)).save(file := io.BytesIO(), "jpeg")
        samples.append(Sample((file.getvalue(),), ("jpg",), None, str(number)))
    write_dataset(samples, shards)
