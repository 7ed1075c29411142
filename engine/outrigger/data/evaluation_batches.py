"""Batches of chosen samples, one crop each. A corrupt sample is left out, never replaced."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from outrigger.data.async_copies import prefetched
from outrigger.data.dataset import Dataset
from outrigger.data.decoding import Source
from outrigger.data.loader_workers import in_workers, pixel_buffer
from outrigger.data.views import View, render
from outrigger_data.images.decoding import UnreadableImage

LONGEST_ASPECT = 32


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's `Resize(int(size / crop_pct))`, then `CenterCrop(size)`."""

    size: int
    crop_pct: float

    def __call__(self, encoded: bytes, seed: int) -> np.ndarray:
        pixels, _ = Source(encoded).decode()
        short = int(self.size / self.crop_pct)
        spans, lengths, starts = [], [], []
        for side in pixels.shape[1::-1]:
            resized = int(short * side / min(pixels.shape[:2]))
            # A thin strip would grow to gigabytes, so only the middle of one is resized.
            skipped = max(0, resized - LONGEST_ASPECT * short) // 2
            spans.append((skipped * side / resized, (resized - skipped) * side / resized))
            lengths.append(resized - 2 * skipped)
            starts.append(round((resized - self.size) / 2) - skipped)
        (x0, x1), (y0, y1) = spans
        (width, height), (left, top) = lengths, starts
        image = Image.fromarray(pixels)
        image = image.resize((width, height), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        return np.asarray(image.crop((left, top, left + self.size, top + self.size)))


@dataclass(frozen=True)
class RandomCrop:
    """By default torchvision's `RandomResizedCrop(size)`, then a flip with p 0.5."""

    size: int
    view: View | None = None

    def __call__(self, encoded: bytes, seed: int) -> np.ndarray:
        return render([encoded], [self.view or View(self.size, (0.08, 1))], seed)[0]


@dataclass(frozen=True)
class WholeImage:
    """The image squeezed into a square. Its mask comes with it."""

    size: int

    def __call__(self, encoded: bytes, seed: int) -> np.ndarray:
        image = Image.fromarray(Source(encoded).decode()[0])
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR))


class Request(NamedTuple):
    positions: Sequence[int]
    epoch: int = 0


class Crops(NamedTuple):
    pixels: Tensor
    """uint8 `(rows, size, size, 3)`: the sound samples, then black rows."""
    positions: list[int]
    """Of the sound samples."""
    corrupt: dict[int, str]
    """What to say about each of the others, by position."""
    masks: list[bytes]
    """Beside whole images, those of the sound samples as stored."""


@dataclass
class CropReader:
    """Every batch has `rows` rows, so the encoder sees one shape and every rank has work."""

    data: Dataset
    crop: CentreCrop | RandomCrop | WholeImage
    rows: int

    @contextmanager
    def batches(
        self, requests: Iterable[Request], workers: int, device: torch.device
    ) -> Iterator[Iterator[Crops]]:
        """Start the workers, and give a batch on `device` for each request."""
        with in_workers(self._read, requests, workers, device) as results:
            moved = (c._replace(pixels=c.pixels.to(device, non_blocking=True)) for c in results)
            yield prefetched(moved, lambda crops: [crops.pixels], device)

    def _read(self, request: Request) -> Crops:
        size = self.crop.size
        crops = Crops(pixel_buffer(self.rows, size, size, 3).zero_(), [], {}, [])
        pixels = crops.pixels.numpy()
        self.data.fetch(map(int, request.positions))
        for position in map(int, request.positions):
            seed = request.epoch * len(self.data) + position
            try:
                crop = self.crop(self.data.read(position).images[0], seed)
                if isinstance(self.crop, WholeImage):
                    crops.masks.append(self.data.read_mask(position))
                pixels[len(crops.positions)] = crop
                crops.positions.append(position)
            except UnreadableImage as error:
                crops.corrupt[position] = f"{self.data.name(position)} is corrupt ({error})"
        return crops
