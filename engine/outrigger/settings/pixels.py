"""The bands of 16-bit, floating-point and multispectral images, and the range of their values."""

from typing import TYPE_CHECKING, Annotated, Literal

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import AnyPath, Count, LowerCase

if TYPE_CHECKING:
    from outrigger_data.images.pixel_format import PixelChoices


class PixelSettings(SettingsGroup):
    help_heading = "16-bit and multispectral images"

    bands: tuple[Count, ...] | None = setting(
        "the bands to keep, counted from 1; three are red, green and blue (default: all)",
        None,
        several="I",
        former=None,
    )
    rgb: tuple[Count, Count, Count] | None = setting(
        "which bands are red, green and blue, for pretrained RGB weights and for previews",
        None,
        metavar="I J K",
        former=None,
    )
    scale: Annotated[Literal["set", "image"], LowerCase] | None = setting(
        "set: one range for all images, as for CT and calibrated sensors; image: each image or "
        "volume is scaled by itself, as for MR (default: by the kind of image)",
        None,
        former=None,
    )
    range: tuple[float, float] | None = setting(
        "the values that become black and white (default: for each band, percentiles of the set)",
        None,
        metavar="LOW HIGH",
        former=None,
    )
    range_from: AnyPath | None = setting(
        "take the bands and ranges of other shards, a run, an export or a file of embeddings",
        None,
        metavar="PATH",
        may_change=True,  # a run keeps the ranges that it started with
        former=None,
    )
    nodata: float | None = setting(
        "the fill value (default: each file's own)", None, metavar="VALUE", former=None
    )

    def pixel_choices(self) -> "PixelChoices":
        from outrigger_data.convert.given_choices import given_choices  # imports NumPy

        return given_choices(**{name: getattr(self, name) for name in PixelSettings.model_fields})
