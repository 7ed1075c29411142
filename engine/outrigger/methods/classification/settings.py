"""The settings of fine-tuning as a classifier."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from outrigger.settings.fields import setting
from outrigger.settings.finetuning import MANY_SAMPLES, FinetuneSettings, TaskFacts

CROP_MIN = {0: 0.6, 2_000: 0.35, 200_000: 0.08}
"""From so many samples on. Only a long run pays for crops that may miss the object."""


class ClassificationSettings(FinetuneSettings):
    defaults: ClassVar[dict[str, Any]] = FinetuneSettings.defaults | {
        "method": "classification",
        "crop_min": 0.35,
    }

    label_smoothing: float = setting(
        "label smoothing of the cross-entropy loss", 0.1, ge=0, lt=1, allow_change=True
    )
    class_balance: float = setting(
        "a sample's weight in the loss is its class's frequency to minus this power: 0 weighs "
        "all samples alike, and 1 all classes",
        0.5,
        ge=0,
        le=1,
    )

    @model_validator(mode="after")
    def _takes_squares(self) -> Self:
        if self.cropwidth not in (None, self.cropsize):
            raise ValueError("a classifier predicts from square crops; leave --cropwidth out")
        return self

    def fitted_to(self, facts: TaskFacts) -> dict[str, Any]:
        crop_min = min(share for least, share in CROP_MIN.items() if facts.samples >= least)
        return super().fitted_to(facts) | {"crop_min": crop_min}

    def _head_lr(self, facts: TaskFacts) -> float:
        """The head starts as a regularised fit, and a few labels would only make it overfit."""
        return super()._head_lr(facts) * min(1.0, facts.samples / MANY_SAMPLES) ** 0.5
