"""Whole runs from shards, on real ranks: the run folder, resuming, and the options that matter."""

import json
import math
import re
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch

import outrigger
from outrigger.checkpoint.format import checkpoint_folders
from outrigger_data.errors import UserError
from support.harness import STAGES, Result, write_config
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, assert_close, assert_identical, train


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {kind: write_images(folder / kind, [40, 7, 1], kind) for kind in ("images", "pairs")}


@pytest.fixture(scope="module")
def teacher(ranks, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    values = SMALL | METHODS["mocov3"] | {"precision": "fp32", "iters": 2}
    ranks(1)(train, values | {"data": data["images"], "output_dir": folder})
    return folder


@pytest.fixture
def run(ranks, data, tmp_path, request):
    def run(name, size=1, config="zero1", method="mocov3", changes=None, **values):
        base = SMALL | METHODS[method] | {"method": method, "precision": "fp32"}
        base["data"] = data["pairs" if method == "semcl" else "images"]
        base["ds_config"] = write_config(tmp_path, config, **(changes or {}))
        if method == "seed":
            base["distill"] = str(request.getfixturevalue("teacher"))
        ranks(size)(train, base | {"output_dir": tmp_path / name} | values)
        return Result.read(tmp_path / name)

    return run


@pytest.mark.parametrize("sizes", [[108], [100, 7, 1]])
def test_keys_and_losses_agree_on_any_ranks_and_workers(run, tmp_path, sizes):
    values = {"data": write_images(tmp_path / "data", sizes), "log_keys": True, "batch_size": 32}
    alone = run("alone", 1, "zero0", workers=0, **values)
    spread = run("spread", 2, "zero2", workers=2, **values)
    assert spread.column("keys") == alone.column("keys")
    assert_close(spread, alone)
    assert alone.column("epoch") == [1, 1, 1, 2, 2, 2]
    first, second = ({*np.ravel(alone.column("keys")[n : n + 3])} for n in (0, 3))
    assert len(first) == len(second) == 96
    assert first != second


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ("zero0", {"precision": "fp16", "optimizer": "adamw", "lr": 0.05}),
        ("zero1", {"method": "seed", "sync_bn": False}),
        ("zero2", {"precision": "fp16", "batch_size": 6, "grad_accum": 2}),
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


def test_the_range_and_bands_travel_from_the_shards_into_the_export(run, tmp_path):
    (tmp_path / "in").mkdir()
    for n, values in enumerate(np.random.default_rng(0).integers(0, 4000, (12, 20, 20, 5), "u2")):
        tifffile.imwrite(tmp_path / f"in/{n}.tif", values, planarconfig="contig")
    shards = outrigger.shard(tmp_path / "in", tmp_path / "shards", bands=(5, 1, 2), range=(9, 3000))
    run("run", data=shards.path, iters=1, arch="test_resnet")
    assert outrigger.main(["export", tmp_path / "run", tmp_path / "export"]) == 0
    assert "bands 5 1 2; range 9 to 3000" in (tmp_path / "export/README.md").read_text()
    again = outrigger.shard(tmp_path / "in", tmp_path / "again", range_from=tmp_path / "export")
    assert again.scaling == {"bands": [5, 1, 2], "range": [[9, 3000]] * 3, "nodata": None}
    drawn = ["visualize", tmp_path / "export", tmp_path / "in/0.tif", "--pca", "--cropsize", 64]
    assert outrigger.main([*drawn, "--output-dir", tmp_path]) == 0


@pytest.mark.parametrize("stage", [2, 3])
def test_a_file_in_the_style_of_transformers_guide_trains_as_our_own_does(run, tmp_path, stage):
    offload, auto = {"device": "cpu", "pin_memory": True}, dict.fromkeys
    zero = {"stage": stage, "offload_optimizer": offload, "overlap_comm": True}
    if stage == 2:
        zero |= {
            "reduce_bucket_size": 2e6,
            "allgather_bucket_size": 2e6,
            "round_robin_gradients": True,
        }
    else:
        zero |= {"offload_param": offload, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9}
        zero |= auto(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
        zero |= {"stage3_param_persistence_threshold": "auto"}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    config = {
        **auto(("fp16", "bf16"), {"enabled": "auto"}),
        "optimizer": {"type": "AdamW", "params": auto(("lr", "betas", "eps"), "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "zero_optimization": zero,
        **auto(("train_batch_size", "gradient_clipping", "gradient_accumulation_steps"), "auto"),
    }
    (file := tmp_path / "theirs.json").write_text(json.dumps(config))
    values = {"lr": 0.01, "iters": 3, "batch_size": 6, "grad_accum": 2}
    theirs, ours = (
        run("theirs", 2, ds_config=str(file), **values),
        run("ours", optimizer="adamw", **values),
    )
    assert_close(theirs, ours)
    assert (
        "its file: taken: optimizer adamw; overridden"
        in (tmp_path / "theirs/train.log").read_text()
    )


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
    with pytest.raises(UserError, match="scored with --val-data"):
        outrigger.load(best, best=True)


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


@pytest.mark.parametrize("arch", ["small_resnet", "small_vit"])
@pytest.mark.parametrize("config", STAGES)
def test_activation_checkpointing_changes_neither_update_nor_statistics(run, config, arch):
    plain = run("plain", 2, config, arch=arch, iters=2)
    saving = run("saving", 2, config, arch=arch, iters=2, activation_checkpointing=True)
    torch.testing.assert_close(saving.tensors(), plain.tensors(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("config", STAGES)
def test_stop_grad_conv1_really_freezes(run, config):
    values = {"method": "semcl", "iters": 2, "precision": "bf16", "stop_grad_conv1": True}
    start = run("start", 1, lr=0, **values | {"iters": 1, "precision": "fp32"}).tensors()
    end = run("end", 2, config, **values).tensors()
    assert torch.equal(end["student.encoder.conv1.weight"], start["student.encoder.conv1.weight"])
    assert not torch.equal(end["student.encoder.bn1.bias"], start["student.encoder.bn1.bias"])


@pytest.mark.parametrize("config", STAGES)
def test_the_knn_score_leaves_the_training_alone(run, data, tmp_path, config):
    values = {"iters": 3, "arch": "small_vit" if config == "zero3" else "small_resnet"}
    watched = run("watched", 2, config, val_data=data["images"], eval_every=2, **values)
    assert_identical(watched, run("plain", 2, config, **values))
    lines = (tmp_path / "watched/knn.jsonl").read_text().splitlines()
    scores = [json.loads(line) for line in lines]
    assert [score["step"] for score in scores] == [0, 2, 3]
    assert all(30 < score["top1"] <= 100 for score in scores)


def test_the_folder_holds_the_run_and_its_config_repeats_it(run, ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    first, folder = run("first", 2, "zero2", save_every=1, keep=2), tmp_path / "first"
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-5", "step-6"]
    assert json.loads((folder / "ds_config.json").read_text())["train_batch_size"] == 12
    assert "untested optimizer" in (folder / "train.log").read_text()
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [e.value for e in board.Scalars("train/loss")] == pytest.approx(first.column("loss"))
    assert board.Images("views")[0].height == 2 * 18
    assert first.column("chance_loss")[0] == pytest.approx(4 * math.log(12))

    ranks(2)(train, {"output_dir": tmp_path / "again"}, folder / "config.yaml")
    assert_identical(Result.read(tmp_path / "again"), first)
    assert (tmp_path / "again/curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_log_says_which_defaults_the_optimizer_brought(ranks, data, tmp_path):
    values = SMALL | {"data": data["images"], "moco_mlp_dim": 8, "precision": "fp32"}
    values["optimizer"] = "adamw"
    ranks(1)(train, values | {"output_dir": tmp_path / "new", "stop_after": 1})
    log = (tmp_path / "new/train.log").read_text()
    assert "by adamw's default: --lr 0.00015, --weight-decay 0.1" in log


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
        train(values)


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


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batch_size": 50}, "48 samples, fewer than one effective batch of 50"),
        ({"batch_size": 1}, "BatchNorm would see one sample at a time"),
        ({"arch": "resnet5o"}, "resnet50"),
        ({"arch": "test_resnet.r160_in1k"}, "names weights, but -a only chooses"),
        ({"pretrained": "./absent.pth"}, "absent.pth"),
        ({"val_data": "absent"}, "absent is not a folder"),
    ],
)
def test_a_mistake_is_found_before_the_first_step_and_leaves_no_folder(
    run, tmp_path, values, message
):
    with pytest.raises(UserError, match=message):
        run("run", **values)
    assert not (tmp_path / "run").exists()


def test_a_method_refuses_the_other_kind_of_data(run, data):
    with pytest.raises(UserError, match=r"semcl trains on pairs.*`outrigger shard masks`"):
        run("run", method="semcl", data=data["images"])


@pytest.mark.parametrize("method", ["mocov3", "seed"])
def test_constant_images_raise_the_collapse_warning(run, tmp_path, method):
    def constant(random):
        return np.full((20, 20, 3), (200, 60, 90), np.uint8)

    run("constant", method=method, data=write_images(tmp_path / "d", [24], picture=constant))
    run("varied", method=method)
    assert "WARNING collapse at step 5" in (tmp_path / "constant/train.log").read_text()
    assert "WARNING collapse" not in (tmp_path / "varied/train.log").read_text()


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


def train_on_separate_disks(values, folders):
    from outrigger.runtime.distributed import collectives
    from outrigger.training import run_folder

    run_folder.SHARING_SECONDS = 0.1
    train(values | {"output_dir": folders[collectives.rank()]})


def test_ranks_that_do_not_share_the_run_folder_are_refused(ranks, data, tmp_path):
    values = SMALL | {"data": data["images"]}
    (tmp_path / "b").mkdir()
    with pytest.raises(UserError, match="must be on a file system that they share"):
        ranks(2)(train_on_separate_disks, values, [tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize(
    "arch", ["small_swin", "test_efficientnet", "test_convnext", "torchvision:squeezenet1_1"]
)
def test_other_families_train_under_zero_3_in_half_precision(run, arch):
    values = {"arch": arch, "cropsize": 32, "iters": 1, "warmup_epochs": 0}
    exact = run("exact", 1, "zero0", **values)
    half = run("half", 1, "zero3", precision="bf16", activation_checkpointing=True, **values)
    assert half.column("skipped") == [False]
    assert half.column("loss") == pytest.approx(exact.column("loss"), rel=0.02)
    assert half.tensors().keys() == exact.tensors().keys()


def test_a_time_limit_pauses_the_run_and_the_schedule_is_unchanged(run):
    assert run("limited", time_limit="0.01s").checkpoint.step == 1
    assert_identical(run("limited", resume="auto", time_limit="1d"), run("whole"))
