"""Settling the pixel format in which a model sees data. The model's own always comes first.

On several ranks, each public function is a collective.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from outrigger.data.dataset import Dataset
from outrigger_data.errors import UserError
from outrigger_data.images import measurements
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import FIRST_LOOK, IMAGES, survey
from outrigger_data.images.scaling import Scaling
from outrigger_data.shards.shard_sets import ShardSet

log = logging.getLogger(__name__)

SURVEYING = "surveying the images"

ModelPixels = PixelFormat | Scaling | None
"""How a model saw its training data: as measured, from shards scaled to 8 bits, or as photos."""


def for_evaluation(
    model: ModelPixels,
    first: Dataset,
    *others: Dataset,
    choices: PixelChoices | None = None,
    channels: int = 3,
) -> PixelFormat | None:
    """Return the format for all these sets. A model that has none takes the first's.

    `choices` are for such a model, which has so many input `channels`.
    """
    model = _scaled_alike(model, [one for data in (first, *others) for one in data.sets])
    chosen, choices = None, choices or PixelChoices()
    for data in (first, *others):
        if given := chosen or model:
            # Where the model has a range, it does not matter whether one range suits the data.
            is_indexed = len({one.pixels for one in data.sets}) == 1 and data.sets[0].pixels
            own = data_format(data, PixelChoices(scale=None if is_indexed else "set"))
            if taken := _models_own(given, own, data):
                chosen = chosen or _unchanged_by(choices, taken)
                continue
            if chosen and own:
                raise UserError(
                    f"{first} has {chosen.describe_bands()}, and {data} has "
                    f"{own.describe_bands()}; give sets from one instrument"
                )
        chosen = chosen or _for_channels(channels, data_format(data, choices), data)
    return chosen


def for_image(
    model: PixelFormat | None,
    image: Measurement | None,
    held: PixelFormat | None,
    name: object,
    choices: PixelChoices,
    channels: int,
) -> PixelFormat | None:
    """Return what `for_evaluation` would for a set of one image, which has the bands `held`."""
    if taken := _models_own(model, held, name):
        return _unchanged_by(choices, taken)
    own = survey([image], replace(choices, scale=choices.scale or "set"), held)
    return _for_channels(channels, own, name)


def _for_channels(channels: int, own: PixelFormat | None, data: object) -> PixelFormat | None:
    """Return what a model without a format takes of the data's."""
    if channels != 3:
        if own and len(own.bands) == channels:
            return own
        raise UserError(
            f"the model takes {channels} band{'s' * (channels > 1)}, and {data} has "
            f"{own.describe_bands() if own else '8-bit RGB photos'}; give it data with its bands, "
            "or name them with --bands"
        )
    if own and not own.rgb_channels:
        raise unnamed_rgb(own, data, "add")
    return own.keeping(own.rgb) if own and own.rgb and len(own.bands) > 1 else own


def _unchanged_by(choices: PixelChoices, model: PixelFormat) -> PixelFormat:
    """Flags may repeat a model's own format, as `--range-from` its training set does."""
    bands = choices.bands or tuple(range(1, model.measured + 1))
    ranges = choices.range and choices.range * (len(bands) if len(choices.range) == 1 else 1)
    by_band = dict(zip(bands, ranges or (), strict=False))
    if (
        not set(model.bands) <= set(bands)
        or (ranges and tuple(map(by_band.get, model.bands)) != model.range)
        or choices.rgb not in (None, model.rgb)
        or choices.scale not in (None, model.scale)
        or choices.nodata not in (None, model.nodata)
    ):
        raise UserError(
            f"the model has bands and ranges of its own ({model}); leave out --bands, --rgb, "
            "--scale, --range, --range-from and --nodata"
        )
    return model


def for_training(model: ModelPixels, data: Dataset, choices: PixelChoices) -> PixelFormat | None:
    """Return a new run's format. An RGB model may get further bands, and flags change ranges."""
    model = _scaled_alike(model, data.sets)
    own = data_format(data, choices)
    if not (taken := _models_own(model, own, data, warns=not (choices.range or choices.scale))):
        return own
    assert own
    if taken.scale != own.scale and not (choices.scale or choices.range):
        raise UserError(
            f"the starting weights were trained with --scale {taken.scale}, and {data} calls for "
            f"--scale {own.scale}; give one of the two"
        )
    if taken.is_rgb and len(own.bands) > len(set(taken.bands)):
        chosen = replace(own, rgb=choices.rgb or taken.rgb)
    else:
        chosen = replace(own.keeping(taken.bands), rgb=choices.rgb or taken.rgb)
    if chosen.range and taken.range and not choices.range:
        kept = dict(zip(taken.bands, taken.range, strict=True))
        ranges = zip(chosen.bands, chosen.range, strict=True)
        chosen = replace(chosen, range=tuple(kept.get(band, found) for band, found in ranges))
    return chosen if chosen.nodata is not None else replace(chosen, nodata=taken.nodata)


def unnamed_rgb(
    format: PixelFormat, data: object, remedy: str, model: str = "the model"
) -> UserError:
    examples = {2: "1 2 1", 12: "4 3 2 for Sentinel-2", 13: "4 3 2 for Sentinel-2"}
    example = examples.get(format.measured, "3 2 1 if the bands begin blue, green, red")
    return UserError(
        f"{model} takes RGB, and {data} has {format.describe_bands()}; {remedy} --rgb to say "
        f"which are red, green and blue, as in --rgb {example}"
    )


