"""Shards that an earlier release scaled to 8 bits, and the models that were trained on them."""

from collections.abc import Sequence
from dataclasses import replace

from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.images.scaling import Scaling
from outrigger_data.shards.shard_sets import ShardSet

ModelPixels = PixelFormat | Scaling | None
"""How a model saw its training data: as measured, from shards scaled to 8 bits, or as photos."""

_FILE_ORDER = 1, 2, 3


def scaled_sets(sets: Sequence[ShardSet]) -> list[ShardSet]:
    return [one for one in sets if one.scaling and one.scaling.range]


def with_scaled_sets(model: ModelPixels, sets: Sequence[ShardSet]) -> ModelPixels:
    """Return the model's format or else the scaling of these sets. Raise unless all agree."""
    if not (scaled := scaled_sets(sets)):
        return model
    if _as_scaling(model) or (isinstance(model, PixelFormat) and not model.is_rgb):
        check_scaled_as(model, scaled, "the model")
        return model
    check_scaled_as(scaled[0].scaling, scaled, scaled[0].name)
    return scaled[0].scaling


def check_scaled_as(wanted: ModelPixels, sets: Sequence[ShardSet], owner: str) -> None:
    """Shards that were scaled to 8 bits cannot be scaled again."""
    for one in scaled_sets(sets):
        if not scale_alike(one.scaling, wanted):
            raise UserError(
                f"{one.name} was scaled to 8 bits ({one.scaling}) otherwise than {owner} "
                f"({wanted}); shard its images again, which keeps their values"
            )


def scale_alike(one: ModelPixels, other: ModelPixels) -> bool:
    """Whether both give a value the same level. 8-bit levels go with any scaling."""
    first, second = _as_scaling(one), _as_scaling(other)
    return not (first and second) or first == second


def as_format(scaling: Scaling, own: PixelFormat) -> PixelFormat | None:
    """Return the scaling as a format for this data, or None if it was for other images."""
    bands = scaling.bands
    if not bands and own.dtype != "uint8":  # the files were grey or RGB
        is_colour = own.measured == len(_FILE_ORDER) or own.rgb == _FILE_ORDER
        bands = (1,) if own.measured == 1 else _FILE_ORDER if is_colour else None
    ends = ((0.0, 255.0),) * 3 if own.dtype == "uint8" else scaling.range
    if not (bands and ends and set(bands) <= set(own.bands)):
        return None
    lows, highs = zip(*ends, strict=True)
    ranges = ends if len(bands) == 3 else ((min(lows), max(highs)),)
    rgb = (bands[0], bands[1], bands[2]) if len(bands) == 3 else None
    return replace(own.keeping(bands), rgb=rgb, scale="set", range=ranges, nodata=scaling.nodata)


def _as_scaling(model: ModelPixels) -> Scaling | None:
    """Return it in a form that can be compared, or None if it leaves 8-bit levels as they are."""
    if isinstance(model, Scaling):
        return Scaling(model.bands or _FILE_ORDER, model.range) if model.range else None
    if not model or model.dtype == "uint8":
        return None
    repeats = model.channels // len(model.bands)
    bands = model.bands * repeats if model.measured > 1 else _FILE_ORDER
    return Scaling(bands, model.range and model.range * repeats)
