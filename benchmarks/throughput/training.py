"""Training throughput beside plain PyTorch, eager and compiled, from JPEGs and on ready batches.

    make bench ARGS="training [--photos DIR]"

Contenders take turns within one run. A ratio is relative to the first contender: the median over
the rounds, then the lowest and the highest. It is wall time, so leave the machine alone meanwhile.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.support.images import choose_photos
from benchmarks.support.tables import print_header, print_row
from benchmarks.support.timing import ratio, take_turns
from benchmarks.throughput.contenders import Contender, Job, Plain, Plan
from outrigger.runtime.distributed import devices

CASES = {  # a title, the method, the encoder, and the batch on CPUs and on each GPU
    "vit": ("MoCo v3, ViT-S/16", "mocov3", "vit_small", 16, 128),
    "swin": ("SemCL, Swin-T", "semcl", "swin_tiny", 4, 16),
    "resnet": ("MoCo v3, ResNet-18", "mocov3", "resnet18", 32, 256),
    "seed": ("SEED, ResNet-50 to MobileNetV3", "seed", "mobilenetv3_large", 32, 256),
    "dinov2": ("DINOv2, ViT-S/14", "dinov2", "vit_small_patch14_dinov2", 16, 64),
}
WITH_DROPOUT = ("swin", "seed")
CONTENDERS = {  # and whether it is compiled
    "baseline": (Plain, False),
    "compiled-baseline": (Plain, True),
    "eager": (Contender, False),
    "compiled": (Contender, True),
}
Facts = dict[str, dict[str, Any]]


def check_losses(facts: Facts) -> None:
    first, *others = facts.values()
    tolerance = 1e-3 if first["precision"] == "fp32" else 0.05
    for theirs in others:
        pairs = zip(theirs["losses"], first["losses"], strict=True)
        if not all(abs(own / expected - 1) < tolerance for own, expected in pairs):
            raise AssertionError(f"the contenders' first losses differ: {facts}")


@contextmanager
def warmed_up(plan: Plan, names: list[str]) -> Iterator[tuple[dict[str, Job], Facts]]:
    with ExitStack() as stack:
        jobs = {}
        for name in names:
            kind, compiles = CONTENDERS[name]
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            own = {"data": folder / "shards", "output_dir": folder, "compile": compiles}
            jobs[name] = stack.enter_context(Job(kind, replace(plan, settings=plan.settings | own)))
            jobs[name].send("warm_up")
        yield jobs, {name: job.answer() for name, job in jobs.items()}
        for job in jobs.values():
            job.ask("check")


def compare(case: str, plan: Plan, names: list[str], rounds: int) -> None:
    if case in WITH_DROPOUT:  # each draws other masks, so the losses are compared without any
        with warmed_up(replace(plan, photos=[], with_dropout=False), names) as (_, facts):
            check_losses(facts)
    with warmed_up(plan, names) as (jobs, facts):
        if case not in WITH_DROPOUT:
            check_losses(facts)
        turns = {
            (name, from_jpegs): partial(job.ask, "turn", from_jpegs)
            for from_jpegs in (False, True)
            for name, job in jobs.items()
        }
        seconds = take_turns(turns, rounds)
    batch = plan.settings["batch_size"]
    for name in names:
        cells = [f"{CASES[case][0]}, batch {batch}, {facts[name]['precision']}", name]
        for from_jpegs in (True, False):
            own, first = seconds[name, from_jpegs], seconds[names[0], from_jpegs]
            cells += [f"{batch / statistics.median(own):,.4g}", ratio(first, own)]
        print_row(*cells, f"{facts[name]['peak'] / 1e9:.1f}")


def main() -> None:
    gpus = devices.count_gpus("auto")
    cases = [case for case in CASES if gpus or case != "dinov2"]
    contenders = list(CONTENDERS) if gpus else ["baseline", "eager"]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=Path, metavar="DIR", help="default: generated JPEGs")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=cases)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=contenders)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, help="for every case, over all ranks")
    parser.add_argument("--cropsize", type=int, default=224)
    parser.add_argument("--precision", choices=("auto", "fp16", "bf16", "fp32"), default="auto")
    options = parser.parse_args()
    shared = {"cropsize": options.cropsize, "precision": options.precision, "pretrained": "none"}

    # The baseline's SyncBatchNorm refuses CPU tensors, so on CPUs all train on one rank.
    hardware = f"{gpus} × {torch.cuda.get_device_name()}" if gpus else "One CPU rank"
    print(f"{hardware}, PyTorch {torch.__version__}; rounds: {options.rounds}.\n", flush=True)
    columns = "Samples/s from JPEGs", "Relative", "On ready batches", "Relative", "Peak, GB"
    print_header("Run", "Contender", *columns)
    with tempfile.TemporaryDirectory() as scratch:
        photos = choose_photos(options.photos, Path(scratch))
        for case in options.cases:
            _, method, arch, on_cpus, on_each_gpu = CASES[case]
            batch = options.batch_size or gpus * on_each_gpu or on_cpus
            plan = Plan(method, shared | {"arch": arch, "batch_size": batch}, photos, gpus or 1)
            # DINOv2 has no baseline here; dinov2.py times it beside lightly-train.
            names = [n for n in options.contenders if case != "dinov2" or "baseline" not in n]
            compare(case, plan, names, options.rounds)


if __name__ == "__main__":
    main()
