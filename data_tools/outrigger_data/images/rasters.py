"""16-bit, float and multispectral images, read by the window: TIFF, PNG, JPEG 2000 and PPM."""

import io
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.limits import LARGEST_SEGMENT

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it remarks on every odd tag

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG"
_JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
_PNM = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}\s")
GDAL_NODATA = 42113
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_LERC = 34887
_MOST_TRAILING_BANDS = 32
_ROWS_AT_ONCE = 32


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@dataclass(kw_only=True)
class Raster:
    """Its size is as stored, before `turn`."""

    height: int
    width: int
    bands: int
    dtype: np.dtype
    is_rgb: bool
    """Whether the file says that its first three bands are red, green and blue."""
    alpha: int | None = None
    """The band that the file calls transparency."""
    premultiplied: bool = False
    inverted: bool = False
    lossy: bool = False
    nodata: float | None = None
    frames: int = 1
    turn: Image.Transpose | None = None
    palette: np.ndarray | None = None
    """The 8-bit colour of each value, `(values, 3)`, if the values are indices."""

    @property
    def is_8_bit(self) -> bool:
        return self.dtype == np.uint8

    @property
    def is_ordinary(self) -> bool:
        return self.is_8_bit and self.frames == 1 and self.bands == (3 if self.is_rgb else 1)

    @property
    def whole(self) -> Box:
        return Box(0, 0, self.height, self.width)

    @property
    def segment(self) -> tuple[int, int]:
        """The height and width of the least that must be decoded at once."""
        return self.height, self.width

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        """Return `(box.height, box.width, len(bands))`. Bands count from 0."""
        raise NotImplementedError


class InMemory(Raster):
    def __init__(self, values: np.ndarray, **facts: Any) -> None:
        self._values = np.atleast_3d(values)
        height, width, bands = self._values.shape
        usual: dict[str, Any] = {
            "is_rgb": bands in (3, 4),
            "alpha": bands - 1 if bands in (2, 4) else None,
        }
        super().__init__(
            height=height, width=width, bands=bands, dtype=values.dtype, **usual | facts
        )

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        top, left, height, width = box
        return self._values[top : top + height, left : left + width, list(bands)]


