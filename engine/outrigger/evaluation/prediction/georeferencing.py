"""The GeoTIFF tags of an input, for its mask."""

import io
import math
from contextlib import suppress
from typing import IO, Any

from outrigger_data.convert.image_files import BandFiles, Content, open_file
from outrigger_data.images.rasters import is_tiff

Tags = list[tuple[int, int, int, Any, bool]]
"""As tifffile's `extratags`."""

ORIENTATION, _PIXEL_SCALE, _TRANSFORMATION = 274, 33550, 34264
_GEO_TAGS = (_PIXEL_SCALE, 33922, _TRANSFORMATION, 34735, 34736, 34737, 50844)
"""With the tie points, the GeoKeys and their parameters, and GDAL's RPC coefficients."""
_GEOJP2 = b"uuid" + bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03")
"""Begins the box in which a JPEG 2000 file, such as Sentinel-2's, holds a one-pixel GeoTIFF."""


def georeferencing(content: Content) -> Tags:
    """Return none for other files. A scene of one file a band has those of its finest band."""
    if isinstance(content, BandFiles):
        return min(map(georeferencing, content.files.values()), key=_pixel_size)
    with open_file(content) as stream:
        if is_tiff(stream):
            return _tags(stream)
        _, found, rest = stream.read(1 << 16).partition(_GEOJP2)
    return _tags(io.BytesIO(rest)) if found else []


def _tags(stream: IO[bytes]) -> Tags:
    import tifffile  # slow to import

    stream.seek(0)
    # What is wrong with a file is reported when its pixels are read.
    with suppress(Exception), tifffile.TiffFile(stream, name="image.tif") as file:
        tags = file.pages.first.tags
        if any(code in tags for code in _GEO_TAGS):
            kept = [tags[code] for code in _GEO_TAGS if code in tags]
            kept += [tags[ORIENTATION]] if tags.valueof(ORIENTATION, 1) != 1 else []
            return [(tag.code, tag.dtype, tag.count, _value(tag.value), True) for tag in kept]
    return []


def _value(value: Any) -> Any:
    """tifffile reads text in any encoding, and writes only ASCII unless it is given bytes."""
    return value.encode() if isinstance(value, str) else value


def _pixel_size(tags: Tags) -> float:
    sizes = (tag[3] for tag in tags if tag[0] in (_PIXEL_SCALE, _TRANSFORMATION))
    return min((math.hypot(*size[:2]) for size in sizes), default=math.inf)
