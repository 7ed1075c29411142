"""The Python API, as a notebook uses it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import outrigger
from outrigger.settings.shipped_files import shipped_recipes
from outrigger.training.recipes import read_recipe
from support.sample_data import write_images

TINY = {"arch": "test_resnet", "cropsize": 32, "batch_size": 12, "moco_dim": 8, "moco_mlp_dim": 16}
TINY |= {"precision": "fp32", "workers": 0, "warmup_epochs": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("api") / "data", [24])


@pytest.fixture(scope="module")
def run(data):
    values = {"epochs": np.int64(1), "val_data": data, "jitter": (0.1, 0.1, 0.1, 0.0), "wd": 0}
    with ThreadPoolExecutor(1) as thread:
        folder = data.with_name("run")
        return thread.submit(
            outrigger.train, data=[data], output_dir=folder, ranks=2, **TINY, **values
        ).result()


def test_a_run_has_its_metrics_and_is_a_model_for_every_other_function(run, data, tmp_path):
    assert [line["step"] for line in run.metrics] == [1, 2] and run.config["weight_decay"] == 0
    assert "2 on " in (run.path / "train.log").read_text()
    encoder, embedded = outrigger.load(run), outrigger.embed(run, data, workers=0)
    assert not encoder.training and encoder(torch.zeros(2, 3, 32, 32)).shape == (2, 96)
    assert embedded["features"].shape == (24, 96) and embedded["about"]["arch"] == "test_resnet"
    score = outrigger.evaluate(run, data, [data], workers=0)
    assert score["top1"] == run.scores[-1]["top1"] < run.scores[0]["top1"]
    with pytest.raises(outrigger.UserError, match="beats its starting weights"):
        outrigger.evaluate(run, data, [data], best=True, workers=0)
    assert outrigger.export(run, tmp_path / "a.d") == tmp_path / "a.d"
    assert outrigger.main(["inspect", data, "-j", 0]) == 0


def test_a_mistake_that_a_rank_finds_is_raised_with_its_words(run):
    with pytest.raises(
        outrigger.UserError, match=r": epochs was 1 and is now 2.*`allow_change='epochs'`"
    ):
        outrigger.train(**run.config | {"epochs": 2, "resume": "auto"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: outrigger.train(data="d", output_dir="o", epoch=1), "did you mean epochs?"),
        (lambda: outrigger.train(data="d", output_dir="o", lr=-1), "^lr is -1"),
        (lambda: outrigger.train(data="d", output_dir="o", ranks=0), "ranks is 0"),
        (
            lambda: outrigger.train(data="d", output_dir="o", ranks=3, batch_size=4),
            "^batch_size=4 does not divide",
        ),
        (lambda: outrigger.train(config="mocov3"), "the shipped recipes are dinov2_continue"),
        (lambda: outrigger.train("d"), "outrigger.train: too many positional arguments"),
        (lambda: outrigger.shard("a", "b", tiles=2), "argument 'tiles'; did you mean tile?"),
        (
            lambda: outrigger.shard("a", "b", compact=True),
            "compact belongs to kind='masks', not 'folder'",
        ),
        (lambda: outrigger.export("a", "b", format="tf"), "'timm', 'torchvision'"),
        (lambda: outrigger.evaluate("a", "b", "c", protocol="grid"), "kind='linear' or 'dense'"),
        (lambda: outrigger.evaluate("a", "b", "c", kind="kNN"), "one of knn, linear, dense"),
        (lambda: outrigger.evaluate("a", "b"), "missing a required argument: 'val_data'"),
        (lambda: outrigger.shard(None, "b"), "source is None"),
        (lambda: outrigger.shard("a", "b", kind="tsv", keep_empty=True), "^keep_empty .*e=SIZE$"),
        (lambda: outrigger.load("a.pth", device="abacus"), "device 'abacus' cannot be used"),
        (lambda: outrigger.embed(torch.nn.Identity(), "d"), "that outrigger.load returned"),
        (lambda: outrigger.load("a.pth"), "a.pth does not exist"),
    ],
)
def test_a_mistake_is_an_exception_before_anything_starts(call, message, monkeypatch):
    monkeypatch.setattr("outrigger.runtime.launch.launcher.launch", None)
    with pytest.raises(outrigger.UserError, match=message):
        call()


def test_runs_are_compared_by_what_differs(run, tmp_path, capsys):
    (other := tmp_path / "$[b]").mkdir()
    (other / "config.yaml").write_text(
        (run.path / "config.yaml").read_text().replace("lr: 0.6", "lr: 0.3")
    )
    (other / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n{"step": 2, "loss": null}\n{"st')
    command = ["compare", run, other, "--output", picture := tmp_path / "c.png"]
    assert outrigger.main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["settings"] == {"lr": [0.6, 0.3]} and found["results"]["loss"][1] == 2
    assert found["results"]["best_top1"] == [run.scores[-1]["top1"], None]
    assert outrigger.main(command) == 0 and "best top1" in capsys.readouterr().out
    picture.write_bytes(b"precious")
    assert outrigger.main(command) == 1 and picture.read_bytes() == b"precious"


def test_a_shipped_recipe_is_found_by_its_name_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = read_recipe(shipped_recipes()["seed_resnet18"])
    for name in ("seed_resnet18", "launch/recipes/seed_resnet18.yaml"):
        assert read_recipe(tmp_path.relative_to(tmp_path) / name) == expected
    (tmp_path / "seed_resnet18.yaml").write_text("lr: 1")
    assert read_recipe(tmp_path / "seed_resnet18.yaml") == {"lr": 1}


def test_flags_are_checked_and_ranks_started_without_torch():
    code = """
import contextlib, sys, outrigger
from outrigger.runtime.launch import launcher
launcher.launch = lambda *_: 0
flags = ["train", "--data", "d", "--output-dir", "o", "--device", "cpu"]
assert outrigger.main([*flags, "--epoch", "1"]) == outrigger.main([*flags, "--lr", "x"]) == 1
assert {outrigger.main([name, "--x"]) for name in outrigger.cli.main.COMMANDS} == {1}
assert outrigger.main(flags) == 0
for command in outrigger.cli.main.COMMANDS:
    with contextlib.suppress(SystemExit):
        outrigger.main([command, "--help"])
assert all(map(callable, (getattr(outrigger, name) for name in outrigger.__all__)))
assert "torch" not in sys.modules
import outrigger.export.writer
assert callable(outrigger.export)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
