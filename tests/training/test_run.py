"""A whole run from shards on real ranks: what it trains on, what it writes, what it refuses."""

import json
import math

import numpy as np
import pytest
import tifffile

import outrigger
from outrigger_data.errors import UserError
from support.harness import Result
from support.sample_data import write_images
from support.small_runs import SMALL, assert_close, assert_identical, train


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


def test_the_range_and_bands_travel_from_the_shards_into_the_export(run, tmp_path):
    (tmp_path / "in").mkdir()
    for n, values in enumerate(np.random.default_rng(0).integers(0, 4000, (12, 20, 20, 5), "u2")):
        tifffile.imwrite(tmp_path / f"in/{n}.tif", values, planarconfig="contig")
    shards = outrigger.shard(tmp_path / "in", tmp_path / "shards", bands=(5, 1, 2), range=(9, 3000))
    run("run", data=shards.path, iters=1, arch="test_resnet")
    assert outrigger.main(["export", tmp_path / "run", tmp_path / "export"]) == 0
    assert "| 5 | red | 9.0 | 3000.0 |" in (tmp_path / "export/README.md").read_text()
    again = outrigger.shard(tmp_path / "in", tmp_path / "again", range_from=tmp_path / "export")
    assert again.scaling == {"bands": [5, 1, 2], "range": [[9, 3000]] * 3, "nodata": None}
    drawn = ["visualize", tmp_path / "export", tmp_path / "in/0.tif", "--pca", "--cropsize", 64]
    assert outrigger.main([*drawn, "--output-dir", tmp_path]) == 0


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
