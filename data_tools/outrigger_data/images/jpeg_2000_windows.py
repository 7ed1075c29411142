"""Reading a window of a tiled, single-band JPEG 2000 file, such as a band of Sentinel-2.

The codec decodes only whole images. So a tile is handed to it as a codestream of its own, whose
image area is that tile's, at the same place on the reference grid (ISO 15444-1, annex A).
"""

import struct
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import IO

import imagecodecs
import numpy as np

from outrigger_data.images import decoding
from outrigger_data.images.rasters import CODESTREAM, Box, Raster, reading

_SIZ = struct.Struct(">8I")
"""The image's far and near corner, a tile's size, and the first tile's corner, each as x and y."""
_SIZ_AT, _BITS_AT = 8, 42
_SOT = struct.Struct(">HHHI")
"""The marker that starts a part of a tile, its own length, the tile's number, the part's length."""
_START_OF_TILE, _END = 0xFF90, b"\xff\xd9"
_LENGTH_TABLES = (0xFF55, 0xFF57)
_PACKED_HEADERS = 0xFF60


class TiledJpeg2000(Raster):
    def __init__(self, stream: IO[bytes], header: bytes) -> None:
        """`stream` stands at the first tile, behind the main `header`."""
        self._stream, self._header = stream, header
        width, height, _, _, self._tile_width, self._tile_height, _, _ = _SIZ.unpack_from(
            header, _SIZ_AT
        )
        is_signed, bits_less_one = divmod(header[_BITS_AT], 128)
        dtype = np.dtype(f"{'ui'[is_signed]}{2 if bits_less_one < 16 else 4}")
        super().__init__(height=height, width=width, bands=1, dtype=dtype, is_rgb=False)
        self._parts = defaultdict[int, list[tuple[int, int]]](list)
        start, end = stream.tell(), stream.seek(0, 2)
        while stream.seek(start) + _SOT.size <= end:
            marker, _, tile, length = _SOT.unpack(stream.read(_SOT.size))
            if marker != _START_OF_TILE:
                break
            length = length or end - len(_END) - start  # the last part may leave it out
            if not _SOT.size < length <= end - start:
                raise ValueError("the file is cut short")
            self._parts[tile].append((start, length))
            start += length

    @property
    def segment(self) -> tuple[int, int]:
        return self._tile_height, self._tile_width

    def read(self, box: Box, bands: Sequence[int]) -> np.ndarray:
        (height, width), out = self.segment, np.empty((box.height, box.width), self.dtype)
        bottom, right = box.top + box.height, box.left + box.width
        tops = range(box.top - box.top % height, bottom, height)
        lefts = range(box.left - box.left % width, right, width)
        with reading():
            for top, left in product(tops, lefts):
                y, x = max(top - box.top, 0), max(left - box.left, 0)
                part = self._decode(top, left)[: bottom - top, : right - left]
                part = part[max(box.top - top, 0) :, max(box.left - left, 0) :]
                out[y : y + part.shape[0], x : x + part.shape[1]] = part
        return np.repeat(out[..., None], len(bands), axis=2)

    def _decode(self, top: int, left: int) -> np.ndarray:
        height, width = self.segment
        decoding.check_pixels(height * width)
        far = min(left + width, self.width), min(top + height, self.height)
        header = bytearray(self._header)
        _SIZ.pack_into(header, _SIZ_AT, *far, left, top, width, height, left, top)
        number = top // height * -(-self.width // width) + left // width
        if number not in self._parts:
            raise ValueError("the file is cut short")
        parts = []
        for start, length in self._parts[number]:
            self._stream.seek(start + _SOT.size)
            parts += [_SOT.pack(_START_OF_TILE, 10, 0, length)]
            parts += [self._stream.read(length - _SOT.size)]
        return imagecodecs.jpeg2k_decode(b"".join([header, *parts, _END]))


def open_tiled(stream: IO[bytes], start: int) -> Raster | None:
    """The codestream begins at `start`. None must be decoded whole."""
    stream.seek(start + 2)
    header = [CODESTREAM[:2]]
    while True:
        marker, length = struct.unpack(">HH", opening := stream.read(4))
        if marker == _START_OF_TILE:
            break
        if marker == _PACKED_HEADERS or length < 2:
            return None
        segment = opening + stream.read(length - 2)
        header += [] if marker in _LENGTH_TABLES else [segment]
    stream.seek(-4, 1)
    whole = b"".join(header)
    width, height, left, top, tile_width, tile_height, *first = _SIZ.unpack_from(whole, _SIZ_AT)
    is_plain = not any((left, top, *first)) and whole[_BITS_AT + 1 : _BITS_AT + 3] == b"\1\1"
    is_tiled = min(tile_width, tile_height) > 0 and (tile_width < width or tile_height < height)
    return TiledJpeg2000(stream, whole) if is_plain and is_tiled else None