class Tiff(Raster):
    """One page, or one page for each band."""

    def __init__(self, pages: list[Any], frames: int) -> None:
        self._pages, page = pages, pages[0]
        extras = [int(kind) for kind in page.extrasamples]
        samples = page.samplesperpixel
        indexed = page.photometric.name == "PALETTE"
        has_alpha = len(extras) == 1 and extras[0] in (1, 2) and samples in (2, 4)
        super().__init__(
            height=page.imagelength,
            width=page.imagewidth,
            bands=samples * len(pages),
            dtype=np.dtype("u1") if indexed and page.dtype == bool else page.dtype,
            is_rgb=page.photometric.name in ("RGB", "YCBCR"),
            alpha=samples - 1 if has_alpha else None,
            premultiplied=extras == [1],
            inverted=page.photometric.name == "MINISWHITE",
            lossy=page.compression in _JPEG_COMPRESSIONS,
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
        """tifffile's `asarray` and `segments` would decode the whole scene for each window."""
        (height, width), first = self.segment, self._pages[0]
        together = first.shaped[-1]  # the bands in one segment
        if height * width * together * self.dtype.itemsize > LARGEST_SEGMENT:
            raise UnreadableImage(
                f"it is compressed in one piece, over the limit of {LARGEST_SEGMENT >> 30} GiB; "
                "save it as a tiled TIFF"
            )
        out = np.zeros((box.height, box.width, len(bands)), self.dtype)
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
                    part = self._decode(plane, top, left)[rows, columns][..., picked]
                    y, x = max(top - box.top, 0), max(left - box.left, 0)
                    out[y : y + part.shape[0], x : x + part.shape[1], places] = part
        return out

    def _decode(self, plane: int, top: int, left: int) -> np.ndarray:
        """Return the strip or tile at this corner, `(rows, columns, bands)`."""
        page, plane = (self._pages[plane], 0) if len(self._pages) > 1 else (self._pages[0], plane)
        (height, width), file = self.segment, page.parent.filehandle
        planes, depth, _, _, together = page.shaped
        if page.is_final and not page.is_tiled:  # its one strip may be the whole scene
            first_row, row = plane * depth * self.height + top, self.width * together
            file.seek(page.dataoffsets[0] + first_row * row * self.dtype.itemsize)
            dtype = self.dtype.newbyteorder(page.parent.byteorder)
            values = file.read_array(dtype, min(height, self.height - top) * row)
            return values.reshape(-1, self.width, together)
        index = plane * (math.prod(page.chunked) // planes)
        index += top // height * math.ceil(self.width / width) + left // width
        start, size = page.dataoffsets[index], page.databytecounts[index]
        if not size:  # GDAL leaves out a tile that is all nodata
            return np.full((height, width, together), self._fill, self.dtype)
        if start + size > file.size:
            raise ValueError("the file is cut short")
        file.seek(start)
        data = file.read(size)
        if page.compression == _LERC and self.dtype.kind == "f":
            return _lerc_with_nan(data, together)
        decoded = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        return decoded[0][0]

    @property
    def _fill(self) -> float:
        """tifffile's `page.nodata` is 0 for the usual -3.4028235e38, and for 32767 in int16."""
        if self.dtype.kind not in "iu":
            return self.nodata or 0
        limits = np.iinfo(self.dtype)
        return np.nan_to_num(self.nodata or 0).clip(limits.min, limits.max)


def _lerc_with_nan(data: bytes, bands: int) -> np.ndarray:
    """LERC stores NaN as a validity mask, which tifffile drops."""
    import imagecodecs

    values, valid = imagecodecs.lerc_decode(data, masks=True)
    if valid is not None:
        values[~valid] = np.nan
        if valid.ndim == 3:  # bands with masks of their own come first
            values = np.moveaxis(values, 0, -1)
    return values.reshape(*values.shape[:2], bands)


def is_tiff(stream: IO[bytes]) -> bool:
    stream.seek(0)
    return stream.read(4) in _TIFF


def open_raster(
    stream: IO[bytes],
    frames_as_bands: bool = False,
    most_pixels: int = MAX_PIXELS,
    indices: bool = False,
) -> Raster | None:
    """Open a TIFF, or decode a 16-bit PNG, JPEG 2000 or PPM. None leaves the file to Pillow.

    With `indices`, as for a mask, that includes TIFFs with a palette or with fewer than 8 bits.
    """
    with reading():
        if is_tiff(stream):
            return _open_tiff(stream, frames_as_bands, indices)
        stream.seek(0)
        head = stream.read(1 << 12)
        if head.startswith(_PNG) and head[24:25] == b"\x10":
            size = int.from_bytes(head[16:20]) * int.from_bytes(head[20:24])
            return _png_16_bit(_rest(head, stream, size, most_pixels))
        if head.startswith(_JPEG_2000):
            return _jpeg_2000(head + stream.read(), most_pixels)
        if (match := _PNM.match(head)) and int(match[1]) > 255:
            import cv2  # slow to import, seldom needed

            data = _rest(head, stream, math.prod(Image.open(io.BytesIO(head)).size), most_pixels)
            values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            return InMemory(np.atleast_3d(np.asarray(values))[..., ::-1])
    return None


def _rest(head: bytes, stream: IO[bytes], pixels: int, most_pixels: int) -> bytes:
    decoding.check_pixels(pixels, most_pixels)
    return head + stream.read()


def _png_16_bit(data: bytes) -> Raster:
    import imagecodecs

    turn = decoding.upright_turn(Image.open(io.BytesIO(data))) if b"eXIf" in data else None
    return InMemory(imagecodecs.png_decode(data), turn=turn)


def _jpeg_2000(data: bytes, most_pixels: int) -> Raster | None:
    import imagecodecs

    size = data[data.index(_JPEG_2000[1]) + 8 :][:35]  # the SIZ marker's fields
    bands, bits_less_one = int.from_bytes(size[32:34]), size[34]
    if bits_less_one < 8 and bands <= 4:
        return None
    decoding.check_pixels(int.from_bytes(size[:4]) * int.from_bytes(size[4:8]), most_pixels)
    return InMemory(imagecodecs.jpeg2k_decode(data), is_rgb=bands == 3, alpha=None)


def _open_tiff(stream: IO[bytes], frames_as_bands: bool, indices: bool) -> Raster | None:
    import tifffile

    stream.seek(0)
    try:
        file: Any = tifffile.TiffFile(stream, name="image.tif")
        page = file.pages.first
        colours = page.photometric.name
    except Exception:  # Pillow may forgive it, or else names the damage
        return None
    # An ImageJ file's palette is a lookup table for display, over measured values.
    has_values = indices or (file.is_imagej and file.pages.is_multipage)
    plain = colours in ("MINISBLACK", "MINISWHITE", "RGB") or (has_values and colours == "PALETTE")
    is_jpeg = colours == "YCBCR" and page.compression in _JPEG_COMPRESSIONS
    if not (plain or is_jpeg) or page.dtype is None or (page.bitspersample < 8 and not indices):
        count = sum(one.shape == page.shape and not one.keyframe.is_mask for one in file.pages)
        if count > 1:  # Pillow would give the first, without a word
            raise UnreadableImage(f"it has {count} pages; save each as an image")
        return None
    if not file.pages.is_multipage:  # over 4 GB, ImageJ lists only a stack's first page
        is_stack = (file.is_imagej or file.is_shaped) and file.series[0].is_truncated
        return Tiff([page], file.series[0].size // page.size if is_stack else 1)
    series = file.series[0]
    outer = dict(zip(series.axes, series.shape[: series.ndim - page.ndim], strict=False))
    if series.axes == "QYX" and series.shape[2] <= min(
        _MOST_TRAILING_BANDS, min(series.shape[:2]) - 1
    ):
        # tifffile saves a (height, width, bands) array so, unless it is told otherwise.
        decoding.check_pixels(series.shape[0] * series.shape[1])
        return InMemory(series.asarray(), is_rgb=False, alpha=None)
    if not outer:  # pages that were written one by one are each a series
        alike: list[Any] = [
            one.keyframe
            for one in file.series
            if (one.shape, one.dtype) == (series.shape, series.dtype) and not one.keyframe.is_mask
        ]
        as_bands = frames_as_bands and page.samplesperpixel == 1
        return Tiff(alike, 1) if as_bands else Tiff([page], len(alike))
    axis = "C" if "C" in outer else next(iter(outer), None) if frames_as_bands else None
    frames = math.prod(outer.values())
    if axis is None or page.samplesperpixel > 1:
        return Tiff([page], frames)
    stride = math.prod(list(outer.values())[list(outer).index(axis) + 1 :])
    pages = [series[band * stride] for band in range(outer[axis])]
    if any(one is None for one in pages):  # OME-TIFF may keep each channel in a file of its own
        return Tiff([page], frames)
    return Tiff([one.aspage() for one in pages if one is not None], frames // len(pages))


@contextmanager
def reading() -> Iterator[None]:
    """Report whatever a codec raises as damage."""
    try:
        yield
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise UnreadableImage(f"damaged image: {error}") from error
