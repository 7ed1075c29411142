"""Finding the pixel format of a data set, from its indexes and a survey of its images.

On several ranks, `data_format`, `held_format` and `with_actual_range` are collectives.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from outrigger.data.dataset import Dataset, declared_nodata
from outrigger_data.errors import UserError
from outrigger_data.images import measurements
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import FIRST_LOOK, IMAGES, survey

SURVEYING = "surveying the images"


def data_format(data: Dataset, choices: PixelChoices) -> PixelFormat | None:
    """Return what the indexes and `choices` say, with a survey for the rest. None is photos."""
    stored = _stored(data)
    first = next(iter(stored), None)
    if first:
        if choices == PixelChoices() and all(one.pixels == first for one in data.sets):
            return first
        choices = _with_what_all_share(choices, stored)
    elif _looks_like_photos(data):
        _check_suit_photos(choices, data)
        if not choices.range:  # which says that the set has images of more bits, however few
            return None
    found = data.on_one_rank(lambda: survey(_images(data, IMAGES), choices, first), SURVEYING)
    format = found or first or _rare_measurements(choices)
    check_one_kind(format, data)
    return format


def held_format(data: Dataset) -> PixelFormat | None:
    """Return the data's bands and type, for a model that has its own ranges."""
    if stored := _stored(data):
        return next((one for one in stored if one.dtype != "uint8"), stored[0])
    return data_format(data, PixelChoices(scale="set"))


def with_actual_range(own: PixelFormat, data: Dataset) -> PixelFormat:
    """Return the data's format with the range of its values, whatever its index was told."""
    choices = PixelChoices(bands=own.bands, scale="set", nodata=own.nodata)
    held = next(iter(_stored(data)), None)
    return data.on_one_rank(lambda: survey(_images(data, IMAGES), choices, held), SURVEYING) or own


def check_one_kind(format: PixelFormat | None, data: Dataset) -> None:
    """Raise if some of the sets are photos, and cannot be read in this format."""
    photos = [one.name for one in data.sets if one.is_8_bit or one.scaling]
    if format and not format.is_rgb and photos:
        raise UserError(
            f"{photos[0]} holds RGB photos, and the other images have {format.describe_bands()}; "
            "give one kind, or keep three bands with --bands"
        )


def _stored(data: Dataset) -> list[PixelFormat]:
    """Return the formats that the indexes state, each once. Raise unless their bands agree."""
    names = {one.pixels: one.name for one in data.sets if one.pixels}
    stored = list(names)
    for other in stored[1:]:
        if (other.measured, other.bands) != ((first := stored[0]).measured, first.bands):
            raise UserError(
                f"{names[first]} has {first.describe_bands()}, and {names[other]} has "
                f"{other.describe_bands()}; give sets from one instrument"
            )
    return stored


def _with_what_all_share(choices: PixelChoices, stored: list[PixelFormat]) -> PixelChoices:
    """Flags come first. What the indexes disagree on is left to the survey."""
    first = stored[0]

    def is_shared(name: str) -> bool:
        return all(getattr(one, name) == getattr(first, name) for one in stored)

    if not (choices.scale or choices.range) and is_shared("scale"):
        choices = replace(choices, scale=first.scale)
    if not choices.range and choices.nodata is None and is_shared("range"):
        bands = tuple(band for band in choices.bands or first.bands if band in first.bands)
        choices = replace(choices, range=first.keeping(bands).range)
    if choices.nodata is None and is_shared("nodata"):
        choices = replace(choices, nodata=first.nodata)
    return choices


def _looks_like_photos(data: Dataset) -> bool:
    return all(one.is_8_bit for one in data.sets) or data.on_one_rank(
        lambda: not any(_images(data, FIRST_LOOK)), SURVEYING
    )


def _check_suit_photos(choices: PixelChoices, data: Dataset) -> None:
    if choices.bands or choices.rgb:
        raise UserError(f"{data} holds 8-bit photos; leave out --bands and --rgb")
    if choices.scale == "image" or 0 < (choices.nodata or 0) < 256:
        raise UserError(
            f"{data} holds 8-bit photos; give --scale and --nodata to `outrigger shard`"
        )


def _rare_measurements(choices: PixelChoices) -> PixelFormat:
    """The format of photos among which the survey met no image of more bits."""
    ranges = choices.range and (choices.range * 3)[:3]
    return PixelFormat(
        3, (1, 2, 3), "uint16", (1, 2, 3), "set", ranges, choices.nodata, is_photos=True
    )


def _images(data: Dataset, count: int) -> Iterator[Measurement | None]:
    """Yield images from all over the data, or from one shard where each is a whole download."""
    span = len(data) if data.can_jump else data.shard_sizes[0]
    positions = np.unique(np.linspace(0, span - 1, count).astype(int)).tolist()
    met = set(map(data.set_number, positions))
    starts = np.cumsum([0, *(one.samples for one in data.sets)]).tolist()
    missed = [n for n, one in enumerate(data.sets) if n not in met and not one.is_8_bit]
    positions = [starts[number] for number in missed if starts[number] < span] + positions
    data.fetch(positions)
    for position in positions:
        with suppress(UnreadableImage):  # the loader names it
            image = measurements.decode(data.read_stored(position))
            one = data.sets[data.set_number(position)]
            if image and not image.is_masked and (fill := declared_nodata(one)) is not None:
                image = replace(image, nodata=fill)
            yield one.in_its_bands(image)
