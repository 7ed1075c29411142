"""What the fine-tuning methods share: an encoder with a task's head, and the schedule."""

import math
from typing import Any, ClassVar, Self, TypeVar

from outrigger.methods.base import Method, student_encoder
from outrigger.methods.schedules import Length, Rates, half_cosine
from outrigger.models.blocks import freeze_statistics
from outrigger.models.encoders import Encoder
from outrigger.models.task_networks import TaskNetwork, task_network
from outrigger.models.task_spec import TaskKind, TaskSpec
from outrigger.settings.finetuning import FinetuneSettings

F = TypeVar("F", bound=FinetuneSettings)


class FinetuneMethod(Method[F]):
    """Its student has a `task`, so the run scores the head itself, and keeps the best."""

    task_kind: ClassVar[TaskKind]
    student: TaskNetwork

    @classmethod
    def build(cls, settings: F) -> Self:
        encoder = student_encoder(settings)
        head = cls.head_arguments(settings, encoder)
        task = TaskSpec(cls.task_kind, settings.class_names, settings._mask_values, head)
        student = task_network(encoder, task)
        if settings.frozen:
            freeze_statistics(student.encoder.requires_grad_(False))
        return cls(settings, student)

    @staticmethod
    def head_arguments(settings: F, encoder: Encoder) -> dict[str, Any]:
        return {}

    def rates(self, step: int, length: Length) -> Rates:
        peak, momentum = self.settings.scaled_lr, self.settings.momentum
        warmup = int(self.settings.warmup_ratio * length.steps)
        if step < warmup:
            return Rates(peak * (step + 1) / warmup, momentum)
        return Rates(half_cosine(peak, 0, (step - warmup) / (length.steps - warmup)), momentum)

    def chance_loss(self) -> float:
        return math.log(len(self.settings.class_names))

    def allows_micro_batch(self, size: int) -> bool:
        return True
