"""Batches of chosen samples, one crop each. A corrupt sample is left out, never replaced.

A crop of a photo is uint8 RGB. One of levels is float32, with a single band repeated three times.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from outrigger.data.async_copies import prefetched
from outrigger.data.augmentations import Box
from outrigger.data.batch import blank_view
from outrigger.data.dataset import Dataset
from outrigger.data.decoding import Source
from outrigger.data.loader_workers import PIECE_BYTES, in_workers, pixel_buffer
from outrigger.data.rendering import render
from outrigger.data.resampling import resample
from outrigger.data.views import View
from outrigger_data.images.decoding import UnreadableImage

LONGEST_ASPECT = 32


@dataclass(frozen=True)
class CentreCrop:
    """torchvision's `Resize(int(size / crop_pct))`, then `CenterCrop(size)`."""

    size: int
    crop_pct: float

    def __call__(self, image: bytes | np.ndarray, seed: int) -> np.ndarray:
        pixels, _ = Source(image).decode()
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
        if pixels.dtype != np.uint8:
            down, across = (y1 - y0) / height, (x1 - x0) / width
            box = Box(y0 + top * down, x0 + left * across, self.size * down, self.size * across)
            return _resized(pixels, (self.size, self.size), box)
        photo = Image.fromarray(pixels)
        photo = photo.resize((width, height), Image.Resampling.BILINEAR, (x0, y0, x1, y1))
        return np.asarray(photo.crop((left, top, left + self.size, top + self.size)))


@dataclass(frozen=True)
class RandomCrop:
    """By default torchvision's `RandomResizedCrop(size)`, then a flip with p 0.5."""

    size: int
    view: View | None = None

    def __call__(self, image: bytes | np.ndarray, seed: int) -> np.ndarray:
        return render([image], [self.view or View(self.size, (0.08, 1))], seed)[0]


@dataclass(frozen=True)
class WholeImage:
    """The image squeezed into a square, or else to `size` × `width`. Its mask comes with it."""

    size: int
    width: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.width or self.size

    def __call__(self, image: bytes | np.ndarray, seed: int) -> np.ndarray:
        pixels, _ = Source(image).decode()
        if pixels.dtype != np.uint8:
            return _resized(pixels, self.shape)
        photo = Image.fromarray(pixels)
        return np.asarray(photo.resize(self.shape[::-1], Image.Resampling.BILINEAR))


def _resized(levels: np.ndarray, shape: tuple[int, int], box: Box | None = None) -> np.ndarray:
    crop = resample(levels, shape, box=box)
    crop.clip(0, 255, out=crop)  # the weights add up to 1 only within rounding
    return crop.repeat(3, axis=2) if crop.shape[2] == 1 else crop


class Request(NamedTuple):
    positions: Sequence[int]
    epoch: int = 0


class Crops(NamedTuple):
    pixels: Tensor
    """`(rows, size, size, channels)`, in the data's format: the sound samples, then black rows."""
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
        count = max(1, PIECE_BYTES // self._blank(1, "meta").nbytes)
        starts = range(0, self.rows, count)
        tasks = (Request(r.positions[n : n + count], r.epoch) for r in requests for n in starts)
        with in_workers(self._read, tasks, workers, device) as pieces:
            each = (chain([first], islice(pieces, len(starts) - 1)) for first in pieces)
            joined = (self._join(its_pieces, device) for its_pieces in each)
            yield prefetched(joined, lambda crops: [crops.pixels], device)

    def _blank(self, rows: int, device: torch.device | str) -> Tensor:
        crop = self.crop
        shape = crop.shape if isinstance(crop, WholeImage) else (crop.size, crop.size)
        return blank_view(self.data.pixels, rows, shape, device)

    def _join(self, pieces: Iterable[Crops], device: torch.device) -> Crops:
        crops = Crops(self._blank(self.rows, device), [], {}, [])
        for piece in pieces:
            start, sound = len(crops.positions), len(piece.positions)
            crops.pixels[start : start + sound].copy_(piece.pixels[:sound], non_blocking=True)
            crops.positions.extend(piece.positions)
            crops.corrupt.update(piece.corrupt)
            crops.masks.extend(piece.masks)
        return crops

    def _read(self, request: Request) -> Crops:
        like = self._blank(max(1, len(request.positions)), "meta")
        crops = Crops(pixel_buffer(like.nbytes).view(like.dtype).view(like.shape), [], {}, [])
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
