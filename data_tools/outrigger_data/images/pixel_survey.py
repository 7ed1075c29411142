"""Finding a data set's pixel format from a sample of its images."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Measurement, Ranges, Scale
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.robust_ranges import MOST_PIXELS, robust_range, some_pixels
from outrigger_data.images.volumes.voxel_values import BELOW_AIR
from outrigger_data.limits import MOST_BANDS

IMAGES = 256
FIRST_LOOK = 16
"""If so many images are all 8-bit photos, so is the set, and it needs no survey."""
MOST_VALUES = 1 << 25
"""Of all the sampled pixels together, so that hyperspectral images fit in memory."""
FLAT_LEVELS, MOST_FLATTENED = 8, 0.25
"""One range suits a set unless it leaves more than this share of the images so few levels."""
LEAST_FILL = 0.05
"""A type's limit is a fill value if it covers this share of some image. Less is saturation."""


def survey(
    images: Iterable[Measurement | None],
    choices: PixelChoices,
    held: PixelFormat | None = None,
    among_photos: bool = False,
) -> PixelFormat | None:
    """Return the format, or None if all images are 8-bit photos, which are None themselves.

    It reads up to `IMAGES`. `held` says which bands they have, if not all of the instrument's.
    `among_photos` says that they are the few others in a set of photos.
    """
    seen = [one and sampled(one) for one in islice(images, IMAGES)]
    if not (found := [one for one in seen if one]):
        return None
    among_photos |= 2 * len(found) <= len(seen)
    count = len(held.bands) if held else _usual_count(found, among_photos or choices.measured == 3)
    if not (found := [one for one in found if fits(one.values.shape[2], count)]):
        return None
    own = held.bands if held else tuple(range(1, count + 1))
    measured, bands = held.measured if held else count, choices.bands or own
    _check(
        replace(choices, measured=None) if among_photos and choices.measured == 1 else choices,
        measured,
        own,
    )
    dtype = np.result_type(*(one.values.dtype for one in found))
    rgb = choices.rgb or _rgb(bands, own, found, held)
    format = PixelFormat(measured, bands, dtype.name, rgb, nodata=choices.nodata)

    ranged = [one for one in found if one.values.dtype != np.uint8] or found
    places = [own.index(band) for band in bands]
    pixels = [
        np.broadcast_to(one.floats(choices.nodata)[:, 0], (len(one.values), count))[:, places]
        for one in ranged
    ]
    if choices.nodata is None and (limit := isolated_limit(ranged, pixels)) is not None:
        is_fill = max((one == limit).all(axis=1).mean() for one in pixels) >= LEAST_FILL
        if is_fill and not any(np.isnan(one).any() for one in pixels):  # it replaces other nodata
            format = replace(format, nodata=limit)
        pixels = [np.where(one == limit, np.nan, one) for one in pixels]
    pixels = [without_padding(*both) for both in zip(ranged, pixels, strict=True)]
    usual = ((0.0, 255.0),) if dtype == np.uint8 else robust_range(np.concatenate(pixels))
    ranges = _for_each_band(choices.range or usual, len(bands))
    scale = choices.scale or (
        "set" if choices.range or among_photos else _scale(ranged, pixels, ranges)
    )
    is_8_bit = dtype == np.uint8 and scale == "set"
    is_photos = format.is_rgb and (among_photos or is_8_bit)
    format = replace(
        format, scale=scale, range=ranges if scale == "set" else None, is_photos=is_photos
    )
    levels = np.concatenate([format.levels(one, own)[:, 0] for one in found]) / 255
    mean, std = levels.mean(axis=0, dtype=float), levels.std(axis=0, dtype=float).clip(min=0.02)
    return replace(format, mean=tuple(mean.round(4).tolist()), std=tuple(std.round(4).tolist()))


