"""An image as its instrument measured it, from a window of a file or from a shard's sample."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import inf
from typing import Any, Literal

import numpy as np
from PIL import Image

from outrigger_data.images import decoding, stored_tiffs
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.numpy_arrays import NPY
from outrigger_data.images.rasters import Box, Raster, check_size, open_raster, reading
from outrigger_data.images.stored_tiffs import StoredTiff

Ranges = tuple[tuple[float, float], ...]
"""For each band, the values that become black and white."""
Scale = Literal["set", "image"]

EXTENSION = "tif"
SOFTWARE = stored_tiffs.SOFTWARE
USUAL_NODATA = (-9999, -32768)
"""These, and floats near their type's limits, are fill even in a file that does not say so."""
_STEPS = {
    decoding.TO_UPRIGHT[orientation]: steps
    for orientation, steps in enumerate(
        [(1, -1), (-1, -1), (-1, 1), (1, 1), (1, -1), (-1, -1), (-1, 1)], 2
    )
}
"""Down the rows and along the columns, once the sides are swapped."""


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
    is_masked: bool = False
    """Whether `nodata` stands for pixels that a mask hid, so that no other value replaces it."""

    def fills(self, nodata: float | None = None) -> tuple[float, ...]:
        """Return the values that are nodata. `nodata` replaces the file's own."""
        own = () if self.nodata is None else (self.nodata,)
        if nodata is not None:
            return (nodata, *own) if self.is_masked else (nodata,)
        return USUAL_NODATA + own if self.is_masked or not own else own

    def floats(self, nodata: float | None = None) -> np.ndarray:
        """Return a copy of the values, with NaN for nodata. `nodata` replaces the file's own."""
        values = self.values.astype(np.result_type(self.values.dtype, np.float32))
        with np.errstate(all="ignore"):
            missing = ~(np.abs(values) < 1e38)
            for fill in self.fills(nodata):
                found = self.values == fill
                # Real pixels reach both ends of 8 bits, so there all bands must have the fill.
                missing |= found.all(-1, keepdims=True) if self.values.dtype == np.uint8 else found
        values[missing] = np.nan
        return values


def encode(image: Measurement) -> bytes:
    facts = {
        "is_rgb": bool(image.is_rgb),
        "inverted": bool(image.inverted),
        "scale": image.scale,
        "volume_range": image.volume_range,
        "is_masked": image.is_masked,
    }
    return stored_tiffs.write(StoredTiff(image.values, image.nodata, facts))


def decode(data: bytes) -> Measurement | None:
    """Read a sample of any shard. None is an ordinary 8-bit photo, for `decoding.decode`."""
    if data.startswith(b"\xff\xd8") or (data.startswith(b"\x89PNG") and data[24:25] != b"\x10"):
        return None
    if stored := stored_tiffs.read(data):
        with reading():
            return _with_facts(*stored)
    if (raster := open_raster(io.BytesIO(data))) is None:
        return None
    check_size(raster.height, raster.width, raster.bands, raster.dtype)
    if raster.is_ordinary and not data.startswith(NPY):
        return None
    return measure(raster, raster.whole)


def _with_facts(values: np.ndarray, nodata: float | None, facts: dict[str, Any]) -> Measurement:
    if (ranges := facts["volume_range"]) is not None:
        ranges = tuple((float(low), float(high)) for low, high in ranges)
        if len(ranges) != values.shape[2] or not all(-inf < a < b < inf for a, b in ranges):
            raise ValueError("its volume's range does not fit its bands")
    if (scale := facts["scale"]) not in (None, "set", "image"):
        raise ValueError("its scale is unknown")
    is_rgb, inverted, is_masked = (bool(facts[n]) for n in ("is_rgb", "inverted", "is_masked"))
    return Measurement(values, nodata, is_rgb, inverted, scale, ranges, is_masked)


