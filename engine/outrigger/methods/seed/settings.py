"""SEED's settings."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from outrigger.settings.fields import setting
from outrigger.settings.method_bases import FrozenTeacherSettings, WarmupSettings
from outrigger.settings.value_types import LowerCase, OneOrMore, up_to
from outrigger_data.limits import LONGEST_QUEUE


class SeedSettings(FrozenTeacherSettings, WarmupSettings):
    defaults: ClassVar[dict[str, Any]] = {
        "method": "seed",
        "arch": "mobilenetv3_large",
        "batch_size": 256,
        "epochs": 200,
        "warmup_epochs": 5,
        "optimizer": "sgd",
        "lr": 0.03,
        "weight_decay": 1e-4,
        "sync_bn": False,
    }
    adapting: ClassVar[dict[str, Any]] = WarmupSettings.adapting | {"smooth_lr": True}

    teacher_ssl: Annotated[Literal["moco", "simclr", "swav"] | None, LowerCase] = setting(
        "confirms the teacher's family: moco, simclr or swav", None
    )
    dim: int | None = setting("confirms the width of the teacher's embedding", None, gt=0)
    queue: Annotated[int, up_to(LONGEST_QUEUE)] = setting(
        "teacher embeddings kept as candidates", 65_536, gt=0
    )
    temp: float = setting("the student's temperature", 0.2, gt=0, allow_change=True)
    distill_t: float = setting("the teacher's temperature", 1e-4, gt=0, allow_change=True)
    student_mlp: bool = setting("give the student's head a hidden layer", True)
    cos: bool = setting(
        "decay the learning rate along a half cosine, instead of by --schedule",
        True,
        allow_change=True,
    )
    schedule: Annotated[list[int], OneOrMore] = setting(
        "with --no-cos, the epochs (from 0) at which the learning rate drops tenfold",
        [120, 160],
        allow_change=True,
    )
    smooth_lr: bool = setting(
        "change the learning rate at every step, from 0, and not once an epoch from --lr",
        False,
        former=False,
    )
    small_patches: bool = setting("add six 96 px crops of each image", False)

    @model_validator(mode="after")
    def _queue_holds_a_batch(self) -> Self:
        if self.queue < self.effective_batch:
            raise ValueError(
                f"--queue {self.queue} cannot hold one effective batch; "
                f"use {self.effective_batch} or more"
            )
        return self
