"""A run builds its networks as its starting weights or its checkpoint have them."""

from outrigger.checkpoint.format import Checkpoint
from outrigger.models.pretrained.loading import architecture_for
from outrigger.models.pretrained.vit_arguments import TABLE_ARGUMENTS
from outrigger.settings.definitions import Settings
from outrigger.settings.method_bases import FrozenTeacherSettings


def with_implied_arch(settings: Settings, checkpoint: Checkpoint | None = None) -> Settings:
    is_given = settings.was_given("arch")
    if checkpoint:  # by now the starting weights may be gone
        is_implied = not is_given and settings.pretrained not in (None, "none", "timm")
        arch = checkpoint.manifest["settings"]["arch"] if is_implied else settings.arch
        stored = checkpoint.manifest["encoder"]
        arguments = stored.get("model_args", {}) if stored["arch"] == arch else {}
    elif settings.pretrained in (None, "none"):
        return settings
    else:
        arch, arguments = architecture_for(str(settings.pretrained), settings.arch, is_given)
        if arguments.get("img_size") == settings.cropsize:  # there is nothing to resample
            arguments = {k: v for k, v in arguments.items() if k not in TABLE_ARGUMENTS}
    settings = settings.model_copy(update={"arch": arch})
    settings._model_args = arguments
    if checkpoint and isinstance(settings, FrozenTeacherSettings):
        settings._teacher_version = checkpoint.manifest["identity"].get("teacher_version", 1)
    return settings
