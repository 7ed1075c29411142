"""What the training loop asks of a method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from outrigger.data.views import View
from outrigger.methods.schedules import Length, Rates
from outrigger.methods.step import MicroBatch, Step
from outrigger.models.blocks import freeze_blocks, freeze_statistics
from outrigger.models.encoders import Encoder, build_encoder, freeze_stem
from outrigger.models.network import Network
from outrigger.models.parameter_groups import ParameterGroup
from outrigger.settings import definitions as shared
from outrigger_data.errors import UserError

S = TypeVar("S", bound=shared.Settings)


@dataclass(frozen=True)
class Losses:
    """What a method makes of the student's output for one micro-batch."""

    terms: Tensor | Mapping[str, Tensor]
    """Means over this rank's rows. Their sum is optimised, and named ones are each logged."""
    embeddings: Tensor
    """Unit vectors, `(rows, views, dim)`, which are watched for collapse."""
    score: Tensor | None = None
    keys: Tensor | None = None
    """Such vectors of the whole batch, if the method has them anyway. It saves a gather."""

    def total(self) -> Tensor:
        terms = self.terms
        return terms if isinstance(terms, Tensor) else torch.stack(list(terms.values())).sum()


class Method(ABC, Generic[S]):
    """The mathematics of one method. It knows nothing of ranks, precision or DeepSpeed.

    In each step the teacher sees every micro-batch, and `teacher_targets` makes targets of its
    outputs. Then the student sees each micro-batch, and `student_losses` compares. By default the
    targets are the whole batch's embeddings, `keys`, and `loss` compares the student's `queries`.
    """

    Settings: ClassVar[type[shared.Settings]]
    data_kind: ClassVar[str] = "images"
    score_name: ClassVar[str] = "accuracy"
    student_views: ClassVar[slice] = slice(None)
    teacher_views: ClassVar[slice] = slice(None)
    teacher_moves: ClassVar[bool] = True
    """Whether the teacher is an EMA of the student, or frozen. What follows is for an EMA."""
    teacher_in_eval_mode: ClassVar[bool] = False
    """No dropout or drop-path. BatchNorm still takes the batch's statistics."""
    teacher_is_result: ClassVar[bool] = False
    """It is what gets evaluated and exported, so it moves after each update and not before."""

    def __init__(self, settings: S, student: Network, teacher: Network | None = None) -> None:
        if teacher is not None:
            _check_pair(student, teacher, self.teacher_moves)
        if self.teacher_is_result and (teacher is None or not self.teacher_moves):
            raise UserError("teacher_is_result needs an EMA teacher")
        self.settings = settings
        self.student = student
        self.teacher = teacher
        self.state: dict[str, Tensor] = {}
        """Tensors that are the same on every rank and go into checkpoints, such as a queue."""
        self.identity: dict[str, Any] = {}
        """Facts beyond the settings that a resumed run must share with its checkpoint."""

    @classmethod
    @abstractmethod
    def build(cls, settings: S) -> Self:
        """Make the networks, with the student's weights random."""

    @staticmethod
    @abstractmethod
    def views(settings: S) -> tuple[View, ...]:
        """Return the views to make of each image. The augmentation flags are laid over them."""

    @abstractmethod
    def rates(self, step: int, length: Length) -> Rates:
        """Return the schedules' values at `step`, counted from 0."""

    def chance_loss(self) -> float:
        """Return the loss of a student that cannot tell any candidates apart, for the log."""
        return math.nan

    def loss(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor | Mapping[str, Tensor]:
        """Return the mean loss of `queries`, `(rows, views, dim)`, or its terms by name.

        `keys` is `(batch, views, dim)` for the whole effective batch, and `keys[rows]` are the
        keys of the queries' own samples. Both are fp32 unit vectors.
        """
        raise NotImplementedError("a method defines loss or student_losses")

    def score(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        """Return how well the student does, for the log. The arguments are those of `loss`.

        By default: the share of first views whose nearest second-view key is their own.
        """
        return share_nearest_own(queries[:, 0], keys[:, 1], rows)

    def view_metrics(self, views: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return figures to log by name, each a mean over the rows of this rank's uint8 views."""
        return {}

    def network_inputs(self, micro: MicroBatch) -> tuple[Any, ...]:
        """Return both networks' arguments: the views, then tensors such as masks."""
        return (micro.views,)

    def teacher_targets(self, outputs: list[Any], step: Step) -> Any:
        """Return the step's targets, from the teacher's output for each of `step.micro_batches`."""
        return step.gather(outputs)

    def student_losses(self, output: Any, targets: Any, micro: MicroBatch) -> Losses:
        """Compare the student's output with the targets, which are None without a teacher."""
        loss = self.loss(output, targets, micro.rows)
        return Losses(loss, output, self.score(output.detach(), targets, micro.rows), targets)

    def remember(self, keys: Any) -> None:
        """Update `state` from the step's targets, once after each update that is applied."""

    def parameter_group(self, name: str, group: ParameterGroup) -> ParameterGroup:
        """Return the group of the student's parameter `name`; `group` is the flags' choice."""
        return group

    def allows_micro_batch(self, size: int) -> bool:
        """Whether micro-batches of `size` give the loss of `--batch-size`. The tuner asks this."""
        sees_rows_apart = type(self).student_losses is Method.student_losses
        return sees_rows_apart or size == self.settings.batch_size


def ema_teacher(method: Method[Any]) -> Network | None:
    return method.teacher if method.teacher_moves else None


def networks(method: Method[Any]) -> dict[str, Network]:
    both = {"student": method.student, "teacher": method.teacher}
    return {name: network for name, network in both.items() if network is not None}


def _check_pair(student: Network, teacher: Network, teacher_moves: bool) -> None:
    if set(student.parameters()) & set(teacher.parameters()):
        raise UserError("the teacher shares weights with the student; give it a copy.deepcopy")
    shapes = {name: parameter.shape for name, parameter in student.named_parameters()}
    for name, parameter in teacher.named_parameters():
        if teacher_moves and shapes.get(name) != parameter.shape:
            raise UserError(
                f"the teacher's {name} has nothing of its shape in the student to follow; "
                "make it a copy of the student, or set teacher_moves = False"
            )


def share_nearest_own(queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
    """Return the share of `queries`, `(rows, dim)`, nearest their own of `keys`, `(batch, dim)`."""
    nearest = (queries @ keys.T).argmax(dim=1)
    return (nearest == torch.arange(rows.start, rows.stop, device=keys.device)).float().mean()


def student_encoder(settings: shared.Settings, **options: Any) -> Encoder:
    """Return the encoder that the settings describe.

    `options` go to `build_encoder`: `model_args` for timm, and `extra_sizes` of other views.
    """
    options.setdefault("drop_path", settings.drop_path)
    options["model_args"] = settings._model_args | dict(options.get("model_args") or {})
    if width := settings.cropwidth:
        options["extra_sizes"] = (*options.get("extra_sizes", ()), width)
    encoder = build_encoder(
        settings.arch, settings.cropsize, output_stride=settings.output_stride, **options
    )
    if settings.stop_grad_conv1:
        freeze_stem(encoder)
    if count := settings.freeze_blocks:
        freeze_blocks(encoder.module, settings.arch, count)
    if settings.freeze_bn:
        freeze_statistics(encoder.module)
    return encoder
