"""Start-up: whole commands beside the imports that they cannot do without.

The run is MoCo v3 with ResNet-18 at 32 px and a batch of 32, on one rank.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.support.images import write_small_shards
from benchmarks.support.tables import print_header, print_row
from benchmarks.support.timing import ratio, spread, take_turns


def seconds_of(arguments: list[str], code: int, run: Path) -> float:
    shutil.rmtree(run, ignore_errors=True)
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def measure(rounds: int, folder: Path) -> None:
    write_small_shards(folder / "small", 64)
    run = folder / "one-step"
    train = f"-m outrigger train --data {folder}/small --output-dir {run} -a resnet18".split()
    commands = {
        "Importing torch, timm and DeepSpeed": (["-c", "import torch, timm, deepspeed"], 0),
        "One step, with its save": ([*train, "--cropsize", "32", "-b", "32", "--iters", "1"], 0),
        "A mistyped flag": ([*train, "--epoch", "1"], 1),
        "A mistyped value": ([*train, "--lr", "fast"], 1),
    }
    turns = {name: partial(seconds_of, *command, run) for name, command in commands.items()}
    seconds = take_turns(turns, rounds)
    imports = next(iter(seconds.values()))
    print_header("Command", "Seconds", "Relative to the imports")
    for name, own in seconds.items():
        print_row(name, spread(own), ratio(own, imports))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        measure(parser.parse_args().rounds, Path(scratch))
