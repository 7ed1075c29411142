"""A teacher as a method declares it: an EMA of the student, or frozen."""

from dataclasses import dataclass, field

from outrigger.models.network import Network
from outrigger_data.errors import UserError

MAIN = "teacher"
"""The name of a method's first teacher."""
OTHER_PARTS = ("student", "method", "optimizer")
"""Of a checkpoint, where each EMA teacher is a part under its own name."""


@dataclass(frozen=True)
class Teacher:
    network: Network
    is_ema: bool = True
    """Otherwise it is frozen, in eval mode, and not saved."""
    views: slice = field(default_factory=lambda: slice(None))
    in_eval_mode: bool = False
    """For an EMA: no dropout or drop-path. BatchNorm still takes the batch's statistics."""


def check_teachers(student: Network, teachers: dict[str, Teacher]) -> None:
    shapes = {name: parameter.shape for name, parameter in student.named_parameters()}
    owners = dict.fromkeys(student.parameters(), "student")
    if teachers and MAIN not in teachers:
        raise UserError(f"the teacher {next(iter(teachers))} needs a first `teacher` beside it")
    for name, teacher in teachers.items():
        if name in OTHER_PARTS:
            raise UserError(f"a teacher cannot be named {name}; give it another name")
        own = dict.fromkeys(teacher.network.parameters(), name)
        if sharing := next((owners[parameter] for parameter in own if parameter in owners), None):
            raise UserError(
                f"the {name} shares weights with the {sharing}; give it a copy.deepcopy"
            )
        owners |= own
        for key, parameter in teacher.network.named_parameters():
            if teacher.is_ema and shapes.get(key) != parameter.shape:
                frozen = "teacher_moves" if name == MAIN else "is_ema"
                raise UserError(
                    f"the {name}'s {key} has nothing of its shape in the student to follow; "
                    f"make it a copy of the student, or set {frozen} = False"
                )
