"""A resumed run goes on as the unbroken one would, on any ranks, or is refused untouched."""

import json
import re
import shutil

import pytest
import torch

from outrigger.checkpoint.format import checkpoint_folders
from outrigger_data.errors import UserError
from support.sample_data import write_images
from support.small_runs import METHODS, assert_close, assert_identical


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ("zero0", {"precision": "fp16", "optimizer": "adamw", "lr": 0.05}),
        ("zero1", {"method": "seed", "sync_bn": False}),
        ("zero2", {"precision": "fp16", "batch_size": 6, "grad_accum": 2, "arch": "small_resnet"}),
        ("zero3", {"precision": "bf16", "method": "semcl", "arch": "small_vit"}),
        ("zero3_offload", {"stop_grad_conv1": True}),
    ],
)
def test_a_run_resumed_mid_epoch_equals_the_unbroken_one_bit_for_bit(run, config, values):
    # With this window, the loss scale changes on both sides of the pause.
    values = values | {"changes": {"fp16": {"loss_scale_window": 2, "initial_scale_power": 6}}}
    unbroken = run("unbroken", 2, config, **values)
    assert run("broken", 2, config, stop_after=3, **values).checkpoint.step == 3
    assert_identical(run("broken", 2, config, resume="auto", **values), unbroken)
    assert len(set(unbroken.column("loss_scale"))) > (values.get("precision") == "fp16")


@pytest.mark.parametrize("method", METHODS)
def test_a_run_resumes_on_other_ranks_and_stages(run, method):
    unbroken = run("unbroken", 1, "zero0", method)
    run("moved", 2, "zero3", method, stop_after=2)
    run("moved", 1, "zero0", method, stop_after=3, resume="auto")
    assert_close(run("moved", 2, "zero2", method, resume="auto"), unbroken)


def test_a_mix_keeps_its_keys_on_other_ranks_and_across_a_resume(run, data, tmp_path):
    small = write_images(tmp_path / "small", [4])
    values = {"data": [data["images"], small], "data_repeats": [0.5, 3], "log_keys": True}
    unbroken = run("unbroken", 1, **values)
    run("moved", 3, stop_after=2, **values)
    assert run("moved", 1, resume="auto", **values).column("keys") == unbroken.column("keys")
    assert unbroken.column("epoch") == [1, 1, 1, 2, 2, 2]
    shares = f"66.7% {data['images']} (48 × 0.5); 33.3% {small} (4 × 3)"
    assert shares in (tmp_path / "moved/train.log").read_text()
    with pytest.raises(UserError, match=r"--data-repeats was \[0.5, 3.0\] and is now None"):
        run("moved", resume="auto", **values | {"data_repeats": [1, 1]})
    with pytest.raises(UserError, match="--data names 2 and --data-repeats has 1"):
        run("short", **values | {"data_repeats": 2})
    with pytest.raises(UserError, match="takes none of the 4 samples"):
        run("none", **values | {"data_repeats": [1, 0.01]})


def test_a_time_limit_pauses_the_run_and_the_schedule_is_unchanged(run):
    assert run("limited", time_limit="0.01s").checkpoint.step == 1
    assert_identical(run("limited", resume="auto", time_limit="1d"), run("whole"))


