"""What is copied or passed on holds no credentials, and what is shared no URL's path."""

import json
import logging
import os
from unittest import mock

import torch

import outrigger
from outrigger.runtime.distributed import logs
from outrigger.runtime.zero.config.placement import place
from outrigger.runtime.zero.config.reading import read_config
from outrigger.training import run_folder
from outrigger.training.recipes import resolve
from support.weight_samples import moco_networks, write_run


def files_with_secrets(folder):
    return [
        file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]


def test_a_deepspeed_files_credentials_stay_out_of_the_run_folder(tmp_path):
    config = {"comet": {"api_key": "hunter2", "experiment_key": "e"}, "own": [{"token": "hunter2"}]}
    config["own"].append("https://me:hunter2@host/")
    (file := tmp_path / "ds.json").write_text(json.dumps(config))
    settings = resolve({"data": "d", "output_dir": tmp_path / "run", "ds_config": str(file)})
    run_folder.begin(settings, place(settings, 1, torch.device("cpu")).config, None)
    stored = json.loads((tmp_path / "run/ds_config.json").read_text())
    assert stored["comet"] == {"experiment_key": "e"} and not files_with_secrets(tmp_path / "run")


def test_comet_still_gets_its_key(tmp_path):
    (file := tmp_path / "ds.json").write_text('{"comet": {"enabled": true, "api_key": "hunter2"}}')
    with mock.patch.dict(os.environ):
        assert read_config(str(file)) == {"comet": {"enabled": True}}
        assert os.environ["COMET_API_KEY"] == "hunter2"


def test_an_export_names_no_path_of_a_url(tmp_path):
    sources = {"pretrained": "https://host/hunter2/a.pth", "distill": "https://hf.co/me/net"}
    run = write_run(tmp_path / "run", *moco_networks(), own=["s3://b/hunter2"], **sources)
    card = (outrigger.export(run, tmp_path / "out") / "README.md").read_text()
    assert "pretrained: https://host/...\n" in card and "distill: me/net\n" in card
    assert not files_with_secrets(tmp_path / "out")


def test_a_librarys_words_reach_the_log_without_credentials(tmp_path):
    words = {"msg": "GET https://me:hunter2@host/a?sig=hunter2 failed", "levelno": logging.WARNING}
    with logs.writing_to(tmp_path / "train.log", 0):
        logs._relay.handle(logging.makeLogRecord(words))
    assert (tmp_path / "train.log").read_text().endswith("GET https://host/a failed\n")
