"""Percentile ranges of measured values, for a whole data set, a volume or one image."""

from functools import lru_cache

import numpy as np

from outrigger_data.images.measurements import Ranges

PERCENTILES = (0.2, 99.8)
"""They leave out hot pixels and glints, and keep the few bright cells of a sparse image."""
MOST_PIXELS = 1 << 14


def own_range(values: np.ndarray) -> Ranges:
    """Return the range of each band of values, `(..., bands)`, from a fixed sample of pixels."""
    return robust_range(some_pixels(values))


def some_pixels(values: np.ndarray, most: int = MOST_PIXELS) -> np.ndarray:
    """From `(..., bands)` to `(pixels, bands)`."""
    pixels = values.reshape(-1, values.shape[-1])
    return pixels if len(pixels) <= most else pixels.take(_places(len(pixels), most), axis=0)


@lru_cache(maxsize=16)
def _places(pixels: int, count: int) -> np.ndarray:
    """Random, since a stride could keep to a few columns. NumPy promises to keep this stream."""
    return np.random.RandomState(0).randint(pixels, size=count)


def robust_range(pixels: np.ndarray) -> Ranges:
    """`pixels` is `(pixels, bands)`, with NaN for nodata."""
    bands = pixels.T.astype(np.result_type(pixels.dtype, np.float32), order="C")
    bands.sort()  # NaN comes last
    counts = len(pixels) - np.isnan(bands).sum(axis=1)
    return tuple(_ends(band[:count]) for band, count in zip(bands, counts.tolist(), strict=True))


def _ends(ordered: np.ndarray) -> tuple[float, float]:
    if not len(ordered):
        return 0.0, 1.0
    usual = [float(ordered[round((len(ordered) - 1) * share / 100)]) for share in PERCENTILES]
    least, most = float(ordered[0]), float(ordered[-1])
    flat = (min(0.0, 2 * least), max(0.0, 2 * least))  # one value alone becomes mid-grey
    for low, high in (usual, (least, most), flat):
        if low < high:
            short = float(f"{low:.6g}"), float(f"{high:.6g}")  # as printed, so it can be typed
            is_close = max(abs(short[0] - low), abs(short[1] - high)) <= 1e-3 * (high - low)
            return short if is_close else (low, high)
    return 0.0, 1.0