def data_format(data: Dataset, choices: PixelChoices) -> PixelFormat | None:
    """Return what the indexes and `choices` say, with a survey for the rest. None is photos."""
    stored = {one.pixels: one.name for one in data.sets if one.pixels}
    first = next(iter(stored), None)
    for other, name in stored.items():
        if first and (other.measured, other.bands) != (first.measured, first.bands):
            raise UserError(
                f"{stored[first]} has {first.describe_bands()}, and {name} has "
                f"{other.describe_bands()}; give sets from one instrument"
            )
    if (
        first
        and len(stored) == 1
        and choices == PixelChoices()
        and all(s.pixels for s in data.sets)
    ):
        return first
    if first:
        scales, fills = ({getattr(one, name) for one in stored} for name in ("scale", "nodata"))
        scale = choices.scale or (first.scale if len(scales) == 1 and not choices.range else None)
        ranges = choices.range
        if len({one.range for one in stored}) == 1 and not ranges and choices.nodata is None:
            bands = [band for band in choices.bands or first.bands if band in first.bands]
            ranges = first.keeping(tuple(bands)).range
        nodata = first.nodata if choices.nodata is None and len(fills) == 1 else choices.nodata
        choices = replace(choices, scale=scale, range=ranges, nodata=nodata)
    elif all(one.is_8_bit for one in data.sets) or data.on_one_rank(
        lambda: not any(_images(data, FIRST_LOOK)), SURVEYING
    ):
        if choices.bands or choices.rgb:
            raise UserError(f"{data} holds 8-bit photos; leave out --bands and --rgb")
        if choices.scale == "image" or 0 < (choices.nodata or 0) < 256:
            raise UserError(
                f"{data} holds 8-bit photos; give --scale and --nodata to `outrigger shard`"
            )
        if not choices.range:  # which says that the set has images of more bits, however few
            return None
    found = data.on_one_rank(lambda: survey(_images(data, IMAGES), choices, first), SURVEYING)
    if (
        found
        and not found.is_rgb
        and (photos := [s.name for s in data.sets if s.is_8_bit or s.scaling])
    ):
        raise UserError(
            f"{photos[0]} holds RGB photos, and other sets of {data} have "
            f"{found.describe_bands()}; train on one kind, or keep three bands with --bands"
        )
    return found or first or _rare_measurements(choices)


def _rare_measurements(choices: PixelChoices) -> PixelFormat | None:
    """The format of photos among which the survey met no image of more bits."""
    ranges = choices.range and (choices.range * 3)[:3]
    return PixelFormat(
        3, (1, 2, 3), "uint16", (1, 2, 3), "set", ranges, choices.nodata, is_photos=True
    )


def _images(data: Dataset, count: int) -> Iterator[Measurement | None]:
    """Yield images from all over the data, or from one shard where each is a whole download."""
    span = len(data) if data.can_jump else data.shard_sizes[0]
    positions = np.unique(np.linspace(0, span - 1, count).astype(int)).tolist()
    data.fetch(positions)
    for position in positions:
        with suppress(UnreadableImage):  # the loader names it
            image = measurements.decode(data.read_stored(position))
            yield data.sets[data.set_number(position)].in_its_bands(image)


def _models_own(
    model: ModelPixels, own: PixelFormat | None, data: object, warns: bool = True
) -> PixelFormat | None:
    """Return the model's format if the data is from its instrument. Raise if it cannot take it."""
    if isinstance(model, Scaling):
        model = own and as_format(model, own)
    if not model:
        return None
    if not own or own.measured != model.measured or not set(model.bands) <= set(own.bands):
        if model.is_rgb:
            return None
        raise UserError(
            f"the model takes {model.describe_bands()}, and {data} has "
            f"{own.describe_bands() if own else '8-bit RGB photos'}; give it data with its bands"
        )
    pairs = [*zip(model.range or (), own.keeping(model.bands).range or (), strict=False)]
    if warns and pairs and all(b <= c or d <= a for (a, b), (c, d) in pairs):
        log.warning("%s (%s) lies outside the model's own range (%s)", data, own, model)
    return model


def as_format(scaling: Scaling, own: PixelFormat) -> PixelFormat | None:
    """A model that was trained on shards scaled to 8 bits has their bands and range."""
    bands = scaling.bands or own.rgb or own.bands
    ends = ((0.0, 255.0),) * 3 if own.dtype == "uint8" and scaling.bands else scaling.range
    if not ends or len(bands) not in (1, 3) or not set(bands) <= set(own.bands):
        return None
    lows, highs = zip(*ends, strict=True)
    ranges = ends if len(bands) == 3 else ((min(lows), max(highs)),)
    rgb = (bands[0], bands[1], bands[2]) if len(bands) == 3 else None
    return replace(own.keeping(bands), rgb=rgb, scale="set", range=ranges, nodata=scaling.nodata)


def _scaled_alike(model: ModelPixels, sets: Sequence[ShardSet]) -> ModelPixels:
    """Return the model's format or else that of any shards that were scaled to 8 bits.

    Those cannot be scaled again, so this raises unless they agree with it.
    """
    scaled = [(one.name, one.scaling) for one in sets if one.scaling and one.scaling.range]
    if not scaled:
        return model
    owner, wanted = scaled[0]
    if isinstance(model, PixelFormat):
        ranges = (model.range * 3)[:3] if model.range and model.is_rgb else None
        owner, wanted = "the model", Scaling(model.bands if model.measured > 3 else None, ranges)
    elif model and model.range:
        owner, wanted = "the model", model
    for name, scaling in scaled:
        bands = {scaling.bands, wanted.bands}
        if scaling.range != wanted.range or (len(bands) > 1 and bands != {None, (1, 2, 3)}):
            raise UserError(
                f"{name} was scaled to 8 bits ({scaling}) otherwise than {owner} "
                f"({model if owner == 'the model' else wanted}); shard its images again, which "
                "keeps their values"
            )
    return model or wanted
