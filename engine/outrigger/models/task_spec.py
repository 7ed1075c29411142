"""The description of a fine-tuned model's task that checkpoints and exports store."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, Self, get_args

from outrigger_data.errors import UserError
from outrigger_data.shards.index import MaskValue

TaskKind = Literal["classification", "segmentation"]


@dataclass(frozen=True)
class TaskSpec:
    """Enough to rebuild the head, and to name what it predicts."""

    kind: TaskKind
    classes: list[str]
    """In the order of the logits."""
    mask_values: list[MaskValue] | None = None
    """Each class's value or colour in the user's own masks, where that is known."""
    head: dict[str, Any] = field(default_factory=dict)
    """The head's arguments."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        known = {entry.name for entry in fields(cls)}
        if stored.keys() - known or stored["kind"] not in get_args(TaskKind):
            raise UserError("the model's task was written by a later release; upgrade Outrigger")
        return cls(**stored)
