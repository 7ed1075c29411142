"""16-bit, float and multispectral images, read by the window: TIFF, PNG, JPEG 2000, PPM, NumPy."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.numpy_arrays import NPY, read_npy
from outrigger_data.limits import LARGEST_SEGMENT, MOST_BANDS

_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG = b"\x89PNG"
CODESTREAM = b"\xff\x4f\xff\x51"
_JPEG_2000 = (b"\0\0\0\x0cjP  ", CODESTREAM)
_PNM = re.compile(rb"P[2356](?:(?:\s|#[^\n]*\n)+(\d{1,9})){3}\s")
GDAL_NODATA = 42113
MOST_TRANSLUCENT = 0.25
"""Of the visible pixels. A band tagged as alpha that has more between its ends is a measurement."""
_OPAQUE = (1, 255, 32767, 65535)
"""GDAL makes a float alpha band end at 255."""
_PROBES, _PROBED_WHOLE = 5, 2048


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
    mask: "Raster | None" = None
    """GDAL's mask band, which is 0 where there is no data."""
    frames: int = 1
    """More than one makes it a stack of slices or time points."""
    turn: Image.Transpose | None = None
    palette: np.ndarray | None = None
    """The 8-bit colour of each value, `(values, 3)`, if the values are indices."""

    @property
    def is_8_bit(self) -> bool:
        return self.dtype == np.uint8

    @property
    def is_ordinary(self) -> bool:
        """Whether it is an 8-bit photo, grey or RGB, perhaps with transparency.

        Nodata is shown black, so a nodata value of 0 changes nothing.
        """
        has_nodata = self.mask is not None or (self.nodata or 0) in range(1, 256)
        if not self.is_8_bit or self.frames > 1 or has_nodata or self.palette is not None:
            return False
        return self.measured_bands == (3 if self.is_rgb else 1)

    @property
    def measured_bands(self) -> int:
        """How many bands there are, not counting transparency."""
        return self.bands - self.is_transparent

    @cached_property
    def is_transparent(self) -> bool:
        """Whether `alpha` is transparency. Some programs tag a near-infrared band so.

        The same places decide for every window of a scene.
        """
        if self.alpha is None:
            return False
        bands, probes = [*range(min(self.alpha, 3)), self.alpha], self._probes()
        parts = (self.read(box, bands).reshape(-1, len(bands)) for box in probes)
        pixels = np.concatenate([part[:: max(1, len(part) >> 14) | 1] for part in parts])
        colours, alpha = pixels[:, :-1], pixels[:, -1]
        if not (visible := alpha > 0).any():  # nobody saves a picture that is all hidden
            return len(probes) > 1 or bool((colours == colours[0]).all())
        opaque = alpha == alpha[visible].max()
        if alpha[opaque][0] in _OPAQUE and opaque.sum() >= (1 - MOST_TRANSLUCENT) * visible.sum():
            return True
        # Where all that is visible has one colour, the alpha band holds a drawing.
        return self.is_8_bit and bool((colours[visible] == colours[visible][0]).all())

    def _probes(self) -> list[Box]:
        """Return windows on a grid over the scene, no two of them in one segment."""
        spans = []
        for length, segment in zip((self.height, self.width), self.segment, strict=True):
            side = length if length <= _PROBED_WHOLE else max(segment, 64)
            middles = (length * (2 * n + 1) // (2 * _PROBES) for n in range(_PROBES))
            starts = sorted({middle - middle % side for middle in middles})
            spans.append([(start, min(side, length - start)) for start in starts])
        return [Box(y, x, height, width) for (y, height), (x, width) in product(*spans)]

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

    def read_valid(self, box: Box, bands: Sequence[int]) -> tuple[np.ndarray, np.ndarray | None]:
        """Also return which of the values are data, if the file marks any as missing."""
        return self.read(box, bands), None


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


class BandStreams(io.BytesIO):
    """The open files of a scene, by band. It stands where one file would, and has no bytes."""

    def __init__(self, streams: dict[str, IO[bytes]]) -> None:
        super().__init__()
        self.streams = streams

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()
        super().close()


def check_size(height: int, width: int, bands: int, dtype: np.dtype) -> None:
    """Refuse what is too large to decode whole."""
    decoding.check_pixels(height * width)
    if not 0 < bands <= MOST_BANDS:
        raise UnreadableImage(f"it has {bands:,} bands, and the limit is {MOST_BANDS:,}")
    if not height * width:
        raise UnreadableImage("it has no pixels")
    if height * width * bands * dtype.itemsize > LARGEST_SEGMENT:
        raise UnreadableImage(
            f"its values are over the limit of {LARGEST_SEGMENT >> 30} GiB; cut it with --tile"
        )


def is_tiff(stream: IO[bytes]) -> bool:
    stream.seek(0)
    return stream.read(4) in _TIFF


def open_raster(
    stream: IO[bytes],
    frames_as_bands: bool = False,
    most_pixels: int = MAX_PIXELS,
    indices: bool = False,
) -> Raster | None:
    """Open a TIFF, or decode a `.npy` or a 16-bit PNG, JPEG 2000 or PPM. None is for Pillow.

    With `indices`, as for a mask, that includes TIFFs with a palette or with fewer than 8 bits.
    """
    with reading():
        if isinstance(stream, BandStreams):
            from outrigger_data.images.stacked_bands import StackedBands

            return StackedBands(stream, most_pixels)
        if is_tiff(stream):
            from outrigger_data.images.tiff_layouts import open_tiff  # tifffile is slow to import

            return open_tiff(stream, frames_as_bands, indices)
        stream.seek(0)
        head = stream.read(1 << 12)
        if head.startswith(NPY):
            values = read_npy(stream, most_pixels)
            return InMemory(values, is_rgb=values.shape[2] == 3, alpha=None)
        if head.startswith(_PNG) and head[24:25] == b"\x10":
            size = int.from_bytes(head[16:20]) * int.from_bytes(head[20:24])
            return _png_16_bit(_rest(head, stream, size, most_pixels))
        if head.startswith(_JPEG_2000):
            return _jpeg_2000(stream, most_pixels)
        if (match := _PNM.match(head)) and int(match[1]) > 255:
            import cv2  # slow to import, seldom needed

            data = _rest(head, stream, math.prod(Image.open(io.BytesIO(head)).size), most_pixels)
            bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            return InMemory(np.atleast_3d(np.asarray(bgr))[..., ::-1])
    return None


def _rest(head: bytes, stream: IO[bytes], pixels: int, most_pixels: int) -> bytes:
    decoding.check_pixels(pixels, most_pixels)
    return head + stream.read()


def _png_16_bit(data: bytes) -> Raster:
    import imagecodecs

    turn = decoding.upright_turn(Image.open(io.BytesIO(data))) if b"eXIf" in data else None
    return InMemory(imagecodecs.png_decode(data), turn=turn)


def _jpeg_2000(stream: IO[bytes], most_pixels: int) -> Raster | None:
    import imagecodecs

    from outrigger_data.images.jpeg_2000_windows import open_tiled

    stream.seek(0)
    if CODESTREAM not in (head := stream.read(1 << 16)):  # behind long metadata
        head += stream.read()
    start = head.index(CODESTREAM)
    stream.seek(start + 8)
    size = stream.read(35)  # the SIZ marker's fields
    bands, bits_less_one = int.from_bytes(size[32:34]), size[34]
    if bits_less_one < 8 and bands <= 4:
        return None
    if bands == 1 and (tiled := open_tiled(stream, start)):
        return tiled
    stream.seek(0)
    decoding.check_pixels(int.from_bytes(size[:4]) * int.from_bytes(size[4:8]), most_pixels)
    return InMemory(imagecodecs.jpeg2k_decode(stream.read()), is_rgb=bands == 3, alpha=None)


@contextmanager
def reading() -> Iterator[None]:
    """Report whatever a codec raises as damage."""
    try:
        yield
    except (UnreadableImage, MemoryError):
        raise
    except Exception as error:  # each codec has errors of its own
        raise UnreadableImage(f"damaged image: {error}") from error
