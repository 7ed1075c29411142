"""Finding a data set's pixel format from a sample of its images."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Measurement, Ranges, Scale
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.robust_ranges import robust_range, some_pixels

IMAGES = 256
MOST_VALUES = 1 << 25
"""Of all the sampled pixels together, so that hyperspectral images fit in memory."""
FLAT_LEVELS, MOST_FLATTENED = 8, 0.25
"""One range suits a set unless it leaves more than this share of the images so few levels."""


def survey(
    images: Iterable[Measurement | None],
    choices: PixelChoices,
    held: PixelFormat | None = None,
) -> PixelFormat | None:
    """Return the format, or None if all images are 8-bit photos, which are None themselves.

    It reads up to `IMAGES`. `held` says which bands they have, if not all of the instrument's.
    """
    seen = [one and _sampled(one) for one in islice(images, IMAGES)]
    if not (found := [one for one in seen if one]):
        return None
    counts = Counter(one.values.shape[2] for one in found)
    count = 3 if counts.keys() == {1, 3} else counts.most_common(1)[0][0]
    found = [one for one in found if one.values.shape[2] in (count, 1 if count == 3 else count)]
    own = held.bands if held else tuple(range(1, count + 1))
    bands = choices.bands or own
    for flag, named, among in (("--bands", bands, own), ("--rgb", choices.rgb or (), bands)):
        if missing := [band for band in named if band not in among]:
            raise UserError(f"{flag} names band {missing[0]}, and the images have {_listed(among)}")
    format = PixelFormat(
        held.measured if held else count,
        bands,
        np.result_type(*(one.values.dtype for one in found)).name,
        choices.rgb or _rgb(bands, own, found, held),
        nodata=choices.nodata,
        is_photos=2 * len(found) < len(seen) and len(bands) in (1, 3),
    )
    places = [own.index(band) for band in bands]
    pixels = [
        np.broadcast_to(one.floats(choices.nodata)[:, 0], (len(one.values), count))[:, places]
        for one in found
    ]
    ranges = choices.range or _usual_range(format, pixels)
    ranges = ranges * len(bands) if len(ranges) == 1 else ranges
    scale = choices.scale or ("set" if choices.range else _scale(found, pixels, ranges))
    format = replace(format, scale=scale, range=ranges if scale == "set" else None)
    levels = np.concatenate([format.levels(one, own)[:, 0] for one in found]) / 255
    mean, std = levels.mean(axis=0, dtype=float), levels.std(axis=0, dtype=float).clip(min=0.02)
    return replace(format, mean=tuple(mean.round(4).tolist()), std=tuple(std.round(4).tolist()))


def _sampled(image: Measurement) -> Measurement:
    """Return some of its pixels, as an image one pixel wide."""
    pixels = some_pixels(image.values)
    step = max(1, pixels.size * IMAGES // MOST_VALUES)
    return replace(image, values=pixels[::step, None].copy())


def _rgb(
    bands: tuple[int, ...], own: tuple[int, ...], found: list[Measurement], held: PixelFormat | None
) -> tuple[int, int, int] | None:
    """Three bands are red, green and blue. Among more, the shards or the files may name them."""
    named = held.rgb if held else own[:3] if all(one.is_rgb for one in found) else None
    if len(bands) == 3 and not (named and bands == own):
        named = bands
    return (named[0], named[1], named[2]) if named and set(named) <= set(bands) else None


def _usual_range(format: PixelFormat, pixels: list[np.ndarray]) -> Ranges:
    return ((0.0, 255.0),) if format.dtype == "uint8" else robust_range(np.concatenate(pixels))


def _scale(found: list[Measurement], pixels: list[np.ndarray], ranges: Ranges) -> Scale:
    known = Counter(one.scale for one in found if one.scale)
    if len(known) > 1:
        raise UserError(
            "some images share one range, as CT's do, and some are each scaled by themselves, as "
            "MR's are; shard them apart, or give --scale image"
        )
    if known:
        return next(iter(known))
    low, high = np.array(ranges).T
    flattened = 0
    for own in pixels:
        ends = np.array(robust_range(own)).T
        levels = np.diff(((ends - low) * 255 / (high - low)).clip(0, 255), axis=0).max()
        flattened += levels < FLAT_LEVELS and len(np.unique(own)) > 4 * FLAT_LEVELS
    if flattened > MOST_FLATTENED * len(pixels) and found[0].values.dtype != np.uint8:
        raise UserError(
            f"one range for all images would leave {flattened} of {len(pixels)} with under "
            f"{FLAT_LEVELS} grey levels. Give `--scale image` if their units differ, as in MR and "
            "much microscopy, or `--scale set` if the instrument is calibrated"
        )
    return "set"


def _listed(bands: tuple[int, ...]) -> str:
    return (
        f"1 to {len(bands)}" if bands == (*range(1, len(bands) + 1),) else " ".join(map(str, bands))
    )
