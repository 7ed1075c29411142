"""An image as its instrument measured it, and the lossless TIFF in which a shard holds it."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from outrigger_data.images import decoding
from outrigger_data.images.rasters import GDAL_NODATA, Box, Raster, open_raster, reading

Ranges = tuple[tuple[float, float], ...]
"""For each band, the values that become black and white."""
Scale = Literal["set", "image"]

EXTENSION = "tif"
SOFTWARE = "outrigger-measurement 1"
"""It marks a TIFF whose description is ours, and gives that format's version."""
_HEADER_BYTES = 1 << 16
USUAL_NODATA = (-9999, -32768)
"""These, and floats near their type's limits, are fill even in a file that does not say so."""


@dataclass(frozen=True)
class Measurement:
    values: np.ndarray
    """Upright, `(height, width, bands)`, integers or floats."""
    nodata: float | None = None
    """The file's own fill value. NaN is always nodata."""
    is_rgb: bool = False
    """Whether the file says that its first three bands are red, green and blue."""
    inverted: bool = False
    """Whether high values are dark."""
    scale: Scale | None = None
    """What its kind calls for, where that is known: one range for CT, and its own for MR."""
    volume_range: Ranges | None = None
    """For a slice, the robust range of its whole volume."""

    def floats(self, nodata: float | None = None) -> np.ndarray:
        """Return a copy of the values, with NaN for nodata. `nodata` replaces the file's own."""
        values = self.values.astype(np.result_type(self.values.dtype, np.float32))
        nodata = self.nodata if nodata is None else nodata
        with np.errstate(all="ignore"):
            missing = ~(np.abs(values) < 1e38)
            for fill in USUAL_NODATA if nodata is None else (nodata,):
                missing |= self.values == fill
        values[missing] = np.nan
        return values


def encode(image: Measurement) -> bytes:
    import tifffile

    values, bands = image.values, image.values.shape[2]
    facts = {name: value for name, value in vars(image).items() if name not in ("values", "nodata")}
    tifffile.imwrite(
        file := io.BytesIO(),
        values if bands > 1 else values[..., 0],
        photometric="minisblack",
        planarconfig="contig" if bands > 1 else None,
        compression="zlib",
        predictor=values.dtype.itemsize < 8,
        rowsperstrip=len(values),
        description=json.dumps(facts),
        software=SOFTWARE,
        metadata=None,
        extratags=[] if image.nodata is None else [(GDAL_NODATA, "s", 0, repr(image.nodata), True)],
    )
    return file.getvalue()


def decode(data: bytes) -> Measurement | None:
    """Read a sample of any shard. None is an ordinary 8-bit photo, for `decoding.decode`."""
    if data.startswith(b"II*\0") and SOFTWARE.encode() in data[:_HEADER_BYTES]:
        return _decode_ours(data)
    raster = open_raster(io.BytesIO(data))
    if raster is None or raster.is_ordinary:
        return None
    decoding.check_pixels(raster.height * raster.width)
    return measure(raster, raster.whole)


def _decode_ours(data: bytes) -> Measurement:
    import tifffile

    with reading(), tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        facts, nodata = json.loads(page.description), page.tags.valueof(GDAL_NODATA)
        if ranges := facts["volume_range"]:
            facts["volume_range"] = tuple(map(tuple, ranges))
        values = np.atleast_3d(page.asarray(maxworkers=1))
        return Measurement(values, None if nodata is None else float(nodata), **facts)


def measure(raster: Raster, box: Box, bands: Sequence[int] | None = None) -> Measurement:
    """Read a window of the user's file, with all of its bands or with these, counted from 1."""
    chosen = [band - 1 for band in bands] if bands else range(raster.bands)
    is_rgb = raster.is_rgb and list(chosen[:3]) == [0, 1, 2]
    return Measurement(raster.read(box, chosen), raster.nodata, is_rgb, raster.inverted)