def test_a_finished_run_goes_on_with_an_allowed_change_which_is_recorded(run, tmp_path):
    first = run("run", iters=None, epochs=1)
    longer = {"iters": None, "epochs": 2, "resume": "auto"}
    with pytest.raises(UserError, match=r"--epochs was 1 and is now 2\b.*`--allow-change epochs`"):
        run("run", **longer)
    with pytest.raises(UserError, match=r"different run: --lr was 2.0 and is now 1.0\. "):
        run("run", **longer, lr=1, allow_change="epochs")
    with pytest.raises(UserError, match="--allow-change seed: a resume can change only"):
        run("run", **longer, seed=1, allow_change="seed")
    run("run", **longer, lr=1, allow_change=["--epochs", "lr"], stop_after=6)
    second = run("run", **longer, lr=1)
    assert second.metrics[:4] == first.metrics
    assert second.column("lr")[4:] == run("fresh", iters=8, lr=1).column("lr")[4:]
    changes = [
        json.loads(line) for line in (tmp_path / "run/changes.jsonl").read_text().splitlines()
    ]
    assert changes == second.checkpoint.manifest["changes"]
    assert [list(one.values()) for one in changes] == [[5, "epochs", 1, 2], [5, "lr", 2, 1]]
    assert "which moves the learning rate from" in (tmp_path / "run/train.log").read_text()


def test_resuming_passes_over_damage_and_lists_each_step_once(run, tmp_path):
    whole, folder = run("run", save_every=2), tmp_path / "run"
    expected = whole.tensors()
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    with (folder / "checkpoints/step-6/student-0.safetensors").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"rot")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    resumed = run("run", save_every=2, resume="auto")
    assert resumed.column("loss") == whole.column("loss")
    torch.testing.assert_close(resumed.tensors(), expected, rtol=0, atol=0)
    assert "passing over step-6" in (folder / "train.log").read_text()


def test_an_earlier_checkpoint_can_be_resumed_here_or_elsewhere_and_nothing_is_lost(run, tmp_path):
    whole, earlier = run("run", save_every=2), str(tmp_path / "run/checkpoints/step-2")
    assert_identical(run("branch", resume=earlier), whole)
    assert run("run", resume=earlier, stop_after=3, keep=1).column("step") == [1, 2, 3]
    names = sorted(path.name[:17] for path in (tmp_path / "run/checkpoints").iterdir())
    assert names == ["step-3", "step-4.superseded", "step-6.superseded"]


def test_a_run_resumed_into_a_new_folder_can_resume_there_at_once(run, tmp_path):
    copied = shutil.copytree(run("old", stop_after=2).checkpoint.path, tmp_path / "kept/copy")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "of": "another run"}\n')
    assert run("new", resume=str(copied), stop_after=3).column("step") == [3]
    assert [path.name for path in checkpoint_folders(tmp_path / "new")] == ["step-2", "step-3"]


def test_a_checkpoint_that_was_moved_away_and_linked_is_resumed_and_survives(run, tmp_path):
    path = run("run", stop_after=2).checkpoint.path
    path.symlink_to(path.rename(tmp_path / "archive"))
    assert run("run", resume="auto", keep=1).column("step") == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "archive/checkpoint.json").exists()


def test_resume_auto_starts_a_new_run_and_leaves_a_finished_one_alone(run):
    first = run("run", resume="auto", iters=2)
    assert run("run", resume="auto", iters=2).metrics == first.metrics


def test_mistakes_about_a_run_leave_it_as_it_was(run, tmp_path):
    run("run", stop_after=2)
    run("other", stop_after=1)
    files = {p: p.read_bytes() for p in (tmp_path / "run").rglob("[!.]*") if p.is_file()}
    (tmp_path / "moco.pth.tar").touch()
    mistakes = {
        "already holds a run; add `--resume auto`": {},
        "--lr was 2.0 and is now 5.0": {"resume": "auto", "lr": 5},
        "the effective batch was 12 and is now 24": {"resume": "auto", "grad_accum": 2},
        "the data fingerprint was": {"resume": "auto", "data": write_images(tmp_path / "d", [48])},
        "is not part of it": {"resume": str(tmp_path / "other")},
        "use `--pretrained": {"resume": str(tmp_path / "moco.pth.tar")},
        "is neither a checkpoint nor a run folder": {"resume": str(tmp_path / "absent")},
    }
    for message, values in mistakes.items():
        with pytest.raises(UserError, match=re.escape(message)):
            run("run", **values)
    assert {path: path.read_bytes() for path in files} == files
