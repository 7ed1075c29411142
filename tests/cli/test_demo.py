"""`outrigger demo`. Its ranks are real, but forked: `test_launch.py` has the real launchers."""

import json
import re
import sys

import timm
import torch

import outrigger
from support.harness import Result
from support.jobs import in_fresh_process, on_hosts


def run(words):
    sys.exit(outrigger.main(words))


def test_the_demo_learns_predicts_and_its_export_loads_in_plain_timm(tmp_path, monkeypatch, capsys):
    def launch(arguments, ranks):
        assert arguments[:2] == ["-m", "outrigger"]
        in_fresh_process(tmp_path, on_hosts(ranks), run, arguments[2:], seconds=400)
        return 0

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr("outrigger.runtime.launch.launcher.launch", launch)
    assert outrigger.main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "images are generated" in output
    before, after = re.search(r"([\d.]+)% before training, ([\d.]+)% after", output).groups()
    assert float(after) > float(before) + 10
    assert float(re.search(r"([\d.]+)% of .*val.csv is right", output)[1]) > float(before) + 10
    given = json.loads((tmp_path / "runs/demo/run/ds_config.json").read_text())
    assert given["zero_optimization"]["stage"] == 2
    assert given["train_batch_size"] == 2 * given["train_micro_batch_size_per_gpu"]
    exported = timm.create_model(f"local-dir:{tmp_path}/runs/demo/export", pretrained=True)
    trained = Result.read(tmp_path / "runs/demo/run").tensors()
    for name, tensor in exported.state_dict().items():
        assert torch.equal(tensor, trained[f"student.encoder.{name}"])