def measure(raster: Raster, box: Box, bands: Sequence[int] | None = None) -> Measurement:
    """Read a window of the user's file, with all of its bands or with these, counted from 1.

    `box` is in the file's own orientation. Transparency is no band, unless `bands` names it.
    """
    if raster.frames > 1:
        raise UnreadableImage(
            f"it has {raster.frames} pages; `outrigger shard folder` makes a sample of each"
        )
    count = raster.bands if raster.palette is None else 3
    if bands and max(bands) > count:
        raise UnreadableImage(f"--bands names band {max(bands)}, and it has {count}")
    chosen = [band - 1 for band in bands] if bands else list(range(count - raster.is_transparent))
    is_rgb = (raster.is_rgb or raster.palette is not None) and chosen[:3] == [0, 1, 2]
    values, valid = _read(raster, box, chosen if raster.palette is None else [0])
    nodata = raster.nodata
    if raster.palette is not None:
        valid = _both(valid, None if nodata is None else values != nodata)
        values, nodata = raster.palette.astype(np.uint8)[values[..., 0]][..., chosen], None
    elif values.dtype.kind == "c":
        valid = _both(valid, (values != 0) & (values != nodata))
        with np.errstate(all="ignore"):
            values, nodata = (20 * np.log10(np.abs(values))).astype(np.float32), None
    elif values.dtype.kind == "b":
        values = values * np.uint8(255)
    elif values.dtype.name == "float16":  # which few programs read
        with np.errstate(over="ignore"):
            values, nodata = values.astype(np.float32), nodata and float(np.float16(nodata))
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    image = Measurement(values, nodata, is_rgb, raster.inverted)
    if valid is not None and not valid.all():
        image = masked(image, np.broadcast_to(valid, values.shape))
    return replace(image, values=np.ascontiguousarray(upright(image.values, raster.turn)))


def upright(values: np.ndarray, turn: Image.Transpose | None) -> np.ndarray:
    """Turn `(height, width, ...)` as Pillow turns an image."""
    if turn is None:
        return values
    down, across = _STEPS[turn]
    return (values.swapaxes(0, 1) if turn in decoding.SWAPS_SIDES else values)[::down, ::across]


def _read(raster: Raster, box: Box, bands: list[int]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the values, and which are valid by the codec, the alpha band and the mask band."""
    if raster.alpha is None or raster.alpha in bands or not raster.is_transparent:
        values, valid = raster.read_valid(box, bands)
    else:
        values, valid = raster.read_valid(box, [*bands, raster.alpha])
        valid = _both(None if valid is None else valid[..., :-1], values[..., -1:] > 0)
        values = values[..., :-1]
    if mask := raster.mask:
        valid = _both(valid, mask.read(box, bands if mask.bands == raster.bands else [0]) != 0)
    return values, valid


def _both(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    return other if one is None else one if other is None else one & other


def masked(image: Measurement, valid: np.ndarray) -> Measurement:
    """Give the other pixels NaN, or in integers a nodata value that no valid pixel has."""
    values = image.values
    if values.dtype.kind == "f":
        return replace(image, values=np.where(valid, values, np.nan))
    limits = np.iinfo(values.dtype)
    low, high = int(limits.min), int(limits.max)
    if image.nodata is not None and image.nodata % 1 == 0 and low <= image.nodata <= high:
        fill: int | None = int(image.nodata)
    elif values.dtype == np.uint8:  # black is how nodata is shown, even where it cannot be marked
        fill = high if image.inverted else low
        if ((values == fill) & valid).all(axis=-1).any():
            return replace(image, values=np.where(valid, values, fill))
    else:
        # Nodata is kept as a float, which does not hold every 64-bit integer.
        used, last = set(np.unique(values[valid]).tolist()), min(high, 1 << 53)
        fill = next((n for n in chain((low, last), range(low, last)) if n not in used), None)
    if fill is None:
        values, fill = values.astype(np.int32), low - 1
    return replace(image, values=np.where(valid, values, fill), nodata=float(fill), is_masked=True)
