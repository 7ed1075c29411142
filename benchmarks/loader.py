"""The loader's work on one core: beside other libraries', and where our time goes.

Only CPU time counts, so the ratios hold on a busy machine. Ours hands over uint8, and normalises
on the device.
"""

import random
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
import rival_loaders
import simplejpeg
import torch
from baseline import Photos
from photos import loader_of, write_shards
from rival_loaders import Rival
from timing import (
    ENDLESS,
    adding_time,
    each_call,
    ratio,
    say,
    table,
    take_turns,
    timed,
    wait_for_idle_workers,
)

from outrigger.data import augmentations
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.decoding import Source
from outrigger.data.views import View, prepare_worker, render
from outrigger.methods.registry import default_views
from outrigger.methods.seed.method import Seed

TURN = 32  # samples that a contender handles in a row, as a worker does
TURNS_A_ROUND = 4
BATCHES_A_ROUND = 8  # of TURN samples, for whole loaders: a worker's clock ticks only every 10 ms
CPU = torch.device("cpu")
RIVALS = {"lightly": rival_loaders.lightly, "DALI on CPU": rival_loaders.dali}
STAGES = {
    "Decoding": (Source, "decode"),
    "Crop and resize": (augmentations, "resized_crop"),
    "Jitter": (augmentations, "jitter"),
    "Blur": (augmentations, "blur"),
}


def cases() -> dict[str, tuple[int, Sequence[View]]]:
    """By name: the images in a sample, and the views of each."""
    patches = Seed.Settings.model_construct(**Seed.Settings.defaults, small_patches=True)
    return {
        "MoCo v3": (1, default_views("mocov3")),
        "SemCL": (2, default_views("semcl")),
        "SEED": (1, default_views("seed")),
        "SEED with small patches": (1, Seed.views(patches)),
        "DINOv2": (1, default_views("dinov2")),
    }


def ours(sides: int, views: Sequence[View], crops_only: bool = False) -> Rival:
    out = [np.empty((view.size, view.size, 3), np.uint8) for _ in range(sides) for view in views]
    seeds = count()
    return lambda images: [
        render(images[first : first + sides], views, next(seeds), out, [] if crops_only else None)
        for first in range(0, len(images), sides)
    ]


def decode_alone(images: Sequence[bytes]) -> None:
    for data in images:
        Source(data).decode()


def read_bits_alone(images: Sequence[bytes]) -> None:
    """At an eighth of the size and in grey, little is left of decoding but the Huffman codes."""
    for data in images:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=False)


def race(rivals: dict[str, Rival], turns: Sequence[Sequence[bytes]]) -> dict[str, list[float]]:
    """Return each one's seconds in each round. A round is the next few of `turns`."""

    def next_turn(rival: Rival, pending: Iterator[Sequence[bytes]]) -> float:
        return timed(time.process_time, rival, next(pending))

    for rival in rivals.values():
        rival(turns[0])  # warm up
    calls = {name: partial(next_turn, rival, iter(turns)) for name, rival in rivals.items()}
    return {
        name: np.reshape(seconds, (-1, TURNS_A_ROUND)).sum(axis=1).tolist()
        for name, seconds in take_turns(calls, len(turns)).items()
    }


def shares(rival: Rival, turns: Sequence[Sequence[bytes]]) -> list[float]:
    """Return the share of our time that each of `STAGES` takes, then the rest."""
    spent: dict[str, list[float]] = {stage: [] for stage in STAGES}
    with ExitStack() as stack:
        for stage, (owner, name) in STAGES.items():
            clocked = partial(adding_time, time.thread_time, spent[stage])
            stack.enter_context(each_call(owner, name, clocked))
        total = sum(timed(time.thread_time, rival, images) for images in turns)
    parts = [sum(seconds) / total for seconds in spent.values()]
    return [*parts, 1 - sum(parts)]


def whole_loaders(
    paths: Sequence[Path], shards: Path, sides: int, views: Sequence[View], rounds: int
) -> dict[str, list[float]]:
    """Return each round's seconds a sample, from files to a batch, in a worker and its rank."""

    def clock() -> float:
        return wait_for_idle_workers() + time.process_time()

    def turn(batches: Iterator[object]) -> float:
        seconds = timed(clock, deque, islice(batches, BATCHES_A_ROUND), 0)
        return seconds / (BATCHES_A_ROUND * TURN)

    write_shards(paths, shards, sides, TURN)
    with loader_of(shards, views, BatchLayout(TURN, 1, 1), 0).batches(ENDLESS, 1, CPU) as batches:
        loaders = {"PIL": Photos(paths, sides, views).batches(TURN, 1, CPU), "Outrigger": batches}
        for loader in loaders.values():
            deque(islice(loader, 3), 0)  # warm up
        return take_turns({name: partial(turn, each) for name, each in loaders.items()}, rounds)


def measure_loader(paths: Sequence[Path], rounds: int, folder: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    prepare_worker()
    photos = [path.read_bytes() for path in islice(cycle(paths), rounds * TURNS_A_ROUND * TURN)]
    columns = ["Outrigger", "With --augment-on device", *RIVALS, "Decoding alone"]
    wholes, speeds, profiles = [], [], []
    for case, (sides, views) in cases().items():
        theirs, own = whole_loaders(paths, folder / case, sides, views, rounds).values()
        each_ms = (f"{1000 * statistics.median(seconds):.1f}" for seconds in (theirs, own))
        wholes.append([case, *each_ms, ratio(theirs, own, ".1f")])

        rivals = {"PIL": rival_loaders.pil(views), "Outrigger": ours(sides, views)}
        rivals["With --augment-on device"] = ours(sides, views, crops_only=True)
        for name, build in RIVALS.items():
            with suppress(ModuleNotFoundError):
                rivals[name] = build(views)
        rivals |= {"Decoding alone": decode_alone, "Huffman": read_bits_alone}
        # A photograph stands for both sides of a pair, which must have one size.
        images = [photo for photo in photos for _ in range(sides)]
        turns = [images[n : n + TURN * sides] for n in range(0, len(images), TURN * sides)]

        seconds = race(rivals, turns)
        each = {name: 1000 * sum(s) / len(photos) for name, s in seconds.items()}
        ratios = [
            ratio(seconds["PIL"], seconds[name], ".1f") if name in seconds else "not installed"
            for name in columns
        ]
        speeds.append([case, f"{each['PIL']:.1f}", f"{each['Outrigger']:.1f}", *ratios])
        decoding, *others = shares(rivals["Outrigger"], turns)
        huffman = decoding * each["Huffman"] / each["Decoding alone"]
        profiles.append([case, *(f"{s:.0%}" for s in (huffman, decoding - huffman, *others))])

    size = statistics.mean(map(len, photos)) / 1000
    method = (
        f"CPU time of one worker and its rank, from files of {size:.0f} kB on average to batches "
        f"of {TURN}. Speeds are relative to the PIL and torchvision recipe in a DataLoader."
    )
    header = ["Views", "PIL, ms a sample", "Outrigger, ms"]
    say(table("The whole loader", method, [*header, "Speed"], wholes))
    method = f"CPU time from bytes in memory to views, for {len(photos)} samples."
    say(table("The views alone", method, [*header, *columns], speeds))
    header = ["Views", "Huffman codes", "Rest of decoding", *list(STAGES)[1:], "Other"]
    say(table("The views' profile", "Shares of Outrigger's time.", header, profiles))
