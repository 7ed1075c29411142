"""From an instrument's bands and values to 8-bit RGB, by one rule for a whole data set."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import Box, Raster

USUAL_NODATA = (-9999, -32768)
"""These, and floats near their type's limits, are fill even in a file that does not say so."""
MOST_TRANSLUCENT = 0.25
"""Of the visible pixels. A band tagged as alpha that has more between its ends is a measurement."""
ROWS_AT_ONCE = 256
_LIGHT, _DARK = 224, 32

SCALED = "images scaled to 8 bits from "
NOT_ALPHA = (
    "images whose last band is tagged as alpha but looks measured, and was left out; see --bands"
)
FIRST_FRAME = "images with further slices or time points, of which the first was used"
CLIPPED = "images that the range leaves nearly all black or white; see --range and --nodata"


class UnclearBands(UnreadableImage):
    """The file does not say which of its bands to show."""


class RangeNeeded(Exception):
    """An image of high bit depth was met before the data set's range was known."""


@dataclass(frozen=True)
class Scaling:
    bands: tuple[int, ...] | None = None
    """Those that become red, green and blue, counted from 1."""
    range: tuple[tuple[float, float], ...] | None = None
    """For each of the three, the 16-bit or float values that become 0 and 255."""
    nodata: float | None = None

    def to_dict(self) -> dict[str, Any]:
        ends = self.range and [list(pair) for pair in self.range]
        return {"bands": self.bands and list(self.bands), "range": ends, "nodata": self.nodata}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Raises `ValueError`, `KeyError` or `TypeError` if an edit made it impossible."""
        bands, ends, nodata = stored["bands"], stored["range"], stored["nodata"]
        if bands is not None and (
            len(bands) != 3 or any(type(b) is not int or b < 1 for b in bands)
        ):
            raise ValueError(f"its bands are {bands!r}")
        if ends is not None:
            ends = tuple((float(low), float(high)) for low, high in ends)
            if len(ends) != 3 or not all(-math.inf < low < high < math.inf for low, high in ends):
                raise ValueError(f"its range is {stored['range']!r}")
        return cls(bands and tuple(bands), ends, None if nodata is None else float(nodata))

    def __str__(self) -> str:
        parts = [f"bands {' '.join(map(str, self.bands))}"] if self.bands else []
        if self.range:
            ends = self.range if len(set(self.range)) > 1 else self.range[:1]
            parts.append("range " + ", ".join(f"{low:g} to {high:g}" for low, high in ends))
        parts += [] if self.nodata is None else [f"nodata {self.nodata:g}"]
        return "; ".join(parts) or "no scaling"

    def chosen(self, raster: Raster) -> list[int]:
        """Return one band for grey or three for colour, counted from 0."""
        is_grey = raster.bands == 1 or raster.alpha == 1
        if self.bands is None and raster.frames > 1:
            raise UnclearBands(
                f"it has {raster.frames} pages; save each as an image, or say which to show, as in "
                f"--bands {'1 1 1' if is_grey else '1 2 3'} for the first"
            )
        if self.bands is None or (is_grey and self.bands == (1, 2, 3)):
            if is_grey or raster.is_rgb or raster.bands == 3:
                return [0] if is_grey else [0, 1, 2]
            example = "1 2 1" if raster.bands == 2 else "3 2 1"
            raise UnclearBands(
                f"it has {raster.bands} bands; say which are red, green and blue, as in "
                f"--bands {example}"
            )
        if max(self.bands) > raster.bands:
            raise UnreadableImage(
                f"--bands names band {max(self.bands)}, and it has {raster.bands}"
            )
        return [band - 1 for band in self.bands]


@dataclass(frozen=True)
class Window:
    """A part of a raster, with the bands that will be shown."""

    raster: Raster
    scaling: Scaling
    values: np.ndarray
    alpha: np.ndarray | None
    remarks: tuple[str, ...]

    @classmethod
    def read(cls, raster: Raster, box: Box, scaling: Scaling) -> Self:
        bands, remarks = scaling.chosen(raster), [FIRST_FRAME] * (raster.frames > 1)
        if raster.alpha is None or scaling.bands:
            return cls(raster, scaling, raster.read(box, bands), None, tuple(remarks))
        values = raster.read(box, [*bands, raster.alpha])
        opaque = np.iinfo(raster.dtype).max if raster.dtype.kind in "iu" else 1
        visible = np.count_nonzero(alpha := values[..., -1])
        translucent = visible - np.count_nonzero(alpha == opaque)
        # Where all that is visible has one colour, the alpha band holds the picture.
        if translucent > MOST_TRANSLUCENT * visible and np.ptp(values[alpha != 0][:, :-1], 0).any():
            return cls(raster, scaling, values[..., :-1], None, (*remarks, NOT_ALPHA))
        return cls(raster, scaling, values[..., :-1], alpha / np.float32(opaque), tuple(remarks))

    def measured(self, where: Any) -> np.ndarray:
        """Return `values[where]` as floats, NaN for nodata. Complex values become decibels."""
        stored = self.values[where]
        values = stored.astype(np.result_type(stored.dtype, np.float32))
        nodata = self.raster.nodata if self.scaling.nodata is None else self.scaling.nodata
        with np.errstate(all="ignore"):
            missing = ~(np.abs(values) < 1e38)
            for fill in USUAL_NODATA if nodata is None else (nodata,):
                missing |= stored == fill
            if values.dtype.kind == "c":
                missing |= values == 0
                values = 20 * np.log10(np.abs(values))
        if self.alpha is not None:
            missing |= self.alpha[where][..., None] == 0
        values[missing] = np.nan
        return values

    def to_8_bits(self, box: Box) -> np.ndarray:
        """Return a part of the window as uint8 `(height, width, 1 or 3)`. Nodata is black."""
        out = np.empty((box.height, box.width, self.values.shape[2]), np.uint8)
        for top in range(0, box.height, ROWS_AT_ONCE):
            rows = slice(box.top + top, box.top + min(top + ROWS_AT_ONCE, box.height))
            out[top : top + ROWS_AT_ONCE] = self._levels(
                (rows, slice(box.left, box.left + box.width))
            )
        return out

    def _levels(self, where: tuple[slice, slice]) -> np.ndarray:
        levels = self._opaque_levels(where)
        if self.alpha is None:
            return levels
        alpha = self.alpha[where][..., None]
        shown = levels if self.raster.premultiplied else levels * alpha
        return np.rint(shown + self._ground * (1 - alpha)).clip(0, 255)

    @cached_property
    def _ground(self) -> int:
        assert self.alpha is not None
        every = slice(None, None, max(1, min(self.alpha.shape) // 512))
        levels, alpha = self._opaque_levels((every, every)), self.alpha[every, every]
        if self.raster.premultiplied:
            levels = levels / np.maximum(alpha, 1e-6)[..., None]
        return ground_level(levels, alpha) if (alpha < 1).any() else 255

    def _opaque_levels(self, where: tuple[slice, slice]) -> np.ndarray:
        levels = self.values[where]
        if not self.raster.is_8_bit:
            if self.scaling.range is None:
                raise RangeNeeded
            values = self.measured(where)
            low, high = np.array(self.scaling.range, values.dtype).T
            if values.shape[2] == 1:  # grey stays grey among colour images
                low, high = low.min(), high.max()
            with np.errstate(over="ignore"):
                levels = np.rint(((values - low) * (255 / (high - low))).clip(0, 255))
        if self.raster.inverted:
            levels = 255 - levels
        return np.nan_to_num(levels, copy=False)


def ground_level(levels: np.ndarray, alpha: np.ndarray) -> int:
    """Return the grey to show where `(height, width, bands)` levels are transparent.

    It is white, as in a viewer, unless most of the picture would vanish on that.
    """
    visible = alpha.sum(dtype=float)
    if alpha[levels.min(axis=2) >= _LIGHT].sum(dtype=float) <= visible * 2 / 3:
        return 255
    return 128 if alpha[levels.max(axis=2) < _DARK].sum(dtype=float) > visible / 20 else 0
