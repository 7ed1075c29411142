"""Stopping a run that has diverged or whose data is too damaged, to spare the hardware."""

import math

from outrigger.training.monitoring.step_metrics import StepRecord
from outrigger_data.errors import UserError

NON_FINITE_STEPS = 10
"""The loss scale does not touch the forward pass, so waiting longer would not help."""

SKIPPED_STEPS = 50
"""More than it takes to halve any loss scale down to 1."""

CORRUPT_SHARE = 0.01
CORRUPT_ALLOWANCE = 100
"""So many corrupt samples are tolerated whatever their share, which is noisy at first."""


class Guards:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.steps = self.non_finite = self.skipped = self.corrupt = 0

    def check(self, record: StepRecord, is_last: bool) -> None:
        self.steps += 1
        self.non_finite = 0 if math.isfinite(record.loss) else self.non_finite + 1
        self.skipped = 0 if record.applied else self.skipped + 1
        self.corrupt += record.substituted

        # A short run must not end as a success only because it ran out of steps first.
        if self.non_finite >= (min(2, self.steps) if is_last else NON_FINITE_STEPS):
            raise UserError(
                f"the loss has not been finite since step {record.step - self.non_finite + 1}, "
                "so the run stops, with its checkpoints as they were. Lower --lr, lengthen the "
                "warm-up or, in fp16, try --precision bf16"
            )
        if self.skipped >= SKIPPED_STEPS:
            raise UserError(
                f"the gradient has not been finite since step {record.step - self.skipped + 1}, "
                f"even at a loss scale of {record.loss_scale:g}, so the run stops; "
                "resume it with --precision bf16 or fp32"
            )
        if self.corrupt > max(CORRUPT_ALLOWANCE, CORRUPT_SHARE * self.steps * self.batch):
            raise UserError(
                f"{self.corrupt} of {self.steps * self.batch} samples were corrupt, more than "
                f"{CORRUPT_SHARE:.0%}; `outrigger inspect DATA --verify` lists the damage"
            )
