"""The views' sizes and augmentations. With None, the method's own value stays."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import Augment, Jitter, LowerCase, Probabilities, Range, up_to
from outrigger_data.limits import LARGEST_CROP

PROBABILITIES = ("jitter_p", "grey_p", "blur_p", "solarize_p", "hflip_p", "vflip_p", "rot90_p")


class AugmentationSettings(SettingsGroup):
    help_heading = "views and augmentations"

    cropsize: Annotated[int, up_to(LARGEST_CROP)] = setting("side of a view, in pixels", 224, gt=0)
    cropwidth: Annotated[int | None, up_to(LARGEST_CROP)] = setting(
        "width of a rectangular view, in pixels; --cropsize is then its height",
        None,
        gt=0,
        former=None,
    )
    crop_min: float | None = setting(
        "smallest share of the image in a crop", None, gt=0, le=1, allow_change=True
    )
    blur: bool = setting(
        "blur views as the method does; turn off for tiny images", True, allow_change=True
    )
    crop_max: float | None = setting(
        "largest share of the image in a crop", None, gt=0, le=1, allow_change=True, former=None
    )
    crop_ratio: Range | None = setting(
        "lowest and highest width / height of a crop",
        None,
        several="RATIO",
        allow_change=True,
        former=None,
    )
    jitter: Jitter | None = setting(
        "colour jitter's strengths: brightness, contrast, saturation and hue",
        None,
        several="STRENGTH",
        allow_change=True,
        former=None,
    )
    jitter_p: Probabilities | None = setting(
        "probability of colour jitter. Each probability takes one value for the views that use the "
        "augmentation (all, if none does), or one for each view",
        None,
        several="P",
        allow_change=True,
        former=None,
    )
    grey_p: Probabilities | None = setting(
        "probability of conversion to greyscale", None, several="P", allow_change=True, former=None
    )
    blur_p: Probabilities | None = setting(
        "probability of Gaussian blur", None, several="P", allow_change=True, former=None
    )
    blur_sigma: Range | None = setting(
        "lowest and highest sigma of the blur, in pixels",
        None,
        several="SIGMA",
        allow_change=True,
        former=None,
    )
    solarize_p: Probabilities | None = setting(
        "probability of solarization", None, several="P", allow_change=True, former=None
    )
    solarize_threshold: int | None = setting(
        "solarization inverts the values from this one up",
        None,
        ge=0,
        le=255,
        allow_change=True,
        former=None,
    )
    hflip_p: Probabilities | None = setting(
        "probability of a horizontal flip", None, several="P", allow_change=True, former=None
    )
    vflip_p: Probabilities | None = setting(
        "probability of a vertical flip", None, several="P", allow_change=True, former=None
    )
    rot90_p: Probabilities | None = setting(
        "probability of a rotation by 0, 90, 180 or 270 degrees, each as likely",
        None,
        several="P",
        allow_change=True,
        former=None,
    )
    augment: Augment | None = setting(
        "a --plugin's augmentations, applied last and in order, each with probability P or 1",
        None,
        several="NAME[=P]",
        allow_change=True,
        former=None,
    )
    augment_on: Annotated[Literal["host", "device"], LowerCase] = setting(
        "where colour changes and blur run: in the loader's workers, or on the batch's device",
        "host",
        may_change=True,
        former="host",  # the draws are the same, and the pixels differ by rounding
    )

    @model_validator(mode="after")
    def _augments_in_order(self) -> Self:
        if self.augment and self.augment_on == "device":
            raise ValueError("--augment comes last, on the host, and so needs --augment-on host")
        return self

    @model_validator(mode="after")
    def _blurs_or_not(self) -> Self:
        if not self.blur and any(self.blur_p or ()):
            raise ValueError("--no-blur contradicts --blur-p; give one of them")
        return self
