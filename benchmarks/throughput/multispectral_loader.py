"""The loader's CPU time on 13 uint16 bands, beside tifffile and torchvision in a DataLoader.

    make bench ARGS="multispectral_loader"

Both read the same lossless TIFFs, scale each band by its range, and make the same float32 views.
It counts one worker and its rank, so the ratios hold on a busy machine.
"""

import argparse
import statistics
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import InterpolationMode, v2

from benchmarks.support.tables import print_header, print_row
from benchmarks.support.timing import ENDLESS, loader_turn, ratio, take_turns
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.rendering import prepare_worker
from outrigger.data.view_settings import with_settings
from outrigger.data.views import View
from outrigger.methods.registry import METHODS
from outrigger_data.images import measurements
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.shards.writer import Sample, write_dataset

BANDS, BATCH, BATCHES_A_TURN = 13, 8, 6
RANGES = tuple((200.0 + 20 * band, 3000.0 + 100 * band) for band in range(BANDS))
FORMAT = PixelFormat(BANDS, tuple(range(1, BANDS + 1)), "uint16", (4, 3, 2), "set", RANGES)
METHOD_NAMES = {"mocov3": "MoCo v3", "dinov2": "DINOv2"}


def write_tiles(folder: Path, side: int) -> list[Path]:
    """Write clouds with detail at every scale, both as files and as shards of those files."""
    generator, paths = np.random.default_rng(0), [folder / f"{n}.tif" for n in range(2 * BATCH)]
    for path in paths:
        values = np.full((side, side, BANDS), 1500.0)
        for cell in (1, 4, 16, 64):
            noise = generator.normal(0, 1, (side // cell + 1, side // cell + 1, BANDS))
            values += 20 * cell**0.7 * cv2.resize(noise, (side, side))
        image = measurements.Measurement(values.clip(0).astype(np.uint16))
        path.write_bytes(measurements.encode(image))
    samples = (Sample((path.read_bytes(),), ("tif",), None, path.name) for path in paths)
    write_dataset(samples, folder / "shards")
    return paths


def torchvision_transform(view: View) -> v2.Compose:
    """torchvision's own jitter takes only one band or three."""

    def jitter(image: Tensor) -> Tensor:
        gain, contrast = (1 + strength * (2 * torch.rand(()) - 1) for strength in view.jitter[:2])
        means = image.mean((1, 2), keepdim=True)
        return image.mul_(gain * contrast).add_(gain * (1 - contrast) * means)

    def blur(image: Tensor) -> Tensor:
        """With as few taps as Outrigger's. The usual fixed kernel of 23 would be slower."""
        sigma = float(torch.empty(()).uniform_(*view.blur_sigma))
        return v2.functional.gaussian_blur(image, [2 * round(3 * sigma) + 1] * 2, [sigma] * 2)

    def sometimes(p: float, step: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return v2.RandomApply([step], p)

    assert view.crop_area
    how = InterpolationMode(view.interpolation)
    return v2.Compose(
        [
            v2.RandomResizedCrop(view.size, view.crop_area, interpolation=how, antialias=True),
            sometimes(view.jitter_p, jitter),
            sometimes(view.blur_p, blur),
            v2.RandomHorizontalFlip(view.hflip_p),
            v2.RandomVerticalFlip(view.vflip_p),
            partial(torch.clamp_, min=0, max=255),
        ]
    )


class Tiles(torch.utils.data.Dataset[list[Tensor]]):
    def __init__(self, paths: Sequence[Path], views: Sequence[View]) -> None:
        self.paths, self.pipelines = paths, [torchvision_transform(view) for view in views]
        self.low, high = torch.tensor(RANGES).T[..., None, None]
        self.gain = 255 / (high - self.low)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> list[Tensor]:
        values = tifffile.imread(self.paths[index], maxworkers=1).astype(np.float32)
        levels = torch.from_numpy(values).permute(2, 0, 1).sub_(self.low).mul_(self.gain)
        levels.clamp_(0, 255)
        return [pipeline(levels) for pipeline in self.pipelines]


def default_views(method: str) -> tuple[View, ...]:
    settings = METHODS[method].Settings.model_construct(**METHODS[method].Settings.defaults)
    settings._pixel_format = FORMAT
    return with_settings(METHODS[method].views(settings), settings)


def compare(paths: Sequence[Path], views: Sequence[View], rounds: int) -> list[str]:
    data, tiles = Dataset([paths[0].parent / "shards"]).read_as(FORMAT), Tiles(paths, views)
    loader = Loader(data, data.order(BATCH, 0), views, BatchLayout(BATCH, 1, 1), 0)
    sampler = RandomSampler(tiles, replacement=True, num_samples=1 << 40)
    with loader.batches(ENDLESS, 1, torch.device("cpu")) as batches:
        baseline = iter(DataLoader(tiles, BATCH, sampler=sampler, num_workers=1))
        loaders = {"torchvision": baseline, "Outrigger": batches}
        for one in loaders.values():
            deque(islice(one, 3), 0)  # warm up
        turns = {
            name: partial(loader_turn, one, BATCHES_A_TURN, BATCH) for name, one in loaders.items()
        }
        theirs, ours = take_turns(turns, rounds).values()
    return [*(f"{statistics.median(ms):.1f}" for ms in (theirs, ours)), ratio(theirs, ours, ".1f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    prepare_worker()
    print_header("Views", "Tile, px", "torchvision, ms a sample", "Outrigger, ms", "Speed-up")
    for side in (64, 264):
        with tempfile.TemporaryDirectory() as scratch:
            paths = write_tiles(Path(scratch), side)
            for method, name in METHOD_NAMES.items():
                print_row(name, str(side), *compare(paths, default_views(method), options.rounds))


if __name__ == "__main__":
    main()
