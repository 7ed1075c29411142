"""The settings that every method shares, and the layers of defaults under what a user gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import PrivateAttr, ValidationError, model_validator

from outrigger.settings.augmentation import AugmentationSettings
from outrigger.settings.data import AccessSettings, DataSettings
from outrigger.settings.fields import declared, setting
from outrigger.settings.model import ModelSettings
from outrigger.settings.optimizer import OPTIMIZER_DEFAULTS, AdaptingLr, OptimizerSettings
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.placement import PlacementSettings
from outrigger.settings.run import RunSettings
from outrigger_data.errors import UserError
from outrigger_data.storage.access import Access

if TYPE_CHECKING:
    from outrigger_data.images.pixel_format import PixelFormat

PLUGIN = "plugin"
"""For `--allow-change`: what a plug-in's code computes."""


class Settings(
    RunSettings,
    PlacementSettings,
    OptimizerSettings,
    AugmentationSettings,
    ModelSettings,
    PixelSettings,
    AccessSettings,
    DataSettings,
):
    defaults: ClassVar[dict[str, Any]] = {}
    """A method's values for the shared settings, some of which have no default."""
    adapting: ClassVar[dict[str, Any]] = {"weight_decay_end": None, "decay_norm_bias": False}
    """What replaces its defaults in a run from pretrained weights, besides the optimizer's values.

    With none, a run keeps the method's optimizer too, and BatchNorm's statistics move.
    """
    adapting_lr: ClassVar[AdaptingLr] = AdaptingLr()
    _chosen: dict[str, Any] = PrivateAttr(default_factory=dict)
    _from_optimizer: tuple[str, ...] = ()
    _given: frozenset[str] = frozenset()
    _model_args: dict[str, Any] = PrivateAttr(default_factory=dict)
    """What the starting weights say of the encoder's shape, beyond its name."""
    _class_names: list[str] = PrivateAttr(default_factory=list)
    _pixel_format: Any = None
    _trained_on: Any = None
    """How the starting weights saw their training data: their spec's `trained_on`."""

    method: str = setting("the pretraining method; without it, --pretrained chooses")

    @model_validator(mode="wrap")
    @classmethod
    def _start_from_defaults(cls, values: dict[str, Any], validate: Callable[[Any], Self]) -> Self:
        own = cls.defaults.get("optimizer")
        chosen = str(values.get("optimizer", own)).lower()
        following = OPTIMIZER_DEFAULTS.get(chosen, {}) if own and chosen != own.lower() else {}
        settings = validate(overridden(cls.defaults | following, values))
        settings._from_optimizer = tuple(name for name in following if name not in values)
        settings._given = frozenset(values)
        return settings

    @model_validator(mode="after")
    def _changes_what_is_safe(self) -> Self:
        safe = [name for name in type(self).model_fields if declared(type(self), name).allow_change]
        safe.append(PLUGIN)
        for name in self.allow_change or ():
            is_free = name in type(self).model_fields and declared(type(self), name).may_change
            if name not in safe and not is_free:
                raise ValueError(
                    f"--allow-change {name}: a resume can change only {', '.join(safe)}. For any "
                    "other, start a new run from this one's weights with --pretrained"
                )
        return self

    def __eq__(self, other: object) -> bool:
        """By the values alone, however they came about."""
        return type(other) is type(self) and vars(other) == vars(self)

    @property
    def access(self) -> Access:
        # A read fails within three times its patience, so the cause is named before the time-out.
        return replace(super().access, patience=self.timeout / 5)

    @property
    def pixel_format(self) -> "PixelFormat | None":
        """The bands and ranges that were settled when the run started. None is 8-bit RGB."""
        return self._pixel_format

    @property
    def class_names(self) -> list[str]:
        """The class names of the training data, for a method that has `supervision`."""
        return self._class_names

    @property
    def defaults_from_optimizer(self) -> tuple[str, ...]:
        """The settings that nobody gave, and that took a value from `OPTIMIZER_DEFAULTS`."""
        return self._from_optimizer

    @property
    def chosen_defaults(self) -> dict[str, Any]:
        """What `with_defaults` has filled in."""
        return self._chosen

    def with_defaults(self, chosen: dict[str, Any], kind: type["Settings"] | None = None) -> Any:
        """Return these settings, or those of another method, with other defaults."""
        kind = kind or type(self)
        free = {name for name in Settings.model_fields if declared(Settings, name).may_change}
        free.remove("batch_size")
        kept = {name: getattr(self, name) for name in (*self._given, *free, "arch")}
        known = {k: v for k, v in chosen.items() if k in kind.model_fields}
        used = overridden(known, kept)
        try:
            settings = kind(**used)
        except ValidationError as error:
            raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        settings._given, settings._model_args = self._given, self._model_args
        settings._trained_on = self._trained_on
        settings._chosen = {k: v for k, v in known.items() if k not in kept and used.get(k, v) == v}
        return settings

    def was_given(self, name: str) -> bool:
        """Whether a flag or the recipe set it."""
        return name in self._given

    def mathematics(self) -> dict[str, Any]:
        """Return the values that a resumed run must share with its checkpoint."""
        values = self.model_dump(mode="json")
        fixed = {k: v for k, v in values.items() if not declared(type(self), k).may_change}
        return {**fixed, "effective_batch": self.effective_batch}


def crop_in_words(settings: Settings) -> str:
    width = settings.cropwidth
    return f"{settings.cropsize} × {width} px" if width else f"{settings.cropsize} px"


def overridden(base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `values` laid over it. Either kind of length replaces the other."""
    if values.get("epochs") is not None or values.get("iters") is not None:
        base = {**base, "epochs": None, "iters": None}
    return {**base, **values}
