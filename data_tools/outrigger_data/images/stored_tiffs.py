"""The lossless TIFF in which a shard holds a measured image: one zstd strip, and facts as JSON.

tifffile and GDAL read it. Training reads its header directly, since tifffile takes longer over
the tags of a small image than zstd does over its pixels.
"""

import io
import json
import struct
import zlib
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import GDAL_NODATA, check_size, reading

VERSION = 1
SOFTWARE = "outrigger-measurement "
"""The Software tag is this and the version."""
_START = b"II*\0\x08\0\0\0"
_ENTRY = struct.Struct("<HHII")
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _DESCRIPTION, _OFFSET = 256, 257, 258, 259, 270, 273
_BANDS, _LENGTH, _PLANAR, _SOFTWARE, _PREDICTOR, _KIND = 277, 279, 284, 305, 317, 339
_ASCII, _SHORT = 2, 3
_ZSTD = 50000
_KINDS = {1: "u", 2: "i", 3: "f"}


class StoredTiff(NamedTuple):
    values: np.ndarray
    """`(height, width, bands)`."""
    nodata: float | None
    facts: dict[str, Any]


def write(image: StoredTiff) -> bytes:
    import tifffile

    values = np.ascontiguousarray(image.values, image.values.dtype.newbyteorder("<"))
    # The predictor for floats saves a tenth of their size, and triples the time to decode them.
    has_predictor = values.dtype.kind in "iu" and values.dtype.itemsize < 8
    strip = imagecodecs.zstd_encode(
        imagecodecs.delta_encode(values, axis=1) if has_predictor else values, level=1
    )
    has_bands = values.shape[2] > 1
    nodata = [] if image.nodata is None else [(GDAL_NODATA, "s", 0, repr(float(image.nodata)))]
    tifffile.imwrite(
        file := io.BytesIO(),
        iter([strip]),
        shape=values.shape if has_bands else values.shape[:2],
        dtype=values.dtype,
        byteorder="<",
        photometric="minisblack",
        planarconfig="contig" if has_bands else None,
        compression=_ZSTD,
        predictor=has_predictor,
        rowsperstrip=len(values),
        description=json.dumps(image.facts | {"crc32": zlib.crc32(strip)}),
        software=f"{SOFTWARE}{VERSION}",
        metadata=None,
        extratags=[(*tag, True) for tag in nodata],
    )
    return file.getvalue()


def read(data: bytes) -> StoredTiff | None:
    """None is another program's file. GDAL keeps our tags when it saves in another layout."""
    if not data.startswith(_START):
        return None
    with reading():
        tags = _Tags(data)
        if not (software := tags.text(_SOFTWARE)).startswith(SOFTWARE.encode()):
            return None
        if (version := int(software.removeprefix(SOFTWARE.encode()))) > VERSION:
            raise UnreadableImage(
                f"it is a measured image of version {version}, and this release reads up to "
                f"{VERSION}; upgrade Outrigger"
            )
        facts = json.loads(tags.text(_DESCRIPTION))
        start, length, checksum = tags.number(_OFFSET), tags.number(_LENGTH), facts.pop("crc32")
        if tags.number(_COMPRESSION) != _ZSTD or not tags.is_one_strip:
            return None
        if zlib.crc32(strip := memoryview(data)[start : start + length]) != checksum:
            raise ValueError("its pixels do not match their checksum")
        shape = tags.number(_HEIGHT), tags.number(_WIDTH), tags.number(_BANDS)
        dtype = np.dtype(f"<{_KINDS[tags.number(_KIND)]}{tags.number(_BITS) // 8}")
        check_size(*shape, dtype)
        values = np.empty(shape, dtype)
        if len(imagecodecs.zstd_decode(strip, out=values.reshape(-1).view("u1"))) != values.nbytes:
            raise ValueError("it has fewer pixels than its header says")
        if tags.number(_PREDICTOR) == 2:
            imagecodecs.delta_decode(values, axis=1, out=values)
        nodata = tags.text(GDAL_NODATA)
        return StoredTiff(values, float(nodata) if nodata else None, facts)


class _Tags:
    """Those of a little-endian TIFF whose first directory follows its header."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        entries = data[10 : 10 + int.from_bytes(data[8:10], "little") * _ENTRY.size]
        self._entries = {entry[0]: entry[1:] for entry in _ENTRY.iter_unpack(entries)}

    @property
    def is_one_strip(self) -> bool:
        return self._entries.get(_OFFSET, (0, 0, 0))[1] == 1 and self.number(_PLANAR) == 1

    def number(self, tag: int) -> int:
        """Return the first of a tag's values. Each tag that may be absent has the default 1."""
        kind, count, value = self._entries.get(tag, (_SHORT, 1, 1))
        if kind != _SHORT:
            return value
        return value & 0xFFFF if count <= 2 else struct.unpack_from("<H", self._data, value)[0]

    def text(self, tag: int) -> bytes:
        kind, count, value = self._entries.get(tag, (_ASCII, 0, 0))
        whole = value.to_bytes(4, "little") if count <= 4 else self._data[value : value + count]
        return whole[:count].rstrip(b"\0") if kind == _ASCII else b""
