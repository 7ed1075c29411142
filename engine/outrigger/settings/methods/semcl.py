"""SemCL's settings."""

from typing import Any, ClassVar, Literal

from outrigger.settings.definitions import setting
from outrigger.settings.methods.mocov3 import MomentumTeacherSettings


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
        "share of the run in which the learning rate rises", 0.125, ge=0, lt=1
    )
    crop_object: float = setting(
        "a crop must hold this share of the object, or be filled to this share by it; "
        "the same for its surroundings",
        0.0,
        ge=0,
        le=0.5,
    )
