"""The settings that name a frozen teacher, for the methods that distil one."""

from outrigger.settings.definitions import Settings, setting
from outrigger.settings.value_types import Source


class FrozenTeacherSettings(Settings):
    distill: Source = setting(
        "the teacher: a checkpoint file or URL, a run, an export, or a timm name",
        may_change=True,  # its fingerprint is compared instead of its path
    )
    teacher_arch: str | None = setting(
        "confirms the teacher's architecture", None, also=("-k",), may_change=True
    )
