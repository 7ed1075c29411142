"""Percentile ranges of measured values, for a whole data set, a volume or one image."""

import numpy as np

from outrigger_data.images.measurements import Ranges

PERCENTILES = (0.2, 99.8)
"""They leave out hot pixels and glints, and keep the few bright cells of a sparse image."""
MOST_PIXELS = 1 << 14


def own_range(values: np.ndarray) -> Ranges:
    """Return the range of each band of floats, `(..., bands)`, from a fixed sample of pixels."""
    return robust_range(some_pixels(values))


def some_pixels(values: np.ndarray) -> np.ndarray:
    """From `(..., bands)` to `(pixels, bands)`. NumPy promises to keep this generator's stream."""
    pixels = values.reshape(-1, values.shape[-1])
    if len(pixels) <= MOST_PIXELS:
        return pixels
    return pixels[np.random.RandomState(0).randint(len(pixels), size=MOST_PIXELS)]


def robust_range(pixels: np.ndarray) -> Ranges:
    """`pixels` is `(pixels, bands)`, with NaN for nodata."""
    return tuple(_ends(band[~np.isnan(band)]) for band in pixels.T)


def _ends(values: np.ndarray) -> tuple[float, float]:
    if not len(values):
        return 0.0, 1.0
    usual = np.percentile(values, PERCENTILES, method="nearest")
    first = float(values[0])
    flat = (min(0.0, 2 * first), max(0.0, 2 * first))  # one value alone becomes mid-grey
    for low, high in (usual, (values.min(), values.max()), flat):
        if low < high:
            short = float(f"{low:.6g}"), float(f"{high:.6g}")  # as printed, so it can be typed
            is_close = np.allclose(short, (low, high), rtol=0, atol=1e-3 * (high - low))
            return short if is_close else (float(low), float(high))
    return 0.0, 1.0