def sampled(image: Measurement) -> Measurement:
    """Return some of its pixels, as an image one pixel wide."""
    most = min(MOST_PIXELS, MOST_VALUES // IMAGES // image.values.shape[2])
    pixels = some_pixels(image.values, most)
    return replace(image, values=pixels[:, None].copy())


def fits(bands: int, count: int) -> bool:
    """Whether an image belongs among those of `count` bands. Grey does among RGB."""
    return bands == count or (bands, count) == (1, 3)


def _usual_count(found: list[Measurement], is_colour: bool) -> int:
    counts = Counter(one.values.shape[2] for one in found)
    if counts[3] or is_colour:
        counts[3] += counts.pop(1, 0)
    return counts.most_common(1)[0][0]


def _check(choices: PixelChoices, measured: int, own: tuple[int, ...]) -> None:
    if measured > MOST_BANDS:
        raise UserError(f"the images have {measured:,} bands, over the limit of {MOST_BANDS:,}")
    if choices.measured not in (None, measured):
        raise UserError(
            f"--range-from is for images of {choices.measured} band{'s' * (choices.measured != 1)}"
            f", and these have {measured}; name data from the same instrument, or leave it out"
        )
    bands = choices.bands or own
    for flag, named, among in (("--bands", bands, own), ("--rgb", choices.rgb or (), bands)):
        if missing := [band for band in named if band not in among]:
            raise UserError(f"{flag} names band {missing[0]}, and the images have {_listed(among)}")


def _rgb(
    bands: tuple[int, ...], own: tuple[int, ...], found: list[Measurement], held: PixelFormat | None
) -> tuple[int, int, int] | None:
    """Three bands are red, green and blue. Among more, the shards or the files may name them."""
    named = (held and held.rgb) or (own[:3] if all(one.is_rgb for one in found) else None)
    if len(bands) == 3 and not (named and bands == own):
        named = bands
    return (named[0], named[1], named[2]) if named and set(named) <= set(bands) else None


def _for_each_band(ranges: Ranges, bands: int) -> Ranges:
    if len(ranges) == 3 and bands == 1:  # grey, with the ranges of an RGB model
        ranges = ((min(low for low, _ in ranges), max(high for _, high in ranges)),)
    if len(ranges) not in (1, bands):
        raise UserError(
            f"--range-from has ranges for {len(ranges)} bands, and the images have {bands}; say "
            "with --bands which they are"
        )
    return ranges * bands if len(ranges) == 1 else ranges


def isolated_limit(found: list[Measurement], pixels: list[np.ndarray]) -> float | None:
    """Return a limit of the integer type, if pixels hold it and hardly any lie near it.

    Where a sensor saturates, values lead up to the limit. Zero is a real black background.
    """
    dtype = Counter(one.values.dtype for one in found).most_common(1)[0][0]
    if dtype.kind not in "iu" or dtype.itemsize == 1:
        return None
    top = float(np.iinfo(dtype).max)
    for limit in (top, -top - 1, -top) if dtype.kind == "i" else (top,):
        if at := sum(np.count_nonzero(one == limit) for one in pixels):
            near = sum(np.count_nonzero(one / limit > 0.75) for one in pixels) - at
            # An image of a few levels, such as a drawing, has the limit as its white.
            if near <= at / 100 and any(len(np.unique(one)) > FLAT_LEVELS for one in pixels):
                return limit
    return None


def without_padding(image: Measurement, pixels: np.ndarray) -> np.ndarray:
    """Lossy coding smears a CT's padding over many values, which no one nodata value covers."""
    return np.where(pixels < BELOW_AIR, np.nan, pixels) if image.scale == "set" else pixels


def _scale(found: list[Measurement], pixels: list[np.ndarray], ranges: Ranges) -> Scale:
    known = Counter(one.scale for one in found if one.scale)
    if len(known) > 1:
        raise UserError(
            "some images share one range, as CT's do, and some are each scaled by themselves, as "
            "MR's are; shard them apart, or give --scale image, or --scale set if all are CT"
        )
    if known:
        return next(iter(known))
    if found[0].values.dtype == np.uint8:
        return "set"
    low, high = np.array(ranges).T
    flattened = 0
    for own in pixels:
        ends = np.array(robust_range(own)).T
        levels = np.diff(((ends - low) * 255 / (high - low)).clip(0, 255), axis=0).max()
        flattened += levels < FLAT_LEVELS and len(np.unique(own)) > 4 * FLAT_LEVELS
    if flattened > MOST_FLATTENED * len(pixels):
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
