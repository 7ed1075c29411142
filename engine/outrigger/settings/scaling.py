"""How 16-bit, floating-point and multispectral images become 8-bit RGB."""

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import AnyPath, Count


class ScalingSettings(SettingsGroup):
    help_heading = "16-bit and multispectral images"

    bands: tuple[Count, Count, Count] | None = setting(
        "the bands to show as red, green and blue, counted from 1", None, metavar="I J K"
    )
    range: tuple[float, float] | None = setting(
        "the values of 16-bit or floating-point images that become black and white "
        "(default: for each band, percentiles of the whole set)",
        None,
        metavar="LOW HIGH",
    )
    range_from: AnyPath | None = setting(
        "take the range and bands of other shards, such as the training set, or of an export",
        None,
        metavar="DIR",
    )
    nodata: float | None = setting(
        "the fill value (default: each file's own)", None, metavar="VALUE"
    )
