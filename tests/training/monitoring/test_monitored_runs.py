"""The kNN monitor and the collapse warning, in whole runs."""

import json

import numpy as np
import pytest

from support.harness import STAGES
from support.sample_data import write_images
from support.small_runs import assert_identical


@pytest.mark.parametrize("config", STAGES)
def test_the_knn_score_leaves_the_training_alone(run, data, tmp_path, config):
    values = {"iters": 3, "arch": "small_vit" if config == "zero3" else "short_resnet"}
    watched = run("watched", 2, config, val_data=data["images"], eval_every=2, **values)
    assert_identical(watched, run("plain", 2, config, **values))
    lines = (tmp_path / "watched/knn.jsonl").read_text().splitlines()
    scores = [json.loads(line) for line in lines]
    assert [score["step"] for score in scores] == [0, 2, 3]
    assert all(30 < score["top1"] <= 100 for score in scores)


@pytest.mark.parametrize("method", ["mocov3", "seed"])
def test_constant_images_raise_the_collapse_warning(run, tmp_path, method):
    def constant(random):
        return np.full((20, 20, 3), (200, 60, 90), np.uint8)

    run("constant", method=method, data=write_images(tmp_path / "d", [24], picture=constant))
    run("varied", method=method)
    assert "WARNING collapse at step 5" in (tmp_path / "constant/train.log").read_text()
    assert "WARNING collapse" not in (tmp_path / "varied/train.log").read_text()
