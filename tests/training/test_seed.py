"""Whole SEED runs on real ranks: the queue and the frozen teacher."""

import shutil

import pytest
import torch

from outrigger_data.errors import UserError


def test_a_queue_of_100_with_a_batch_of_32_survives_other_ranks(run, teacher):
    values = {"method": "seed", "queue": 100, "batch_size": 32, "iters": 5}
    unbroken = run("unbroken", 1, **values)
    run("moved", 2, stop_after=3, **values)
    moved = run("moved", 1, "zero3", resume="auto", **values)
    assert moved.tensors()["method.oldest"] == 60
    torch.testing.assert_close(moved.tensors()["method.queue"], unbroken.tensors()["method.queue"])
    assert not any(name.startswith("teacher") for name in moved.tensors())


def test_the_queue_moves_once_an_update_whatever_the_accumulation(run):
    whole = run("whole", 1, method="seed", iters=2).tensors()
    split = run("split", 2, method="seed", iters=2, batch_size=4, grad_accum=3).tensors()
    assert split["method.oldest"] == 24
    torch.testing.assert_close(split["method.queue"], whole["method.queue"])


def test_a_resume_knows_its_teacher_by_content(run, teacher, tmp_path):
    run("run", method="seed", stop_after=1)
    other = run("other", iters=1, seed=1).checkpoint.path
    with pytest.raises(UserError, match=r"the teacher was \S+ and is now"):
        run("run", method="seed", resume="auto", distill=str(other))
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert run("run", method="seed", resume="auto", distill=str(moved)).checkpoint.step == 6
