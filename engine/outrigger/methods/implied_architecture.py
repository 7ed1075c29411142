"""Without `-a`, a run takes the architecture that its starting weights name."""

from outrigger.checkpoint.format import Checkpoint
from outrigger.models.pretrained.loading import architecture_for
from outrigger.settings.definitions import Settings


def with_implied_arch(settings: Settings, checkpoint: Checkpoint | None = None) -> Settings:
    if settings.pretrained in (None, "none", "timm"):
        return settings
    is_given = settings.was_given("arch")
    if checkpoint:  # by now the starting weights may be gone
        arch = settings.arch if is_given else checkpoint.manifest["settings"]["arch"]
        stored = checkpoint.manifest["encoder"]
        arguments = stored.get("model_args", {}) if stored["arch"] == arch else {}
    else:
        arch, arguments = architecture_for(str(settings.pretrained), settings.arch, is_given)
    settings = settings.model_copy(update={"arch": arch})
    settings._model_args = arguments
    return settings
