"""Measure Outrigger's speed and memory, and print the tables of docs/performance.md.

    python benchmarks/bench.py [PART ...] [--photos DIR]

Contenders take turns within one run. A ratio is the median over the rounds, followed by the lowest
and the highest. Except for the loader, it is wall time: leave the machine alone meanwhile.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import torch
from photos import choose_photos, write_photos
from timing import say

from outrigger.data.views import prepare_worker
from outrigger.runtime.distributed import devices, job, launcher, logs

PARTS = {
    "start": "a one-step run beside the imports, and the answer to a mistyped flag",
    "loader": "the loader's CPU time, beside PIL, lightly and DALI",
    "training": "each method beside plain PyTorch, and its FLOP/s",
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
    parser.add_argument("--method", choices=("mocov3", "semcl", "seed"), help="train only this one")
    parser.add_argument("--compile", action="store_true", help="for Outrigger alone")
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


def as_rank(arguments: argparse.Namespace) -> None:
    # These import DeepSpeed, which must wait until the rank has joined.
    from overheads import measure_update_and_save, measure_zero
    from runs import Plan

    from training import measure_training

    logs.console.quiet = True
    prepare_worker()  # a run's loader does this, and the rank's own allocations gain from it
    folder, parts = Path(arguments.as_rank[0]), arguments.as_rank[1].split(",")
    photos = choose_photos(arguments.photos or folder / "photos")
    settings = {name: getattr(arguments, name) for name in ("cropsize", "precision", "compile")}
    plan = Plan(folder, photos, arguments.rounds, arguments.batch_size, settings)
    training = partial(measure_training, only=arguments.method)
    work = {"training": training, "zero": measure_zero, "update": measure_update_and_save}
    for part in parts:
        work[part](plan)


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
        if "start" in parts:
            from start_up import measure_start

            measure_start(arguments.rounds, Path(name))
        if "loader" in parts:
            from loader import measure_loader

            photos = choose_photos(arguments.photos or Path(name, "photos"))
            measure_loader(photos, arguments.rounds, Path(name))
        if gpus == 1 and "zero" in parts:
            say("The ZeRO stages are not compared: that takes two GPUs.")
        # The baseline's SyncBatchNorm refuses CPU tensors, so on CPUs it trains on one rank.
        paired = (1, ["update"]) if gpus == 1 else (2, ["zero", "update"])
        for ranks, group in ((max(gpus, 1), ["training"]), paired):
            if chosen := ",".join(part for part in group if part in parts):
                command = [__file__, *sys.argv[1:], "--as-rank", name, chosen]
                if code := launcher.launch(command, ranks):
                    return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
