"""SemCL's settings."""

from typing import Any, ClassVar, Literal

from outrigger.methods.mocov3.settings import MomentumTeacherSettings
from outrigger.settings.fields import setting

PRETRAINED = {
    "resnet50": "https://dl.fbaipublicfiles.com/moco-v3/r-50-1000ep/r-50-1000ep.pth.tar",
    "resnet101": "resnet101.a1h_in1k",
    **{
        f"swin_{size}": f"swin_{size}_patch4_window7_224.ms_in22k"
        for size in ("tiny", "small", "base", "large")
    },
}


def default_pretrained(arch: str) -> str | None:
    """Return the weights that SemCL starts `arch` from, if it has any."""
    return PRETRAINED.get(arch.removeprefix("torchvision:").removesuffix("_patch4_window7_224"))


class SemCLSettings(MomentumTeacherSettings):
    defaults: ClassVar[dict[str, Any]] = {
        "method": "semcl",
        "arch": "swin_tiny",
        "batch_size": 64,
        "iters": 30_000,
        "optimizer": "adamw",
        "lr": 1.5e-4,
        "weight_decay": 0.1,
        "moco_t": 0.2,
        "crop_min": 0.08,
        "sync_bn": True,
    }

    loss_mode: Literal["paired", "mocov3"] = setting(
        "the negatives: the other side of the pair, or the rest of the batch", "paired"
    )
    warmup_ratio: float = setting(
        "share of the run in which the learning rate rises", 0.125, ge=0, lt=1, allow_change=True
    )
    crop_object: float = setting(
        "a crop must hold this share of the object, or be filled to this share by it; "
        "the same for its surroundings",
        0.0,
        ge=0,
        le=0.5,
        allow_change=True,
        former=0.0,
    )

    @property
    def starting_weights(self) -> str | None:
        return super().starting_weights if self.pretrained else default_pretrained(self.arch)
