"""The images that the benchmarks read: the user's own JPEGs, or generated ones."""

import random
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.sample_order import Order
from outrigger.data.views import View
from outrigger_data.shards.writer import Sample, write_dataset

PHOTOS = 1000
HEIGHT, WIDTH = 375, 500


def choose_photos(given: Path | None, scratch: Path) -> list[Path]:
    """Return the same thousand JPEGs of `given` each time, or all. Without it, generate some."""
    if not (folder := given):
        write_photos(folder := scratch / "photos")
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"there are no JPEG files under {folder}")
    return random.Random(0).sample(paths, min(len(paths), PHOTOS))


def write_photos(folder: Path, count: int = 20) -> None:
    """Write clouds with detail at every scale.

    Decoding costs by the byte, so they are saved as most of ImageNet is, with full-size colour,
    and come to its mean of about 110 kB.
    """
    generator = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        pixels = np.full((HEIGHT, WIDTH, 3), 120, np.float32)
        for cell in (1, 2, 4, 8, 16, 32, 64, 128):
            shape = HEIGHT // cell + 1, WIDTH // cell + 1
            noise = generator.normal(0, 1, (*shape, 1)) + generator.normal(0, 0.25, (*shape, 3))
            pixels += 6 * cell**0.3 * cv2.resize(noise, (WIDTH, HEIGHT))
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(folder / f"{number}.jpg", quality=96, subsampling=0)


def write_shards(photos: Sequence[Path], folder: Path, sides: int, batch: int) -> None:
    """Write at least one batch. A photograph stands for both sides of a pair."""
    paths = islice(cycle(photos), max(len(photos), batch))
    samples = (Sample((p.read_bytes(),) * sides, ("jpg",) * sides, None, p.name) for p in paths)
    write_dataset(samples, folder, kind="pairs" if sides == 2 else "images")


def write_small_shards(folder: Path, count: int, sides: int = 1) -> None:
    """Write small blotchy images that cost nothing to decode, 100 a shard."""
    generator = np.random.default_rng(0)

    def blotches() -> bytes:
        coarse = generator.integers(0, 256, (4, 5, 3), dtype=np.uint8)
        return cv2.imencode(".png", cv2.resize(coarse, (30, 24)))[1].tobytes()

    samples = (
        Sample(tuple(blotches() for _ in range(sides)), ("png",) * sides, None, str(number))
        for number in range(count)
    )
    write_dataset(samples, folder, kind="pairs" if sides == 2 else "images", max_samples=100)


def loader_of(shards: Path, views: Sequence[View], layout: BatchLayout, rank: int) -> Loader:
    data = Dataset([shards]).read_as(None)
    return Loader(data, Order(data.shard_sizes, layout.effective, 0), views, layout, rank)
