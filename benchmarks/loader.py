"""Time our views against the usual PIL and torchvision recipe, on one core.

    python benchmarks/loader.py --photos FOLDER_OF_JPEGS

The contenders take turns on each image, and only this process's CPU time counts, so the ratios
hold on a busy machine. Files are read beforehand. The recipe ends with ToTensor and Normalize,
as it does in its workers; ours hands over uint8, and normalises on the device.
"""

import argparse
import io
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from rich.console import Console
from rich.table import Table
from torchvision import transforms

from outrigger.data.decoding import Source
from outrigger.data.views import View, prepare_worker, render
from outrigger.methods.registry import default_views
from outrigger.methods.seed import Seed

Contender = Callable[[Sequence[bytes], int], object]  # takes a sample and a seed

TURN = 5  # samples that a contender handles in a row


def cases() -> dict[str, tuple[int, Sequence[View]]]:
    """By name: the images in a sample, and the views of each."""
    patches = Seed.Settings.model_construct(**Seed.Settings.defaults)
    patches = patches.model_copy(update={"small_patches": True})
    return {
        "MoCo v3": (1, default_views("mocov3")),
        "SemCL": (2, default_views("semcl")),
        "SEED": (1, default_views("seed")),
        "SEED, small patches": (1, Seed.views(patches)),
    }


def pil_transform(view: View) -> transforms.Compose:
    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def sometimes(p: float, step: Callable) -> list[Callable]:
        return [transforms.RandomApply([step], p)] if p else []

    crop = (
        [transforms.RandomResizedCrop(view.size, view.crop_area)]
        if view.crop_area
        else [transforms.Resize(view.size), transforms.RandomCrop(view.size)]
    )
    jitter = sometimes(view.jitter_p, transforms.ColorJitter(*view.jitter))
    grey = [transforms.RandomGrayscale(view.grey_p)] if view.grey_p else []
    return transforms.Compose(
        [
            *crop,
            *(grey + jitter if view.grey_first else jitter + grey),
            *sometimes(view.blur_p, blur),
            *sometimes(view.solarize_p, ImageOps.solarize),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )


def contenders(images: int, views: Sequence[View]) -> dict[str, Contender]:
    pipelines = [pil_transform(view) for view in views]
    out = [np.empty((view.size, view.size, 3), np.uint8) for _ in range(images) for view in views]

    def recipe(sample: Sequence[bytes], seed: int) -> object:
        opened = [Image.open(io.BytesIO(data)).convert("RGB") for data in sample]
        return [pipeline(image) for image in opened for pipeline in pipelines]

    return {
        "PIL recipe": recipe,
        "Outrigger": lambda sample, seed: render(sample, views, seed, out),
        "decoding alone": lambda sample, seed: [Source(data).decode() for data in sample],
    }


def one_round(
    rivals: dict[str, Contender], samples: Sequence[Sequence[bytes]], first_seed: int
) -> dict[str, float]:
    """Each contender's mean seconds a sample."""
    seconds = dict.fromkeys(rivals, 0.0)
    for first in range(0, len(samples), TURN):
        for name, contender in rivals.items():
            start = time.process_time()
            for seed, sample in enumerate(samples[first : first + TURN], first_seed + first):
                contender(sample, seed)
            seconds[name] += (time.process_time() - start) / len(samples)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photos", type=Path, required=True, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--samples", type=int, default=20, help="in each round")
    args = parser.parse_args()
    paths = [path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")]
    if not paths:
        parser.error(f"no JPEG files under {args.photos}")

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    prepare_worker()
    paths = random.sample(sorted(paths), min(len(paths), args.rounds * args.samples))
    photos = [path.read_bytes() for path in paths]

    table = Table("views", "contender", "ms a sample", "speed-up", "lowest to highest round")
    for case, (images, views) in cases().items():
        rivals = contenders(images, views)
        # A photograph stands for both sides of a pair, which must have one size.
        samples = [[photos[i % len(photos)]] * images for i in range(args.rounds * args.samples)]
        one_round(rivals, samples[:TURN], 0)  # warm up
        rounds = [
            one_round(rivals, samples[first : first + args.samples], first)
            for first in range(0, len(samples), args.samples)
        ]
        means = {name: statistics.mean(seconds[name] for seconds in rounds) for name in rivals}
        for name, mean in means.items():
            ratios = [seconds["PIL recipe"] / seconds[name] for seconds in rounds]
            speed_up = f"{means['PIL recipe'] / mean:.2f}"
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            table.add_row(case, name, f"{1000 * mean:.2f}", speed_up, spread)
        table.add_section()
    Console(width=100).print(table)


if __name__ == "__main__":
    main()
