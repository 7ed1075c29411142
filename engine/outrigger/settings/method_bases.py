"""The settings that several methods share."""

from outrigger.settings.definitions import Settings
from outrigger.settings.fields import setting
from outrigger.settings.value_types import Deviation, Mean, Source

TEACHER_VERSION = 2
"""How a teacher's source is read; a resumed run keeps its own. Version 1 gives a bare file
ImageNet's normalisation, and takes the pooling and the table's size from timm's defaults."""


class WarmupSettings(Settings):
    """For the methods that warm up by epochs and hold the optimizer's momentum constant."""

    warmup_epochs: float = setting(
        "epochs over which the learning rate warms up", ge=0, allow_change=True
    )
    momentum: float = setting(
        "momentum of SGD and LARS; AdamW's first beta", 0.9, ge=0, lt=1, allow_change=True
    )


class FrozenTeacherSettings(Settings):
    _teacher_version: int = TEACHER_VERSION

    distill: Source = setting(
        "the teacher: a checkpoint file or URL, a run, an export, or a timm name",
        may_change=True,  # its fingerprint is compared instead of its path
    )
    teacher_arch: str | None = setting(
        "confirms the teacher's architecture", None, also=("-k",), may_change=True
    )
    teacher_mean: Mean | None = setting(
        "the mean that the teacher's inputs are normalised by, where its source does not say",
        None,
        may_change=True,
        several="X",
        former=None,  # it is part of the fingerprint
    )
    teacher_std: Deviation | None = setting(
        "the standard deviation that goes with --teacher-mean",
        None,
        may_change=True,
        several="X",
        former=None,
    )
