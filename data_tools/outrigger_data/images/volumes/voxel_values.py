"""From stored numbers to measured values, and telling CT by its Hounsfield units."""

import numpy as np

from outrigger_data.images.robust_ranges import MOST_PIXELS

AIR = (-1200, -700)
"""Air is -1000 HU. Noise goes lower, and a crop may hold nothing thinner than lung."""
BELOW_AIR = -1500
"""Only padding lies lower, most often at -2000, -2048 or -3024."""
_AT_ONCE = 1 << 20


def rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """Return `slope * stored + intercept` in the smallest type that loses nothing."""
    if (slope, intercept) == (1, 0):
        return stored.astype(stored.dtype.newbyteorder("="), copy=False)
    wide = stored.dtype.kind in "iu" and stored.itemsize > 2
    dtype: type = np.float64 if wide or stored.itemsize > 4 else np.float32
    if stored.dtype.kind in "iu" and slope % 1 == intercept % 1 == 0:
        low, high = sorted(float(end) * slope + intercept for end in (stored.min(), stored.max()))
        fitting = (
            t for t in (np.int16, np.int32) if np.iinfo(t).min <= low <= high <= np.iinfo(t).max
        )
        dtype = next(fitting, np.float64)
    values: np.ndarray = np.empty_like(stored, dtype)
    sources, targets = stored.ravel("K"), values.ravel("K")
    for start in range(
        0, stored.size, _AT_ONCE
    ):  # a whole volume in float64 is four times its size
        part = slice(start, start + _AT_ONCE)
        targets[part] = sources[part].astype(np.float64) * slope + intercept
    return values


def looks_like_ct(values: np.ndarray) -> bool:
    """Whether its lowest values, padding aside, are those of air in Hounsfield units."""
    sample = _sample(values)
    sample = sample[sample > BELOW_AIR]
    return bool(len(sample) and AIR[0] <= np.percentile(sample, 0.5) <= AIR[1])


def untagged_padding(hounsfield: np.ndarray) -> float | None:
    """Return the value outside a CT's field of view, which many files do not declare."""
    sample = _sample(hounsfield)
    found, counts = np.unique(sample[sample < BELOW_AIR], return_counts=True)
    return float(found[counts.argmax()]) if counts.sum() else None


def _sample(values: np.ndarray) -> np.ndarray:
    return values.flat[np.random.RandomState(0).randint(values.size, size=MOST_PIXELS)]
