"""Measure Outrigger's speed and memory, and print the tables of docs/performance.md.

    python benchmarks/bench.py [PART ...] [--photos DIR]

Contenders take turns within one run. A ratio is the median over the rounds, followed by the lowest
and the highest. Except for the loader, it is wall time: leave the machine alone meanwhile.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from photos import choose_photos, write_photos
from runs import Plan
from timing import say

from outrigger.data.views import prepare_worker
from outrigger.runtime.distributed import devices, logs
from outrigger.runtime.launch import job, launcher
from training import CASES, CONTENDERS, measure_training

PARTS = {
    "start": "a one-step run beside the imports, and the answer to a mistyped flag",
    "loader": "the loader's CPU time, beside PIL, lightly and DALI",
    "training": "each method beside plain PyTorch, and its FLOP/s",
    "dinov2": "DINOv2 on the CPU, beside lightly-train if --rival names it",
    "counts": "a step's kernel launches and calculated time on a GPU",
    "zero": "time and model state for each stage, on two ranks",
    "update": "LARS, the teacher's update and a save, for ResNet-50",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:10}{text}" for name, text in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--photos", type=Path, metavar="DIR", help="default: generated JPEGs")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--batch-size", type=int, help="for every case, over all ranks")
    parser.add_argument("--cropsize", type=int, default=224, help="for training; default: 224")
    parser.add_argument("--precision", choices=("auto", "fp16", "bf16", "fp32"), default="auto")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="for training; default: all")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        help="for training; default: all on a GPU, and the two that do not compile on a CPU",
    )
    parser.add_argument("--rival", metavar="PYTHON", help="one that has lightly-train")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)  # its folder and its parts
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.batch_size is not None and arguments.batch_size < 2:
        parser.error("--batch-size must be 2 or more")
    if arguments.photos and not choose_photos(arguments.photos):
        parser.error(f"no JPEG files under {arguments.photos}")
    return arguments


def plan_in(folder: Path, arguments: argparse.Namespace) -> Plan:
    photos = choose_photos(arguments.photos or folder / "photos")
    settings = {name: getattr(arguments, name) for name in ("cropsize", "precision")}
    return Plan(folder, photos, arguments.rounds, arguments.batch_size, settings)


def as_rank(arguments: argparse.Namespace) -> None:
    # This imports DeepSpeed, which must wait until the rank has joined.
    from overheads import measure_update_and_save, measure_zero

    logs.console.quiet = True
    prepare_worker()  # a run's loader does this, and the rank's own allocations gain from it
    work = {"zero": measure_zero, "update": measure_update_and_save}
    for part in arguments.as_rank[1].split(","):
        work[part](plan_in(Path(arguments.as_rank[0]), arguments))


def main() -> int:
    arguments = parse()
    if arguments.as_rank:
        return job.run_rank(lambda: as_rank(arguments))

    parts = arguments.parts or list(PARTS)
    gpus = devices.count_gpus("auto")
    say(
        f"{len(psutil.Process().cpu_affinity())} cores "
        f"({torch.backends.cpu.get_cpu_capability()}), "
        f"{f'{gpus} × {torch.cuda.get_device_name()}' if gpus else 'no GPU'}, "
        f"PyTorch {torch.__version__}, {'given' if arguments.photos else 'generated'} JPEGs. "
        f"Rounds: {arguments.rounds}; a figure is their median (lowest–highest)."
    )
    # The launcher keeps a script's own folder off its path.
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *inherited])
    with tempfile.TemporaryDirectory(prefix="outrigger-bench-") as name:
        if not arguments.photos:
            write_photos(Path(name, "photos"))
        plan = plan_in(Path(name), arguments)
        if "start" in parts:
            from start_up import measure_start

            measure_start(arguments.rounds, Path(name))
        if "loader" in parts:
            from loader import measure_loader

            measure_loader(plan.photos, arguments.rounds, Path(name))
        if "training" in parts:
            cases = arguments.cases or [case for case in CASES if gpus or case != "dinov2"]
            names = arguments.contenders or (list(CONTENDERS) if gpus else ["baseline", "eager"])
            # The baseline's SyncBatchNorm refuses CPU tensors, so on CPUs it trains on one rank.
            measure_training(plan, cases, names, max(gpus, 1))
        if "dinov2" in parts:
            from dinov2_speed import measure_dinov2

            measure_dinov2(arguments.rival, arguments.photos, arguments.rounds, arguments.precision)
        if "counts" in parts:
            from step_counts import measure_counts

            measure_counts()
        if gpus == 1 and "zero" in parts:
            say("The ZeRO stages are not compared: that takes two GPUs.")
        ranks, group = (1, ["update"]) if gpus == 1 else (2, ["zero", "update"])
        if chosen := ",".join(part for part in group if part in parts):
            return launcher.launch([__file__, *sys.argv[1:], "--as-rank", name, chosen], ranks)
    return 0


if __name__ == "__main__":
    sys.exit(main())
