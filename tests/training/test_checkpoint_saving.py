"""When a run saves, and which of its checkpoints it keeps."""

import math
import time
from types import SimpleNamespace
from unittest import mock

import pytest

import outrigger
from outrigger.checkpoint.format import checkpoint_folders
from outrigger_data.errors import UserError
from support.small_runs import METHODS, SMALL, register_stack, train


def train_with_slow_steps(values, minutes):
    """By the saver's clock, each step takes so long."""
    from outrigger.training import checkpoint_saving
    from outrigger.training.trainer import Trainer

    steps = []

    def step(trainer, number, views, real=Trainer.step):
        steps.append(number)
        return real(trainer, number, views)

    clock = SimpleNamespace(monotonic=lambda: 60 * minutes * len(steps), sleep=time.sleep)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        patch.setattr(checkpoint_saving, "time", clock)
        train(values | {"arch": register_stack(1)})


@pytest.mark.parametrize(
    ("minutes", "saved"), [(0, [9]), (1, [8, 9]), (2, [4, 8, 9]), (11, [3, 4, 7, 8, 9])]
)
@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_by_default_epochs_are_saved_at_least_five_minutes_apart(
    ranks, data, tmp_path, device, minutes, saved
):
    values = SMALL | METHODS["mocov3"] | {"data": data["images"], "output_dir": tmp_path}
    values |= {"iters": 9, "keep": 9, "precision": "fp32"}
    ranks(2, device)(train_with_slow_steps, values, minutes)
    if device == "simulated":  # which hears of the half hour one step late
        saved = [step for step in saved if step not in (3, 7)]
    assert [p.name for p in checkpoint_folders(tmp_path)] == [f"step-{step}" for step in saved]


def train_with_scores(values, scores):
    with mock.patch(
        "outrigger.training.monitoring.knn_monitor.KnnMonitor.score", side_effect=scores
    ):
        train(values)


def test_the_best_checkpoint_outlives_pruning_and_a_resume_and_can_be_picked(ranks, data, tmp_path):
    values = SMALL | METHODS["mocov3"] | {"data": data["images"], "val_data": data["images"]}
    values |= {
        "output_dir": (folder := tmp_path / "run"),
        "arch": "test_resnet",
        "precision": "fp32",
    }
    values |= {"keep": 1, "eval_every": 1, "save_every": 5, "resume": "auto"}
    ranks(2)(train_with_scores, values | {"stop_after": 4}, [9, 10, 30, math.nan, 20])
    ranks(1)(train_with_scores, values, [25, 30])
    assert [path.name for path in checkpoint_folders(folder)] == ["step-2", "step-6"]
    best = outrigger.export(folder, tmp_path / "best", best=True)
    assert "checkpoint of step 2" in (best / "README.md").read_text()
    ranks(1)(
        train_with_scores, values | {"resume": str(folder / "checkpoints/step-2")}, [1, 2, 40, 3]
    )
    assert [path.name for path in checkpoint_folders(folder)] == ["step-5", "step-6"]
    with pytest.raises(UserError, match="scored with val_data"):
        outrigger.load(best, best=True)
