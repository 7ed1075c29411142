"""One percentile range for a data set's 16-bit and float images, from a sample of their pixels."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np

from outrigger_data.convert.image_files import Content, open_file
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.rasters import Box, open_raster
from outrigger_data.images.scaling import Scaling, Window
from outrigger_data.limits import LARGEST_WHOLE_SCENE
from outrigger_data.progress import Skip

PERCENTILES = (0.2, 99.8)
"""They leave out hot pixels and glints, and keep the few bright cells of a sparse image."""
IMAGES = 256
PIXELS_AN_IMAGE = 1 << 14
_SIDE = 256
"""Of the squares in which a scene is sampled."""


@dataclass(frozen=True)
class Probe:
    content: Content
    box: Box | None = None
    is_scene: bool = False
    """Whether it will be tiled. Its empty parts are then no part of the data set."""


def sample_pixels(scaling: Scaling, seed: int, probe: Probe) -> np.ndarray | None:
    """Return `(pixels, 3)` values, with NaN for nodata; None for an 8-bit image."""
    most = LARGEST_WHOLE_SCENE if probe.is_scene else MAX_PIXELS
    # What is wrong with a file is reported when it is written.
    with suppress(UnreadableImage, OSError, Skip), open_file(probe.content) as stream:
        raster = open_raster(stream, scaling.bands is not None, most)
        if raster is None or raster.is_8_bit:
            return None
        box = probe.box or raster.whole
        if (pixels := box.height * box.width) > most:
            return None
        window = Window.read(raster, box, scaling)
        drawn = np.random.RandomState(seed).randint(pixels, size=PIXELS_AN_IMAGE)
        places = drawn if pixels > PIXELS_AN_IMAGE else np.arange(pixels)
        rows, columns = np.divmod(places, box.width)
        if probe.is_scene:
            varied = _varied_squares(window.values)[rows // _SIDE, columns // _SIDE]
            rows, columns = rows[varied], columns[varied]
        values = window.measured((rows, columns))
        return None if np.isnan(values).all() else np.broadcast_to(values, (len(values), 3))
    return None


def _varied_squares(values: np.ndarray) -> np.ndarray:
    tops, lefts = (range(0, side, _SIDE) for side in values.shape[:2])
    squares = [[values[y : y + _SIDE, x : x + _SIDE] for x in lefts] for y in tops]
    return np.array([[(square != square[0, 0]).any() for square in row] for row in squares])


def robust_range(samples: Iterable[np.ndarray | None]) -> tuple[tuple[float, float], ...]:
    found = list(islice((sample for sample in samples if sample is not None), IMAGES))
    values = np.concatenate([np.empty((0, 3)), *found])
    return tuple(_ends(band[~np.isnan(band)]) for band in values.T)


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
