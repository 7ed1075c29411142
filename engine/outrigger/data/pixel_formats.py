"""Settling the pixel format in which a model sees data. The model's own always comes first.

On several ranks, `for_training` and `for_evaluation` are collectives.
"""

from dataclasses import replace

from outrigger.data.dataset import Dataset
from outrigger.data.dataset_format import (
    check_one_kind,
    data_format,
    held_format,
    with_actual_range,
)
from outrigger.data.scaled_shards import ModelPixels, as_format, check_scaled_as, with_scaled_sets
from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import survey
from outrigger_data.images.scaling import Scaling

_THE_REST = "the flags or the other sets call for"


def for_training(model: ModelPixels, data: Dataset, choices: PixelChoices) -> PixelFormat | None:
    """Return a new run's format. The model may get further bands, and flags change ranges."""
    model = with_scaled_sets(model, data.sets)
    chosen = own = data_format(data, choices)
    if (taken := _if_its_instrument(model, own, data)) and own:
        chosen = _continuing(taken, own, choices, data)
    check_scaled_as(chosen, data.sets, _THE_REST)
    return chosen


def _continuing(
    model: PixelFormat, own: PixelFormat, choices: PixelChoices, data: Dataset
) -> PixelFormat:
    if model.scale != own.scale and not (choices.scale or choices.range):
        raise UserError(
            f"the starting weights were trained with --scale {model.scale}, and {data} calls for "
            f"--scale {own.scale}; give one of the two"
        )
    names_others = not {*(choices.bands or ()), *(choices.rgb or ())} <= set(model.bands)
    is_widened = (model.is_rgb or names_others) and len(own.bands) > len(set(model.bands))
    chosen = replace(own if is_widened else own.keeping(model.bands), rgb=choices.rgb or model.rgb)
    if not share_units(model, own):
        return chosen
    if chosen.range and model.range and not choices.range:
        _check_ranges_meet(model, own, data, "or give it a new range with --range or --range-from")
        kept = dict(zip(model.bands, model.range, strict=True))
        ranges = zip(chosen.bands, chosen.range, strict=True)
        chosen = replace(chosen, range=tuple(kept.get(band, found) for band, found in ranges))
    return chosen if chosen.nodata is not None else replace(chosen, nodata=model.nodata)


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
    sets = [one for data in (first, *others) for one in data.sets]
    model, choices = with_scaled_sets(model, sets), choices or PixelChoices()
    chosen = None
    for data in (first, *others):
        given = chosen or model
        own = held_format(data) if given else None
        if taken := _applied(given, own, data, choices):
            chosen = chosen or _unchanged_by(choices, taken)
        elif not chosen:
            chosen = _for_channels(channels, data_format(data, choices), data)
        elif own:
            raise UserError(
                f"{first} has {chosen.describe_bands()} of {chosen.dtype}, and {data} has "
                f"{own.describe_bands()} of {own.dtype}; give sets from one instrument"
            )
    for data in (first, *others):
        check_one_kind(chosen, data)
    check_scaled_as(chosen, sets, _THE_REST)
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
    if taken := _applied(model, held, name, choices):
        return _unchanged_by(choices, taken)
    own = survey([image], replace(choices, scale=choices.scale or "set"), held)
    return _for_channels(channels, own, name)


def _applied(
    model: ModelPixels, own: PixelFormat | None, data: object, choices: PixelChoices
) -> PixelFormat | None:
    """Return the model's format, or None if it says nothing of this data's values."""
    if not ((taken := _if_its_instrument(model, own, data)) and own):
        return None
    if share_units(taken, own):
        if not choices.range:
            _check_ranges_meet(taken, own, data, "or continue the model on it with a new --range")
    elif taken.dtype == "uint8" and taken.range:  # 8-bit data keeps its levels in any format
        if taken.is_rgb:
            return None
        raise UserError(
            f"the model takes {taken.describe_bands()} of 8 bits, and {data} has {own.dtype}; give "
            "it 8-bit data, or continue it on this data first"
        )
    return taken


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
        raise unnamed_rgb(own, data)
    return own.keeping(own.rgb) if own and own.rgb and len(own.bands) > 1 else own


def _if_its_instrument(
    model: ModelPixels, own: PixelFormat | None, data: object
) -> PixelFormat | None:
    """Return the model's format if the data has its bands. Only an RGB model takes other data."""
    if isinstance(model, Scaling):
        return own and as_format(model, own)
    if not model or (own and has_bands(own, model)):
        return model
    if model.is_rgb:
        return None
    raise UserError(
        f"the model takes {model.describe_bands()}, and {data} has "
        f"{own.describe_bands() if own else '8-bit RGB photos'}; give it data with its bands"
    )


def _check_ranges_meet(model: PixelFormat, own: PixelFormat, data: object, remedy: str) -> None:
    def is_outside(own: PixelFormat) -> bool:
        pairs = [*zip(model.range or (), own.keeping(model.bands).range or (), strict=False)]
        return (
            bool(pairs) and not own.is_photos and all(b <= c or d <= a for (a, b), (c, d) in pairs)
        )

    if is_outside(own) and isinstance(data, Dataset):
        own = with_actual_range(own, data)
    if is_outside(own):
        raise UserError(
            f"{data} ({own}) lies outside the model's range ({model}), so its images would be "
            f"blank; convert it to the model's units, {remedy}"
        )


def has_bands(data: PixelFormat, model: PixelFormat) -> bool:
    return data.measured == model.measured and set(model.bands) <= set(data.bands)


def share_units(one: PixelFormat, other: PixelFormat) -> bool:
    """A range of 8-bit levels says nothing of deeper values, nor the reverse."""
    return (one.dtype == "uint8") == (other.dtype == "uint8")


def unnamed_rgb(format: PixelFormat, data: object, model: str = "the model") -> UserError:
    examples = {2: "1 2 1", 12: "4 3 2 for Sentinel-2", 13: "4 3 2 for Sentinel-2"}
    example = examples.get(format.measured, "3 2 1 if the bands begin blue, green, red")
    return UserError(
        f"{model} takes RGB, and {data} has {format.describe_bands()}; add --rgb to say "
        f"which are red, green and blue, as in --rgb {example}"
    )
