"""The description of an encoder that checkpoints and exports store."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from outrigger.models.stems import RGB
from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.images.scaling import Scaling

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Style = Literal["moco", "seed"]


@dataclass(frozen=True)
class Conventions:
    """Where published programs build one architecture differently."""

    zero_init_residuals: bool = True
    classifier_dropout: bool = False
    """Whether the dropout in front of a removed classifier stays."""
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For timm's models, by a pattern of their names."""


_EFFICIENTNET = {"drop_rate": 0.2, "drop_path_rate": 0.2, "bn_eps": 1e-3, "bn_momentum": 0.01}
STYLES: dict[Style, Conventions] = {  # checkpoints and exports store these keys
    "moco": Conventions(),
    "seed": Conventions(
        zero_init_residuals=False,
        classifier_dropout=True,
        arguments={r"efficientnet_b\d": _EFFICIENTNET, "mobilenetv3_large_100": {"drop_rate": 0.2}},
    ),
}


@dataclass(frozen=True)
class EncoderSpec:
    """Enough to rebuild an encoder, and to prepare its inputs."""

    arch: str
    cropsize: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    """For each input channel, of levels over 255."""
    output_stride: int | None = None
    style: Style = "moco"
    extra_sizes: tuple[int, ...] = ()
    model_args: dict[str, Any] = field(default_factory=dict, hash=False)  # for the model's library
    scaling: dict[str, Any] | None = field(default=None, hash=False)
    """The bands and range of its training shards, if those were scaled to 8-bit RGB."""
    pixels: dict[str, Any] | None = field(default=None, hash=False)
    """The `PixelFormat` that it takes, if it was trained on measured images."""
    transformers: dict[str, Any] | None = field(default=None, hash=False)
    """The config of the transformers model that it came from. It also sets LayerNorm's epsilon."""
    signature: dict[str, Any] | None = field(default=None, hash=False, compare=False)
    """What a plug-in's architecture computed from fixed weights, when it was trained."""

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def pixel_format(self) -> PixelFormat | None:
        return PixelFormat.from_dict(self.pixels) if self.pixels else None

    @property
    def trained_on(self) -> PixelFormat | Scaling | None:
        return self.pixel_format or (Scaling.from_dict(self.scaling) if self.scaling else None)

    @property
    def is_normalisation_known(self) -> bool:
        return not any(map(math.isnan, (*self.mean, *self.std)))

    def taking(self, pixels: PixelFormat | None) -> Self:
        """Return it for this format. Bands other than RGB have the data's own mean and std."""
        if not pixels:
            return self
        spec = replace(self, pixels=pixels.to_dict())
        if pixels.is_rgb:
            return spec
        mean, std = pixels.mean or (0.5,) * pixels.channels, pixels.std or (0.25,) * pixels.channels
        return replace(spec, mean=mean, std=std)

    def with_channels(self, channels: int) -> Self:
        """Return it for so many channels. A mean or std that does not suit them becomes NaN."""
        mean, std = (
            _spread(values, channels) or (math.nan,) * channels for values in (self.mean, self.std)
        )
        return replace(self, mean=mean, std=std)

    def normalised_by(
        self, mean: Sequence[float] | None, std: Sequence[float] | None, flag: str = "--"
    ) -> Self:
        """Return it with the user's values: one, or one for each channel. None keeps its own."""
        given: dict[str, Any] = {}
        for name, values in (("mean", mean), ("std", std)):
            if not values:
                continue
            given[name] = _spread(values, self.channels)
            if not given[name] or len(values) not in (1, RGB, self.channels):  # one is saved thrice
                raise UserError(
                    f"{flag}{name} has {len(values)} values, and the model has {self.channels} "
                    "input channels; give one value, or one for each"
                )
        return replace(self, **given)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON gives them back, so that a stored copy compares equal.

        Fields that the first release lacked are left out if empty, so that it reads the rest.
        """
        return {
            k: list(v) if isinstance(v, tuple) else v
            for k, v in asdict(self).items()
            if v or k not in ("scaling", "pixels", "transformers", "signature")
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "EncoderSpec":
        if unknown := sorted(stored.keys() - {entry.name for entry in fields(cls)}):
            raise UserError(
                f"the encoder is described with {', '.join(unknown)}, which this release does "
                "not know; upgrade Outrigger"
            )
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()
        }
        return cls(**values)


def _spread(values: Sequence[float], channels: int) -> tuple[float, ...] | None:
    if len(set(values)) == 1:
        return (values[0],) * channels
    return tuple(values) if len(values) == channels else None
