"""The settings that several methods share."""

from outrigger.settings.definitions import Settings, setting
from outrigger.settings.value_types import Source


class WarmupSettings(Settings):
    """For the methods that warm up by epochs and hold the optimizer's momentum constant."""

    warmup_epochs: float = setting("epochs over which the learning rate warms up", ge=0)
    momentum: float = setting("momentum of SGD and LARS; AdamW's first beta", 0.9, ge=0, lt=1)


class FrozenTeacherSettings(Settings):
    distill: Source = setting(
        "the teacher: a checkpoint file or URL, a run, an export, or a timm name",
        may_change=True,  # its fingerprint is compared instead of its path
    )
    teacher_arch: str | None = setting(
        "confirms the teacher's architecture", None, also=("-k",), may_change=True
    )
