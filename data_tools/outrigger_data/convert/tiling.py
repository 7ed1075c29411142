"""Cutting a scene or a slide into tiles, a few rows of them at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from outrigger_data.convert.image_files import Preparation
from outrigger_data.images.measurements import Ranges
from outrigger_data.images.photos import Photo
from outrigger_data.images.rasters import Box, Raster
from outrigger_data.images.source_images import Measured, Picture, SourceImage

WIDEST_PIECE = 4096
LARGEST_PIECE = 128 << 20
"""Bytes, unless one column of its tiles has more."""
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
        column = down * self.size**2 * raster.bands * raster.dtype.itemsize
        if height < raster.height or width < raster.width:  # else each piece decodes it all
            across = max(1, min(across, LARGEST_PIECE // column))
        for top in range(0, len(rows), down):
            for left in range(0, len(rows[0]), across):
                yield [box for row in rows[top : top + down] for box in row[left : left + across]]

    def leaves_out(self, tile: Picture, preparation: Preparation) -> bool:
        if self.keep_empty:
            return False
        step = max(1, min(tile.size) // 128)
        if isinstance(tile, Photo):
            levels = np.atleast_3d(np.asarray(tile.image))[::step, ::step].astype(np.int16)
        else:
            levels = preparation.levels(
                replace(tile.image, values=tile.image.values[::step, ::step])
            )
        stand_out = np.abs(levels - np.median(levels, axis=(0, 1))).max(axis=2) > FLAT_LEVELS
        return bool(stand_out.mean() < LEAST_CONTENT)


def read_tiles(source: SourceImage, boxes: list[Box], whole: Ranges | None) -> Iterator[Picture]:
    """Yield each tile of a piece. `whole` is the scene's own range, if tiles are scaled by it."""
    if source.raster.turn is not None:  # the boxes are as stored, and a piece would be upright
        yield from (with_range(source.read(box), whole) for box in boxes)
        return
    piece = with_range(source.read(around := bounds(boxes)), whole)
    for box in boxes:
        yield cropped(piece, box._replace(top=box.top - around.top, left=box.left - around.left))


def with_range(picture: Picture, whole: Ranges | None) -> Picture:
    if whole and isinstance(picture, Measured):
        return replace(picture, image=replace(picture.image, volume_range=whole), data=None)
    return picture


def cropped(picture: Picture, box: Box) -> Picture:
    bottom, right = box.top + box.height, box.left + box.width
    if isinstance(picture, Photo):
        return replace(
            picture, image=picture.image.crop((box.left, box.top, right, bottom)), data=None
        )
    values = picture.image.values[box.top : bottom, box.left : right]
    return replace(picture, image=replace(picture.image, values=values), data=None)


def bounds(boxes: list[Box]) -> Box:
    first, last = boxes[0], boxes[-1]
    height, width = last.top + last.height - first.top, last.left + last.width - first.left
    return first._replace(height=height, width=width)


def tile_name(source: str, box: Box) -> str:
    """As the W3C's media fragments name a part of an image."""
    return f"{source}#xywh={box.left},{box.top},{box.width},{box.height}"
