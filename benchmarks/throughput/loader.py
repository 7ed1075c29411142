"""The loader's CPU time from files to batches, beside PIL and torchvision in a DataLoader.

    make bench ARGS="loader [--photos DIR]"

It counts one worker and its rank, so the ratios hold on a busy machine. Outrigger hands over uint8,
and normalises on the device.
"""

import argparse
import statistics
import tempfile
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.support.images import choose_photos, loader_of, write_shards
from benchmarks.support.tables import print_header, print_row
from benchmarks.support.timing import ENDLESS, loader_turn, ratio, take_turns
from benchmarks.throughput.baseline_loader import Photos
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.rendering import prepare_worker
from outrigger.data.views import View
from outrigger.methods.registry import default_views
from outrigger.methods.seed.method import Seed

BATCH, BATCHES_A_TURN = 32, 8  # so many, since a worker's clock ticks only every 10 ms
CPU = torch.device("cpu")
WITH_PATCHES = Seed.Settings.model_construct(**Seed.Settings.defaults, small_patches=True)
CASES = {  # the images in a sample, and the views of each
    "MoCo v3": (1, default_views("mocov3")),
    "SemCL": (2, default_views("semcl")),
    "SEED": (1, default_views("seed")),
    "SEED with small patches": (1, Seed.views(WITH_PATCHES)),
    "DINOv2": (1, default_views("dinov2")),
}


def compare(
    photos: Sequence[Path], shards: Path, sides: int, views: Sequence[View], rounds: int
) -> list[str]:
    write_shards(photos, shards, sides, BATCH)
    with loader_of(shards, views, BatchLayout(BATCH, 1, 1), 0).batches(ENDLESS, 1, CPU) as batches:
        loaders = {"PIL": Photos(photos, sides, views).batches(BATCH, 1, CPU), "Outrigger": batches}
        for loader in loaders.values():
            deque(islice(loader, 3), 0)  # warm up
        turns = {
            name: partial(loader_turn, loader, BATCHES_A_TURN, BATCH)
            for name, loader in loaders.items()
        }
        theirs, ours = take_turns(turns, rounds).values()
    return [*(f"{statistics.median(ms):.1f}" for ms in (theirs, ours)), ratio(theirs, ours, ".1f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photos", type=Path, metavar="DIR", help="default: generated JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    prepare_worker()
    print_header("Views", "PIL, ms a sample", "Outrigger, ms a sample", "Speed-up")
    with tempfile.TemporaryDirectory() as scratch:
        photos = choose_photos(options.photos, Path(scratch))
        for name, (sides, views) in CASES.items():
            print_row(name, *compare(photos, Path(scratch, name), sides, views, options.rounds))


if __name__ == "__main__":
    main()
