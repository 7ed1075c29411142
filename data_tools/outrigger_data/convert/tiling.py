"""Cutting a scene or a slide into tiles, a few rows of them at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from outrigger_data.images.photos import Photo, photo_of, read_window
from outrigger_data.images.rasters import Box, Raster
from outrigger_data.images.scaling import Scaling

WIDEST_PIECE = 4096
FLAT_LEVELS = 8
"""The noise of bare glass, or of a dark field, stays within so many levels of its median."""
LEAST_CONTENT = 0.01


@dataclass(frozen=True)
class Tiling:
    size: int
    keep_empty: bool = False

    def boxes(self, height: int, width: int) -> list[list[Box]]:
        """Return the rows of tiles. The last row and column move inwards, to be whole."""
        shape = min(self.size, height), min(self.size, width)
        tops, lefts = (
            [min(start, length - side) for start in range(0, length, side)]
            for length, side in zip((height, width), shape, strict=True)
        )
        return [[Box(top, left, *shape) for left in lefts] for top in tops]

    def pieces(self, raster: Raster) -> Iterator[list[Box]]:
        """Yield tiles that are read together, so that little is decoded twice."""
        rows = self.boxes(raster.height, raster.width)
        height, width = raster.segment
        down, across = (math.ceil(side / self.size) for side in (height, max(width, WIDEST_PIECE)))
        for top in range(0, len(rows), down):
            for left in range(0, len(rows[0]), across):
                yield [box for row in rows[top : top + down] for box in row[left : left + across]]

    def cut(self, raster: Raster, boxes: list[Box], scaling: Scaling) -> Iterator[Photo | None]:
        """Yield each tile of a piece, or None for an empty one."""
        window = read_window(raster, around := bounds(boxes), scaling)
        for box in boxes:
            tile = photo_of(
                window, box._replace(top=box.top - around.top, left=box.left - around.left)
            )
            yield None if self.leaves_out(tile.image) else tile

    def leaves_out(self, tile: Image.Image) -> bool:
        if self.keep_empty:
            return False
        step = max(1, min(tile.size) // 128)
        pixels = np.atleast_3d(np.asarray(tile))[::step, ::step].astype(np.int16)
        stand_out = np.abs(pixels - np.median(pixels, axis=(0, 1))).max(axis=2) > FLAT_LEVELS
        return bool(stand_out.mean() < LEAST_CONTENT)


def bounds(boxes: list[Box]) -> Box:
    first, last = boxes[0], boxes[-1]
    height, width = last.top + last.height - first.top, last.left + last.width - first.left
    return first._replace(height=height, width=width)


def tile_name(source: str, box: Box) -> str:
    """As the W3C's media fragments name a part of an image."""
    return f"{source}#xywh={box.left},{box.top},{box.width},{box.height}"
