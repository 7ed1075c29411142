"""View matching, a self-supervised score: how often features pair two views of one image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import CropReader, RandomCrop, Request
from outrigger.data.views import View
from outrigger.evaluation.features import Encode
from outrigger.runtime.distributed import collectives
from outrigger_data.images.pixel_format import PixelFormat

IMAGES, FEWEST_IMAGES = 256, 32
MOST_LEVELS = 1 << 28
"""Of all the views together, so that those of many bands fit in memory."""


def fixed_views(data: Dataset, size: int, positions: Sequence[int]) -> Tensor:
    """Return two views of each sound sample, the same in every run: `(samples, 2, H, W, C)`."""
    # Colour alone must not be enough to pair two.
    view = View(size, (0.4, 1.0), (0.4, 0.4, 0.4, 0.1), jitter_p=1.0, grey_p=0.2)
    reader = CropReader(data, RandomCrop(size, view), max(1, len(positions)))
    with reader.batches((Request(positions, n) for n in (0, 1)), 0, torch.device("cpu")) as both:
        return torch.stack([crops.pixels[: len(crops.positions)] for crops in both], dim=1)


def _level_bands(views: Tensor, format: PixelFormat) -> None:
    """Give every view the set's mean spectrum, since hue and greyscale exist only for RGB.

    A random gain for each band would also mislead a sound encoder, which never trains on one.
    """
    means = 255 * np.array(format.mean or 0.5, np.float32)
    for view in views.flatten(0, 1).numpy():
        view += means - view.mean(axis=(0, 1))
        view.clip(0, 255, out=view)


class ViewMatching:
    """Each rank keeps its share of the views in host memory."""

    def __init__(self, data: Dataset, size: int) -> None:
        among = len(data) if data.can_jump else next(filter(None, data.shard_sizes))
        fitting = MOST_LEVELS // (2 * size**2 * data.pixels.channels) if data.pixels else IMAGES
        count = min(among, IMAGES, max(fitting, FEWEST_IMAGES))
        positions = [number * among // count for number in range(count)]
        self.views = fixed_views(
            data, size, positions[collectives.rank() :: collectives.world_size()]
        )
        if data.pixels and data.pixels.channels != 3:
            _level_bands(self.views, data.pixels)
        self.images = sum(collectives.all_gather_objects(len(self.views)))

    def score(self, encode: Encode, rows: int) -> float:
        """Return the percentage of views whose nearest is their partner. A collective."""
        batches = self.views.flatten(0, 1).split(rows) if len(self.views) else ()
        own = [encode(batch.to(collectives.device())).float().cpu().numpy() for batch in batches]
        everyones = [part for parts in collectives.all_gather_objects(own) for part in parts]
        return share_matched(torch.from_numpy(np.concatenate(everyones)).unflatten(0, (-1, 2)))


def share_matched(features: Tensor) -> float:
    """From `(images, 2, width)` to a percentage; NaN if they are not finite."""
    if not features.isfinite().all():
        return math.nan
    first, second = F.normalize(features - features.mean(dim=(0, 1)), dim=2).unbind(1)
    cosines, own = first @ second.T, torch.arange(len(features))
    matched = torch.cat([cosines.argmax(dim=1) == own, cosines.argmax(dim=0) == own])
    return 100 * matched.sum().item() / len(matched)
