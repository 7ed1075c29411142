"""What `--allow-change` has changed in a run, and what that does to its schedules."""

import copy
import logging
from typing import Any

from outrigger.checkpoint.format import Checkpoint
from outrigger.methods.base import Method
from outrigger.methods.schedules import Length, weight_decay_at
from outrigger.settings.fields import flag

log = logging.getLogger(__name__)

Change = dict[str, Any]
"""`step`, the first under the new value; `setting`; `was`; and `now`."""


def record_changes(
    checkpoint: Checkpoint, former: dict[str, Any], method: Method[Any], length: Length
) -> list[Change]:
    """Return the run's changes so far, and log the new ones. `former` has their old values."""
    step, now = checkpoint.step, method.settings.model_dump(mode="json")
    new = [{"step": step + 1, "setting": k, "was": v, "now": now[k]} for k, v in former.items()]
    for change in new:
        words = flag(change["setting"]), change["was"], change["now"], step + 1
        log.warning("%s was %s, and is %s from step %d on", *words)
    if new:
        before = copy.copy(method)
        before.settings = method.settings.model_copy(update=former)
        steps = before.settings.iters or before.settings.epochs * length.steps_per_epoch
        was = _scheduled(before, min(step, steps - 1), Length(steps, length.steps_per_epoch))
        moves = [
            f"the {name} from {was[name]:.4g} to {value:.4g}"
            for name, value in _scheduled(method, step, length).items()
            if value != was[name]
        ]
        log.warning(
            "the schedules go on as those of a run of %s steps that always had these settings%s",
            f"{length.steps:,}",
            f", which moves {' and '.join(moves)}" if moves else ", which moves none of them now",
        )
    return [*checkpoint.manifest.get("changes", ()), *new]


def _scheduled(method: Method[Any], step: int, length: Length) -> dict[str, float]:
    rates = method.rates(step, length)
    decay = rates.weight_decay
    return {
        "learning rate": rates.lr,
        "weight decay": weight_decay_at(step, length, method.settings) if decay is None else decay,
        "teacher's momentum": rates.teacher_momentum,
    }
