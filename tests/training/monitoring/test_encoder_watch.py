"""The alarm, the verdict and `--best`, in sound runs and those that ruin pretrained weights."""

import json
import math
import re
from unittest import mock

import numpy as np
import pytest
import torch

import outrigger
from outrigger.data.views import View
from outrigger.evaluation.view_matching import share_matched
from outrigger.training.monitoring.judging import VIEWS, Score, judge
from outrigger_data.errors import UserError
from support import small_runs
from support.harness import Result
from support.sample_data import write_images
from support.small_runs import SMALL, assert_identical


def train(values):
    """The tiny encoder has learnt nothing, and so pairs views only while they keep their colour."""
    plain = View(values["cropsize"], (0.4, 1))
    with mock.patch("outrigger.evaluation.view_matching.View", return_value=plain):
        small_runs.train(values)


def one_colour(random):
    return (random.integers(9, 247, 3) + random.integers(-9, 9, (24, 24, 1))).astype(np.uint8)


@pytest.fixture(scope="module")
def values(ranks, tmp_path_factory):
    small_runs.register_models()  # for the exports, which this process makes
    folder = tmp_path_factory.mktemp("watch")
    data = write_images(folder / "data", [36], picture=one_colour)
    values = SMALL | {"arch": "small_resnet", "data": data, "precision": "fp32", "moco_mlp_dim": 32}
    ranks(1)(train, values | {"output_dir": folder / "first", "iters": 1})
    return values | {"pretrained": str(folder / "first"), "iters": 12}


def verdicts(folder):
    return [json.loads(line) for line in (folder / "verdicts.jsonl").read_text().splitlines()]


def test_view_matching_is_the_share_of_views_nearest_their_partner():
    features = torch.eye(8)[:, None].repeat(1, 2, 1) + 5  # what all images share is no likeness
    assert share_matched(features) == 100
    features[[0, 1], 1] = features[[1, 0], 1]
    assert share_matched(features) == 75
    assert share_matched(torch.ones(8, 2, 4)) == 12.5
    assert math.isnan(share_matched(features / 0))


@pytest.mark.parametrize(
    ("scores", "fell_at", "collapse", "verdict"),
    [
        ({"top1": (52, 50.5)}, None, None, "no harm seen"),
        ({"top1": (52, 47)}, None, None, "worse"),
        ({"top1": (52, math.nan)}, None, None, "worse"),
        ({"miou": (35.6, 34)}, None, None, "no harm seen"),
        ({"miou": (35.6, 19.5)}, None, None, "worse"),
        ({VIEWS: (60, 52)}, None, None, "no harm seen"),
        ({VIEWS: (60, 90)}, None, None, "no harm seen"),
        ({VIEWS: (60, 20)}, 5, None, "worse"),
        ({VIEWS: (60, 70)}, 5, None, "relearnt"),
        ({VIEWS: (60, 20), "top1": (52, 52)}, 5, None, "worse"),
        ({VIEWS: (60, 40), "top1": (52, 70)}, 5, None, "better"),
        ({}, None, "one point", "collapsed"),
    ],
)
def test_a_verdict_ignores_noise_and_prefers_labels(scores, fell_at, collapse, verdict):
    scored = {m: Score(m, *pair, 256 if m == VIEWS else 2000) for m, pair in scores.items()}
    assert judge(scored, fell_at, collapse)[0] == verdict


def test_a_ruinous_run_is_told_early_and_its_exports_say_so(ranks, values, tmp_path, caplog):
    run = tmp_path / "run"
    ruinous = values | {"output_dir": run, "lr": 0.14, "scale_lr": False, "resume": "auto"}
    ruinous["iters"] = 20
    ranks(1)(train, ruinous | {"stop_after": 2})
    ranks(2)(
        train, {k: v for k, v in ruinous.items() if k != "pretrained"} | {"ds_config": "zero3"}
    )
    log = (run / "train.log").read_text()
    assert log.count("the encoder is worse at step") == 1
    assert re.search("worse at step (5|10) than at its start: view matching went from", log)
    assert "verdict: worse at step 20" in log
    first = outrigger.export(run, tmp_path / "first")
    assert "worse at step 20" in caplog.text
    again = outrigger.export(first, tmp_path / "again")
    assert "| Verdict | worse at step 20: view matching" in (again / "README.md").read_text()


def train_unwatched(values):
    with mock.patch("outrigger.training.monitoring.encoder_watch.FEWEST_IMAGES", math.inf):
        train(values)


def test_a_sound_run_gets_no_alarm_and_the_watch_changes_nothing(ranks, values, tmp_path):
    ranks(2)(train, values | {"output_dir": tmp_path / "two", "ds_config": "zero3"})
    ranks(2)(train_unwatched, values | {"output_dir": tmp_path / "not", "ds_config": "zero3"})
    assert_identical(Result.read(tmp_path / "two"), Result.read(tmp_path / "not"))
    ranks(1)(train, values | {"output_dir": tmp_path / "one", "stop_after": 1})
    lines = verdicts(tmp_path / "two")
    assert [line["step"] for line in lines] == [0, 4, 5, 10, 12]
    assert lines[0][VIEWS] == verdicts(tmp_path / "one")[0][VIEWS] > 10
    log = (tmp_path / "two/train.log").read_text()
    assert "verdict: no harm seen at step 12" in log and "is worse" not in log


def train_with_scores(values, scores):
    target = "outrigger.training.monitoring.encoder_watch.KnnMonitor.score"
    with mock.patch(target, side_effect=scores):
        train(values)


def test_best_is_never_worse_than_the_start(ranks, values, tmp_path):
    run = tmp_path / "run"
    scored = values | {"output_dir": run, "val_data": values["data"], "iters": 3, "eval_every": 1}
    ranks(1)(train_with_scores, scored | {"stop_after": 2}, [60, 30, 50])
    assert "worse at step 1 than at its start: kNN top-1 went from 60.0% to 30.0%" in (
        (run / "train.log").read_text()
    )
    with pytest.raises(UserError, match=r"starting weights, which scored 60\.0% against 50\.0%"):
        outrigger.load(run, best=True)
    # As the first releases wrote them.
    best = json.loads((run / "best.json").read_text())
    del best["start"]
    (run / "best.json").write_text(json.dumps(best))
    (run / "verdicts.jsonl").unlink()
    with pytest.raises(UserError, match=r"starting weights, which scored 60\.0%"):
        outrigger.load(run, best=True)
    ranks(1)(train_with_scores, scored | {"resume": "auto"}, [99])
    assert verdicts(run)[-1]["verdict"] == "better"
    card = outrigger.export(run, tmp_path / "best", best=True) / "README.md"
    assert "checkpoint of step 3" in card.read_text()
