"""Reading a window of a TIFF, by decoding only the strips or tiles under it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import GDAL_NODATA, Box, Raster, reading
from outrigger_data.limits import LARGEST_SEGMENT

JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_LERC = 34887
_ROWS_AT_ONCE = 32


class Tiff(Raster):
    """One page, or one page for each band."""

    def __init__(self, pages: list[Any], frames: int, mask: Raster | None = None) -> None:
        self._pages, page = pages, pages[0]
        extras = [int(kind) for kind in page.extrasamples]
        samples = page.samplesperpixel
        indexed = page.photometric.name == "PALETTE"
        has_alpha = len(pages) == 1 and extras[-1:] in ([1], [2])
        super().__init__(
            height=page.imagelength,
            width=page.imagewidth,
            bands=samples * len(pages),
            dtype=np.dtype("u1") if indexed and page.dtype == bool else page.dtype,
            is_rgb=page.photometric.name in ("RGB", "YCBCR"),
            alpha=samples - 1 if has_alpha else None,
            premultiplied=extras[-1:] == [1],
            inverted=page.photometric.name == "MINISWHITE",
            lossy=page.compression in JPEG_COMPRESSIONS,
            mask=mask,
            frames=frames * page.imagedepth,
            turn=decoding.TO_UPRIGHT.get(page.tags.valueof("Orientation", 1)),
        )
        if indexed:  # of 16 bits by the standard, and of 8 from some programs
            self.palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        with suppress(TypeError, ValueError):
            self.nodata = float(page.tags.valueof(GDAL_NODATA))
        if self.lossy and page.photometric.name == "RGB" and page.shaped[0] > 1:
            # Or tifffile would ask the JPEG decoder for RGB from each band's plane.
            page.photometric = type(page.photometric).MINISBLACK

    @cached_property
    def segment(self) -> tuple[int, int]:
        page = self._pages[0]
        if page.is_tiled:
            return page.tilelength, page.tilewidth
        return min(_ROWS_AT_ONCE if page.is_final else page.rowsperstrip, self.height), self.width

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        return self.read_valid(box, bands)[0]

    def read_valid(self, box: Box, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """tifffile's `asarray` and `segments` would decode the whole scene for each window."""
        (height, width), first = self.segment, self._pages[0]
        together = first.shaped[-1]  # the bands in one segment
        if height * width * together * self.dtype.itemsize > LARGEST_SEGMENT:
            raise UnreadableImage(
                f"it is compressed in one piece, over the limit of {LARGEST_SEGMENT >> 30} GiB; "
                "save it as a tiled TIFF"
            )
        out = np.zeros((box.height, box.width, len(bands)), self.dtype)
        valid = None
        bottom, right = box.top + box.height, box.left + box.width
        tops = range(box.top - box.top % height, bottom, height)
        lefts = range(box.left - box.left % width, right, width)
        with reading():
            for plane in {band // together for band in bands}:
                places = [n for n, band in enumerate(bands) if band // together == plane]
                picked = [bands[n] % together for n in places]
                for top, left in product(tops, lefts):
                    rows = slice(max(box.top - top, 0), bottom - top)
                    columns = slice(max(box.left - left, 0), right - left)
                    values, known = self._decode(plane, top, left)
                    part = values[rows, columns][..., picked]
                    y, x = max(top - box.top, 0), max(left - box.left, 0)
                    where = slice(y, y + part.shape[0]), slice(x, x + part.shape[1]), places
                    out[where] = part
                    if known is not None:
                        valid = np.ones(out.shape, bool) if valid is None else valid
                        valid[where] = known[rows, columns][..., picked]
        return out, valid

    def _decode(self, plane: int, top: int, left: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the strip or tile at this corner, `(rows, columns, bands)`, and what is valid."""
        page, plane = (self._pages[plane], 0) if len(self._pages) > 1 else (self._pages[0], plane)
        (height, width), file = self.segment, page.parent.filehandle
        planes, depth, _, _, together = page.shaped
        if page.is_final and not page.is_tiled:  # its one strip may be the whole scene
            first_row, row = plane * depth * self.height + top, self.width * together
            file.seek(page.dataoffsets[0] + first_row * row * self.dtype.itemsize)
            dtype = self.dtype.newbyteorder(page.parent.byteorder)
            values = file.read_array(dtype, min(height, self.height - top) * row)
            return values.reshape(-1, self.width, together), None
        index = plane * (math.prod(page.chunked) // planes)
        index += top // height * math.ceil(self.width / width) + left // width
        start, size = page.dataoffsets[index], page.databytecounts[index]
        if not size:  # GDAL leaves out a tile that is all nodata
            shape = height, width, together
            return np.full(shape, self._fill, self.dtype), np.zeros(shape, bool)
        if start + size > file.size:
            raise ValueError("the file is cut short")
        file.seek(start)
        data = file.read(size)
        if page.compression == _LERC:
            return _decode_lerc(data, together)
        decoded = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        return decoded[0][0], None

    @property
    def _fill(self) -> float:
        """tifffile's `page.nodata` is 0 for the usual -3.4028235e38, and for 32767 in int16."""
        if self.dtype.kind not in "iu":
            return self.nodata or 0
        limits = np.iinfo(self.dtype)
        return np.nan_to_num(self.nodata or 0).clip(limits.min, limits.max)


def _decode_lerc(data: bytes, bands: int) -> tuple[np.ndarray, np.ndarray | None]:
    """LERC stores NaN, and an 8-bit alpha band, as a validity mask, which tifffile drops."""
    import imagecodecs

    values, valid = imagecodecs.lerc_decode(data, masks=True)
    if valid is not None and valid.ndim == 3:  # bands with masks of their own come first
        values, valid = np.moveaxis(values, 0, -1), np.moveaxis(valid, 0, -1)
    values = np.atleast_3d(values)
    if values.shape[2] == bands - 1:
        opaque = np.ones(values.shape[:2], bool) if valid is None else valid
        return np.dstack([values, opaque * np.uint8(255)]), None
    if valid is not None:
        valid = np.broadcast_to(np.atleast_3d(valid), values.shape)
        values[~valid] = np.nan if values.dtype.kind == "f" else 0
    return values, valid
