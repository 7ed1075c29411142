"""Measure `embed`, kNN and the start of a run, at a usual size and at ten times that.

    python benchmarks/growth.py [embed] [knn] [start]

Each figure is from a process of its own: its CPU seconds, and how far its peak resident memory
rose above what the imports and the inputs had taken.
"""

import io
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timm
import torch
from data_at_scale import command
from order_at_scale import peak_kib
from PIL import Image
from timing import say, table

from outrigger.data.dataset import Dataset
from outrigger.data.sample_order import Order
from outrigger.evaluation.features import Features
from outrigger.evaluation.knn import knn_accuracy
from outrigger.evaluation.labels import read_labels
from outrigger.runtime.launch import job
from outrigger_data.shards.writer import Sample, write_dataset
from outrigger_data.storage.access import Access

LONG_PATH, WIDTH, QUERIES, SAMPLES_A_TAR, BATCH = 4000, 384, 5000, 4, 256


def _measured(work: Callable[[], object]) -> tuple[float, float]:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, started = peak_kib(), time.process_time()
    work()
    return time.process_time() - started, (peak_kib() - before) * 1024 / 1e6


def cost(work: Callable[[], object]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return "{:.1f} s, {:,.0f} MB".format(*pool.submit(_measured, work).result())


def small_png() -> bytes:
    Image.new("RGB", (8, 8), "red").save(data := io.BytesIO(), "png")
    return data.getvalue()


def embed(folder: Path, count: int) -> dict[str, str]:
    model, shards, file, png = folder / "model", folder / "shards", folder / "f.npz", small_png()
    encoder = timm.create_model("test_resnet", num_classes=0)
    timm.models._hub.save_for_hf(encoder, model, safe_serialization=True)
    sources = ["p" * LONG_PATH, *(f"{n:056d}.png" for n in range(1, count))]
    write_dataset((Sample((png,), ("png",), None, source) for source in sources), shards)
    flags = "--data", shards, "--output", file, "--cropsize", 8, "-j", 0
    used = cost(partial(command, "embed", model, *flags))
    return {"`embed`": used, "Its file": f"{file.stat().st_size / 1e6:.1f} MB"}


def _score(train: Features, val: Features) -> None:
    job.run_alone(partial(knn_accuracy, train, val, len(train.classes)))


def knn(_: Path, classes: int) -> dict[str, str]:
    names = list(map(str, range(classes)))
    train, val = (
        Features(torch.randn(n, WIDTH), torch.arange(n) % classes, torch.arange(n), names)
        for n in (5 * classes, QUERIES)
    )
    return {"kNN": cost(partial(_score, train, val))}


def _start(source: Path, cache: Path) -> None:
    """What a rank does with the data before its first step, with a kNN score to come."""
    data = Dataset([source], Access(cache_dir=cache))
    data.check_files()
    data.fingerprint()
    read_labels(data)
    for position in Order(data.shard_sizes, BATCH, 0).positions(0, range(BATCH)):
        data.read(int(position))


def start(folder: Path, tars: int) -> dict[str, str]:
    own, theirs, png = folder / "own", folder / "theirs", small_png()
    samples = (Sample((png,), ("png",), 0, str(n)) for n in range(tars * SAMPLES_A_TAR))
    write_dataset(samples, own, classes=["a"], max_samples=SAMPLES_A_TAR)
    theirs.mkdir()
    for tar in own.glob("*.tar"):
        (theirs / tar.name).hardlink_to(tar)
    pattern, cache = theirs / f"shard-{{000000..{tars - 1:06d}}}.tar", folder / "cache"
    costs = {
        "Shards of `outrigger shard`": cost(partial(_start, own, cache)),
        "Another tool's tars, the first time": cost(partial(_start, pattern, cache)),
        "The same again, from the cache": cost(partial(_start, pattern, cache)),
    }
    command("index", theirs, "--cache-dir", cache, "-j", 0)
    return costs | {"After `outrigger index`": cost(partial(_start, theirs, folder / "empty"))}


CASES = {
    "embed": (embed, 10_000, "images", f"Paths of 60 characters, and one of {LONG_PATH:,}."),
    "knn": (knn, 2100, "classes", f"Five images a class, {QUERIES:,} queries, width {WIDTH}."),
    "start": (start, 2000, "tars", f"{SAMPLES_A_TAR} samples a tar, on one rank."),
}


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names:
        measure, usual, unit, method = CASES[name]
        sizes = usual, 10 * usual
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measure(Path(folder, str(size)), size) for size in sizes)
        header = "", *(f"{size:,} {unit}" for size in sizes)
        say(table(name, method, header, [(row, small[row], large[row]) for row in small]))


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
