"""The settings that several methods share."""

from typing import Annotated

from pydantic import WrapValidator

from outrigger.settings.definitions import Settings, setting
from outrigger.settings.value_types import Deviation, Mean, Source

TEACHER_VERSION = 2
"""How a teacher's source is read; a resumed run keeps its own. Version 1 gives a bare file
ImageNet's normalisation, and takes the pooling and the table's size from timm's defaults."""

OrNone = WrapValidator(lambda values, check: None if values is None else check(values))
"""Unlike `| None`, it leaves the setting a list, whose flag takes several values."""


class WarmupSettings(Settings):
    """For the methods that warm up by epochs and hold the optimizer's momentum constant."""

    warmup_epochs: float = setting("epochs over which the learning rate warms up", ge=0)
    momentum: float = setting("momentum of SGD and LARS; AdamW's first beta", 0.9, ge=0, lt=1)


class FrozenTeacherSettings(Settings):
    _teacher_version: int = TEACHER_VERSION

    distill: Source = setting(
        "the teacher: a checkpoint file or URL, a run, an export, or a timm name",
        may_change=True,  # its fingerprint is compared instead of its path
    )
    teacher_arch: str | None = setting(
        "confirms the teacher's architecture", None, also=("-k",), may_change=True
    )
    teacher_mean: Annotated[Mean, OrNone] = setting(
        "the mean that the teacher's inputs are normalised by, where its source does not say",
        None,
        may_change=True,  # it is part of the fingerprint
    )
    teacher_std: Annotated[Deviation, OrNone] = setting(
        "the standard deviation that goes with --teacher-mean", None, may_change=True
    )
