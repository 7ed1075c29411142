"""Learning rate, momentum and weight decay schedules: functions of the step, with no state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from outrigger.settings.definitions import Settings


@dataclass(frozen=True)
class Length:
    """The length of a run."""

    steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch


@dataclass(frozen=True)
class Rates:
    """The values of the learning rate, momentum and weight decay schedules at one step."""

    lr: float
    momentum: float
    teacher_momentum: float = 1.0
    weight_decay: float | None = None
    """None leaves it to --weight-decay and --weight-decay-end."""
    lr_of: Mapping[str, float] = field(default_factory=dict, hash=False)
    weight_decay_of: Mapping[str, float] = field(default_factory=dict, hash=False)
    """They replace `lr` and `weight_decay` for the parameter groups with these `schedule` names."""
    teacher_momentum_of: Mapping[str, float] = field(default_factory=dict, hash=False)
    """It replaces `teacher_momentum` for the EMA teachers with these names."""


def half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def weight_decay_at(step: int, length: Length, settings: Settings) -> float:
    if (end := settings.weight_decay_end) is None:
        return settings.weight_decay
    return half_cosine(settings.weight_decay, end, step / length.steps)


def one_cycle(step: int, steps: int, peak: float, rising_share: float) -> tuple[float, float]:
    """Return the learning rate and the momentum of PyTorch's `OneCycleLR` with its defaults."""
    first, top = peak / 25, rising_share * steps - 1
    if step < top:
        return half_cosine(first, peak, step / top), half_cosine(0.95, 0.85, step / top)
    progress = (step - top) / (steps - 1 - top)
    return half_cosine(peak, first / 1e4, progress), half_cosine(0.85, 0.95, progress)
