"""The tuner's trials: real ones, ones that fail, and a search that stops and goes on."""

import json
import math
import shlex
import time

import psutil
import pytest
import torch

import outrigger
from outrigger.runtime.zero.config.reading import ConfigRefused
from outrigger.tuning import search_folder
from outrigger.tuning.search import Result
from outrigger.tuning.search_space import Candidate
from outrigger.tuning.trial_processes import DS_CONFIG, OutOfTime, supervise
from outrigger_data.errors import UserError
from support.jobs import session_members
from support.sample_data import write_images

TINY = "-a test_resnet --cropsize 32 -b 32 --moco-dim 8 --moco-mlp-dim 16 --precision fp32"
CANDIDATE = Candidate(0, False, 8, False, 0, False)


@pytest.fixture
def tune(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")

    def tune(flags=""):
        code = outrigger.main(["tune", *shlex.split(f"{TINY} --json --output t.json {flags}")])
        output, text = capsys.readouterr()
        return json.loads(output) | {"code": code, "text": " ".join(text.split())}

    return tune


PLUGIN = """
from torch import nn
from outrigger.plugin import register_encoder

@register_encoder("tuned_net")
def tuned_net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


def test_a_real_trial_reports_speed_memory_and_the_loader(tune, tmp_path, monkeypatch):
    monkeypatch.setattr("outrigger.plugin_loading._known", [])  # or later commands would inherit it
    write_images(tmp_path / "my data", [70])
    (tmp_path / "tuned_net.py").write_text(PLUGIN)
    children = set(psutil.Process().children(recursive=True))
    answer = tune("--plugin tuned_net.py -a tuned_net --data 'my data' --ranks 2 --max-trials 1")
    assert answer["code"] == 0, answer["text"]
    assert set(psutil.Process().children(recursive=True)) <= children
    (trial,) = answer["trials"]
    assert trial == answer["best"]
    assert trial["predicted_memory"] == pytest.approx(trial["memory"], rel=0.25)

    lines = (tmp_path / "t.tuning/trial-1/metrics.jsonl").read_text().splitlines()
    speeds = [json.loads(line)["images_per_second"] for line in lines]
    assert min(speeds) < trial["images_per_second"] < 2 * max(speeds)
    assert answer["loader"]["workers_needed"] >= 1
    assert f"The {answer['loader']['limit']} is the limit" in answer["text"]
    assert (tmp_path / "t.tuning/speed_and_memory.png").read_bytes().startswith(b"\x89PNG")
    assert "--plugin tuned_net.py -a tuned_net --data 'my data'" in answer["command"]
    assert not list(tmp_path.glob("**/checkpoints"))


def fail_in_a_trial(folder, error):
    from outrigger.cli import trial
    from outrigger.tuning import trial_steps

    def fail(*_):
        raise error

    (folder / DS_CONFIG).write_text("{}")
    flags = [*TINY.split(), "--data", "none", "--output-dir", "none"]
    request = {"flags": flags, "generated": True, "checkpointing": False, "on_gpu": False}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(trial_steps, "measure", fail)
        trial.as_rank(folder, request)


def supervised(folder, script, patience=60.0, deadline=math.inf):
    """The script has a child that ignores SIGTERM, as a loader's worker does."""
    start = "echo $$ > \"$0/leader\"; (trap '' TERM; exec sleep 600) &"
    try:
        command = ["sh", "-c", f"{start} {script}", str(folder)]
        return supervise(command, folder, CANDIDATE, patience, deadline)
    finally:
        assert session_members(int((folder / "leader").read_text())) == []


def test_a_ranks_own_failures_reach_the_tuner(ranks, tmp_path):
    ranks(1)(fail_in_a_trial, tmp_path, torch.OutOfMemoryError())
    assert supervised(tmp_path, "exit 1") == Result(CANDIDATE, "out of memory", "on rank 0")
    ranks(1)(fail_in_a_trial, tmp_path, ConfigRefused("DeepSpeed refuses it"))
    assert supervised(tmp_path, "exit 1").failure == "crashed"
    ranks(1)(fail_in_a_trial, tmp_path, ZeroDivisionError("no progress, ended by SIGKILL"))
    crashed = supervised(tmp_path, "exit 1")
    assert (crashed.failure, crashed.reason.split(":")[0]) == ("crashed", "ZeroDivisionError")
    ranks(1)(fail_in_a_trial, tmp_path, UserError("no such shards"))
    with pytest.raises(UserError, match="no such shards"):  # no other config would do better
        supervised(tmp_path, "exit 1")


@pytest.mark.parametrize(
    ("script", "failure", "reason"),
    [
        ("echo no progress, ended by SIGKILL; exit 3", "crashed", "exit code 3"),
        ("exit 247", "out of memory", "killed a rank"),
        ("exit 137", "out of memory", "killed a rank"),
        ("sleep 600", "timed out", "no step in 1 s"),
    ],
)
def test_a_failure_is_a_result_and_leaves_no_process(tmp_path, script, failure, reason):
    result = supervised(tmp_path, script, patience=1 if failure == "timed out" else 60)
    assert result.failure == failure
    assert reason in result.reason


def test_the_time_budget_ends_a_trial_that_is_under_way(tmp_path):
    with pytest.raises(OutOfTime):
        supervised(tmp_path, "sleep 600", deadline=time.monotonic() + 0.5)


@pytest.fixture
def tried(monkeypatch):
    """Trials are made up: stage 2 is the fastest, and stage 0 the largest. `ends` cuts in."""

    class Tried(list):
        ends = None

    def made_up(command, folder, candidate, *_):
        if tried.ends and len(tried) == 2:
            raise tried.ends
        tried.append(candidate)
        speed = (100 + 20 * (candidate.stage == 2)) * candidate.micro_batch
        peak = 1_050_000_000 + 10**9 * (candidate.stage == 0)
        return Result(candidate, None, "", speed, 0.01, 9, peak, 600.0, workers=1, cores=8)

    tried = Tried()
    monkeypatch.setattr(search_folder, "supervise", made_up)
    monkeypatch.setattr("outrigger.tuning.plot.draw_trials", lambda *_: None)
    return tried


def test_a_search_that_was_cut_short_goes_on_and_says_why_each_loser_lost(tune, tried, tmp_path):
    assert "--max-trials ended the search" in tune("--memory 1.5GB --max-trials 1")["text"]
    tried.ends = OutOfTime
    assert "--time-budget ended the search" in tune("--memory 1.5GB")["text"]
    tried.ends = KeyboardInterrupt
    assert tune("--memory 1.5GB")["code"] == 130
    tried.ends = None
    answer = tune("--memory 1.5GB")
    assert len(tried) == len(set(tried)) == len(answer["trials"]) > 3

    verdicts = [trial["verdict"] for trial in answer["trials"]]
    assert verdicts[:3] == ["chosen", "within noise, and less simple", "17% slower"]
    assert verdicts[-1].startswith("over the budget by 6")
    assert json.loads((tmp_path / "t.json").read_text())["zero_optimization"]["stage"] == 2
    # 3,840 images/s, with a fifth to spare, at 600 a worker.
    assert "The loader is the limit" in answer["text"]
    assert "-j 8 " in answer["command"]


def test_trials_of_other_flags_are_not_reused_and_a_damaged_record_is_named(tune, tried, tmp_path):
    tune("--max-trials 1")
    (record,) = (tmp_path / "t.tuning").glob("trials-*.json")
    tune("--max-trials 1 --epochs 3 --memory 5GB")
    assert len(tried) == 1
    tune("--max-trials 1 --cropsize 48")
    assert len(tried) == 2
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    assert "has version 2" in tune()["text"]
    record.write_text("{")
    assert "is damaged; delete it" in tune()["text"]


def test_under_an_impossible_budget_nothing_is_tried_and_an_earlier_file_stays(
    tune, tried, tmp_path
):
    (tmp_path / "t.json").write_text("earlier")
    answer = tune("--memory 300MB")
    assert (answer["code"], answer["best"], tried) == (1, None, [])
    assert "nothing fits in 300 MB" in answer["text"]
    assert (tmp_path / "t.json").read_text() == "earlier"
