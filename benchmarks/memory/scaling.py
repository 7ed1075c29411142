"""How CPU time and memory grow with the data: at a usual size, and at ten times that.

    python -m benchmarks.memory.scaling [embed] [knn] [start] [order] [--size N]

Each figure is from a process of its own: its CPU seconds, and how far its peak resident memory
rose above what the imports and the inputs had taken.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image

import outrigger
from benchmarks.support.commands import run_outrigger
from benchmarks.support.tables import print_header, print_row
from outrigger.data.dataset import Dataset
from outrigger.data.sample_order import Order
from outrigger.evaluation.features import Features
from outrigger.evaluation.knn import knn_accuracy
from outrigger.evaluation.labels import read_labels
from outrigger.runtime.launch import job
from outrigger_data.shards.index import INDEX, Index, Shard
from outrigger_data.shards.writer import Sample, write_dataset
from outrigger_data.storage.access import Access

LONG_PATH, WIDTH, QUERIES, SAMPLES_A_TAR, BATCH = 4000, 384, 5000, 4, 256


def peak_kib() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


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
    """A tiny ResNet at 8 px. The images' paths have 60 characters, and one has 4,000."""
    model, shards, file, png = folder / "model", folder / "shards", folder / "f.npz", small_png()
    encoder = timm.create_model("test_resnet", num_classes=0)
    timm.models._hub.save_for_hf(encoder, model, safe_serialization=True)
    sources = ["p" * LONG_PATH, *(f"{n:056d}.png" for n in range(1, count))]
    write_dataset((Sample((png,), ("png",), None, source) for source in sources), shards)
    return {"`embed`": cost(partial(outrigger.embed, model, shards, file, cropsize=8, workers=0))}


def _score(train: Features, val: Features) -> None:
    job.run_alone(partial(knn_accuracy, train, val, len(train.classes)))


def knn(_: Path, classes: int) -> dict[str, str]:
    """Five images a class, and 5,000 queries of width 384."""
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
    """Four samples a tar, on one rank."""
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
    run_outrigger("index", theirs, "--cache-dir", cache, "-j", 0)
    return costs | {"After `outrigger index`": cost(partial(_start, theirs, folder / "empty"))}


def _find_place(folder: Path) -> None:
    order = Order(Dataset([folder]).shard_sizes, 4096, seed=0)
    order.positions(57 * order.steps_per_epoch + 123_456, range(3108, 3112))


def order(folder: Path, shards: int) -> dict[str, str]:
    """One rank of 1,024 with a batch of 4,096, and only the index of 10,000 samples a shard."""
    entries = [
        Shard(f"shard-{n:06d}.tar", 10_000, 1_100_000_000, f"shard-{n:06d}.offsets.npy", n)
        for n in range(shards)
    ]
    folder.mkdir()
    (folder / INDEX).write_text(Index(folder, "images", [], entries).to_json())
    return {"Finding a step's samples": cost(partial(_find_place, folder))}


CASES = {
    "embed": (embed, 10_000, "images"),
    "knn": (knn, 2100, "classes"),
    "start": (start, 2000, "tars"),
    "order": (order, 10_000, "shards"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--size", type=int, help="in place of the usual size")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.names:
        measure, usual, unit = CASES[name]
        sizes = [times * (options.size or usual) for times in (1, 10)]
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measure(Path(folder, str(size)), size) for size in sizes)
        print(f"\n{measure.__doc__}\n")
        print_header("", *(f"{size:,} {unit}" for size in sizes))
        for row in small:
            print_row(row, small[row], large[row])


if __name__ == "__main__":
    main()
