"""The run folder: saving, pausing, resuming, logs and scores."""

from typing import Annotated, Self

from pydantic import model_validator

from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.value_types import (
    Data,
    FullPath,
    Seconds,
    SettingNames,
    Source,
    Trackers,
    up_to,
)
from outrigger_data.limits import LONGEST_TIMEOUT


class RunSettings(SettingsGroup):
    help_heading = "saving, resuming and monitoring"

    output_dir: FullPath = setting("the run folder", also=("--output",), may_change=True)
    seed: int = setting("seeds the weights, the order and the views", 0, ge=0, lt=2**63)
    save_every: int | None = setting(
        "steps between checkpoints (default: at an epoch's end, 5 to 30 minutes apart)",
        None,
        may_change=True,
        gt=0,
    )
    keep: int = setting("how many of the latest checkpoints to keep", 3, may_change=True, gt=0)
    resume: Source | None = setting(
        "`auto` for the run folder's latest checkpoint, if it has one; or a checkpoint or run",
        None,
        may_change=True,
    )
    allow_change: SettingNames | None = setting(
        "let a resume change these, such as epochs or lr",
        None,
        may_change=True,
        several="SETTING",
        former=None,
    )
    stop_after: int | None = setting(
        "save and pause after this step; the schedule is unchanged", None, may_change=True, gt=0
    )
    time_limit: Seconds | None = setting(
        "save and pause after so long: seconds, or as in 90m, 3.5h, 2d or 23:50:00",
        None,
        metavar="TIME",
        may_change=True,
        gt=0,
    )
    timeout: Annotated[Seconds, up_to(LONGEST_TIMEOUT)] = setting(
        "end the job, with each rank's stack in the log, when it makes no progress for so long",
        600.0,
        metavar="TIME",
        may_change=True,
        ge=1,
    )
    val_data: Data | None = setting(
        "validation images with labels or masks, which give top-1 or mIoU during the run: by kNN "
        "in pretraining, and by the head in fine-tuning",
        None,
        several="DATA",
        may_change=True,
        repr=False,
    )
    eval_every: int | None = setting(
        "steps between validation scores (default: a twentieth of the run and at least an epoch; "
        "a quarter of a short run; a tenth in fine-tuning)",
        None,
        may_change=True,
        gt=0,
    )
    crop_pct: float = setting(
        "share of the short side that the kNN score's centre crop keeps",
        0.875,
        may_change=True,
        gt=0,
        le=1,
    )
    print_freq: int = setting(
        "steps between lines of progress", 10, also=("-p",), may_change=True, gt=0
    )
    log_keys: bool = setting("list each step's samples in metrics.jsonl", False, may_change=True)
    report_to: Trackers | None = setting(
        "also log the metrics and the settings to wandb or mlflow",
        None,
        may_change=True,
        several="wandb|mlflow",
        former=None,
    )
    profile: bool = setting(
        "write a profiler trace of a few early steps into the run folder", False, may_change=True
    )

    @model_validator(mode="after")
    def _has_data_to_evaluate(self) -> Self:
        if self.eval_every and not self.val_data:
            raise ValueError("--eval-every needs --val-data")
        return self
