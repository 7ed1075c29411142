"""Which channels of the data's views a model takes, when it was trained on other bands."""

from dataclasses import dataclass

from outrigger.data.pixel_formats import has_bands, share_units, unnamed_rgb
from outrigger.data.scaled_shards import as_format
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.stems import RGB
from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.images.scaling import Scaling


@dataclass(frozen=True)
class BandSelection:
    """How a network makes its own input of a view."""

    view_channels: int
    places: tuple[int, ...]
    """For each of the network's channels, the view's channel that it takes."""
    ranges: tuple[tuple[float, float], ...] | None = None
    """For each, the view's levels that are the network's own 0 and 255."""


def channels_for_weights(spec: EncoderSpec, views: PixelFormat | None, who: str) -> tuple[int, ...]:
    """Return the view's channel for each input channel of the weights that `spec` describes."""
    own = spec.pixel_format
    if views and views.rgb_channels and own and own.is_rgb:  # `--rgb` may have named others
        return views.rgb_channels
    return _places(spec, own, views, who)


def selection_for_frozen(
    spec: EncoderSpec, views: PixelFormat | None, who: str
) -> BandSelection | None:
    """Return how a model sees its own bands in its own ranges; None if the views are just that."""
    own = spec.trained_on
    if isinstance(own, Scaling):
        own = views and as_format(own, views)
    places, count = _places(spec, own, views, who), views.channels if views else RGB
    ranges = _own_ranges(own, views, who) if own and views and has_bands(views, own) else None
    return BandSelection(count, places, ranges) if ranges or places != (*range(count),) else None


def _places(
    spec: EncoderSpec, own: PixelFormat | None, views: PixelFormat | None, who: str
) -> tuple[int, ...]:
    if own and views and has_bands(views, own):
        if own.bands == views.bands:
            return (*range(views.channels),)
        return tuple(map(views.bands.index, own.bands)) * (own.channels // len(own.bands))
    if own.is_rgb if own else spec.channels == RGB:
        if views and not views.rgb_channels:
            raise unnamed_rgb(views, "--data", who)
        return (views and views.rgb_channels) or (*range(RGB),)
    if not own and views and len(views.bands) == spec.channels:
        return (*range(spec.channels),)
    takes = own.describe_bands() if own else f"{spec.channels} band{'s' * (spec.channels > 1)}"
    has = views.describe_bands() if views else "8-bit RGB photos"
    raise UserError(f"{who} takes {takes}, and the data has {has}; give it data with its bands")


def _own_ranges(
    own: PixelFormat, views: PixelFormat, who: str
) -> tuple[tuple[float, float], ...] | None:
    """Views are clipped to their range, so only a range within it can be made of them."""
    if own.is_photos or views.is_photos or not share_units(own, views):
        return None
    seen = views.keeping(own.bands)
    pairs = [*zip(own.range or (), seen.range or (), strict=False)]
    if (
        own.scale != seen.scale
        or own.nodata not in (None, seen.nodata)
        or not all(low <= black and white <= high for (black, white), (low, high) in pairs)
    ):
        raise UserError(
            f"{who} was trained on ({own}), which cannot be made of this run's views ({seen}); "
            "add --range-from with its run or export"
        )
    if own.range == seen.range:
        return None
    ranges = tuple(
        (255 * (black - low) / (high - low), 255 * (white - low) / (high - low))
        for (black, white), (low, high) in pairs
    )
    return ranges * (own.channels // len(own.bands))
