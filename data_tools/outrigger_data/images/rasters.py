"""Images as instruments store them: any sample type, any number of bands, read by the window."""

import io
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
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
_GDAL_NODATA = 42113
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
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
    def is_deep(self) -> bool:
        return self.dtype != np.uint8

    @property
    def is_ordinary(self) -> bool:
        return not self.is_deep and self.frames == 1 and self.bands == (3 if self.is_rgb else 1)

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
            frames=frames,
            turn=decoding.TO_UPRIGHT.get(page.tags.valueof("Orientation", 1)),
        )
        if indexed:  # of 16 bits by the standard, and of 8 from some programs
            self.palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        with suppress(TypeError, ValueError):
            self.nodata = float(page.tags.valueof(_GDAL_NODATA))

    @cached_property
    def segment(self) -> tuple[int, int]:
        page = self._pages[0]
        if page.is_tiled:
            return page.tilelength, page.tilewidth
        return min(_ROWS_AT_ONCE if page.is_final else page.rowsperstrip, self.height), self.width

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        (height, width), first = self.segment, self._pages[0]
        together = first.shaped[-1]  # the bands in one segment
        if height * width * together * self.dtype.itemsize > LARGEST_SEGMENT:
            raise UnreadableImage(
                f"it is compressed in one piece, over the limit of {LARGEST_SEGMENT >> 30} GiB; "
                "save it as a tiled TIFF"
            )
        out = np.zeros((box.height, box.width, len(bands)), self.dtype)
        bottom, right = box.top + box.height, box.left + box.width
        with reading():
            for plane in {band // together for band in bands}:
                places = [n for n, band in enumerate(bands) if band // together == plane]
                picked = [bands[n] % together for n in places]
                for top in range(box.top - box.top % height, bottom, height):
                    for left in range(box.left - box.left % width, right, width):
                        rows = slice(max(box.top - top, 0), bottom - top)
                        columns = slice(max(box.left - left, 0), right - left)
                        part = self._decode(plane, top, left)[rows, columns][..., picked]
                        y, x = max(top - box.top, 0), max(left - box.left, 0)
                        out[y : y + part.shape[0], x : x + part.shape[1], places] = part
        return out

    def _decode(self, plane: int, top: int, left: int) -> np.ndarray:
        """Return the segment at this corner, `(rows, columns, bands)`."""
        page, plane = (self._pages[plane], 0) if len(self._pages) > 1 else (self._pages[0], plane)
        (height, width), together = self.segment, page.shaped[-1]
        if page.is_final and not page.is_tiled:  # its one strip may be the whole scene
            row = self.width * together * self.dtype.itemsize
            start = page.dataoffsets[0] + (plane * self.height + top) * row
            stored = _stored_bytes(page, start, min(height, self.height - top) * row)
            dtype = self.dtype.newbyteorder(page.parent.byteorder)
            return np.frombuffer(stored, dtype).reshape(-1, self.width, together)
        down, across = math.ceil(self.height / height), math.ceil(self.width / width)
        index = (plane * down + top // height) * across + left // width
        if not page.databytecounts[index]:  # GDAL leaves out a tile that has no data
            return np.full((height, width, together), page.nodata, self.dtype)
        stored = _stored_bytes(page, page.dataoffsets[index], page.databytecounts[index])
        return page.decode(stored, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[
            0
        ][0]


def _stored_bytes(page: Any, start: int, size: int) -> bytes:
    file = page.parent.filehandle
    if start + size > file.size:
        raise ValueError("the file is cut short")
    file.seek(start)
    return file.read(size)


def is_tiff(stream: IO[bytes]) -> bool:
    stream.seek(0)
    return stream.read(4) in _TIFF


def open_raster(
    stream: IO[bytes],
    frames_as_bands: bool = False,
    most_pixels: int = MAX_PIXELS,
    indices: bool = False,
) -> Raster | None:
    """Open a TIFF, or decode another deep image. None leaves the file to Pillow.

    With `indices`, as for a mask, that includes TIFFs with a palette or with fewer than 8 bits.
    """
    with reading():
        if is_tiff(stream):
            return _open_tiff(stream, frames_as_bands, indices)
        stream.seek(0)
        head = stream.read(1 << 12)
        if head.startswith(_PNG) and head[24:25] == b"\x10":
            size = int.from_bytes(head[16:20]) * int.from_bytes(head[20:24])
            return _deep_png(_rest(head, stream, size, most_pixels))
        if head.startswith(_JPEG_2000):
            return _deep_jpeg_2000(head + stream.read(), most_pixels)
        if (match := _PNM.match(head)) and int(match[1]) > 255:
            import cv2  # slow to import, seldom needed

            data = _rest(head, stream, math.prod(Image.open(io.BytesIO(head)).size), most_pixels)
            values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            return InMemory(np.atleast_3d(np.asarray(values))[..., ::-1])
    return None


def _rest(head: bytes, stream: IO[bytes], pixels: int, most_pixels: int) -> bytes:
    decoding.check_pixels(pixels, most_pixels)
    return head + stream.read()


def _deep_png(data: bytes) -> Raster:
    import imagecodecs

    turn = decoding.upright_turn(Image.open(io.BytesIO(data))) if b"eXIf" in data else None
    return InMemory(imagecodecs.png_decode(data), turn=turn)


def _deep_jpeg_2000(data: bytes, most_pixels: int) -> Raster | None:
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
        file = tifffile.TiffFile(stream, name="image.tif")
        page: Any = file.pages.first
        colours = page.photometric.name
    except Exception:  # Pillow may forgive it, or else names the damage
        return None
    plain = colours in ("MINISBLACK", "MINISWHITE", "RGB") or (indices and colours == "PALETTE")
    is_jpeg = colours == "YCBCR" and page.compression in _JPEG_COMPRESSIONS
    if not (plain or is_jpeg) or page.dtype is None or (page.bitspersample < 8 and not indices):
        return None
    if not file.pages.is_multipage:
        return Tiff([page], 1)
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
