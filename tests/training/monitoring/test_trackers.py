"""W&B offline, and MLflow in a folder."""

import json
import os
import threading
from unittest import mock

import pytest

from outrigger.training.monitoring import trackers
from outrigger.training.recipes import resolve
from support.harness import Result
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, train


def train_offline(values, environment):
    with mock.patch.dict(os.environ, environment):
        train(values)


def wandb_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, start = file.read_bytes()[7:], 0  # LevelDB's log: a header, and then framed records
    assert len(data) < 32_000  # or they would span blocks
    while start < len(data):
        size = int.from_bytes(data[start + 4 : start + 6], "little")
        record = Record.FromString(data[start + 7 : (start := start + 7 + size)])
        if items := record.history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_both_get_the_numbers_of_metrics_jsonl_in_one_run_across_a_resume(
    ranks, tmp_path, monkeypatch
):
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    environment |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    values = SMALL | METHODS["mocov3"] | {"data": write_images(tmp_path / "data", [24]), "iters": 4}
    values |= {"output_dir": (run := tmp_path / "run"), "report_to": ["wandb", "mlflow"]}
    values |= {"precision": "fp32", "resume": "auto"}
    ranks(2)(train_offline, values | {"stop_after": 2}, environment)
    ranks(2)(train_offline, values, environment)
    metrics, ids = Result.read(run).metrics, json.loads((run / "trackers.json").read_text())

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{ids['wandb']}.wandb"}
    for logged, line in zip(
        (x for file in files for x in wandb_history(file)), metrics, strict=True
    ):
        assert all(logged[name] == value for name, value in line.items() if value is not None)

    for name, value in (environment | {"MLFLOW_ALLOW_FILE_STORE": "true"}).items():
        monkeypatch.setenv(name, value)
    from mlflow import MlflowClient

    client = MlflowClient(environment["MLFLOW_TRACKING_URI"])
    (tracked,) = client.search_runs([client.get_experiment_by_name("outrigger").experiment_id])
    losses = client.get_metric_history(ids["mlflow"], "loss")
    assert [(one.step, one.value) for one in losses] == [(x["step"], x["loss"]) for x in metrics]
    assert (tracked.data.params["arch"], tracked.info.status) == (SMALL["arch"], "FINISHED")


def test_mlflow_needs_no_setting_up_and_neither_gets_the_path_of_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"data": ["https://host/hunter2/0.tar", "pipe:curl host/hunter2.tar"]}
    settings = resolve(values | {"output_dir": "run", "resume": "s3://host/hunter2"})
    with (
        mock.patch.dict(os.environ, MLFLOW_DISABLE_TELEMETRY="true"),
        mock.patch("wandb.init") as init,
    ):
        service = trackers.Mlflow(settings, None)
        params = service._client.get_run(service.run_id).data.params
        trackers.Wandb(settings, None)
    config = init.return_value.config.update.call_args.args[0]
    assert config["data"] == ["https://host/...", "pipe:..."]
    assert params["data"] == str(config["data"]) and "hunter2" not in f"{params} {config}"


@pytest.mark.parametrize("fault", ["starting", "sending", "hanging"])
def test_a_tracker_that_fails_costs_one_warning_and_no_line(tmp_path, monkeypatch, caplog, fault):
    got, faults, failed, end = [], [1, 1], threading.Event(), threading.Event()

    class Flaky:
        run_id = "id"

        def __init__(self, *_):
            self.fail("starting")

        def fail(self, when):
            if fault == when and faults and faults.pop():
                raise ConnectionError("https://me:s3cret@host is down")
            if fault == when or fault == "hanging":
                failed.set()
            end.wait(10 * (fault == "hanging"))

        def send(self, lines):
            self.fail("sending")
            got.extend(lines)

        def finish(self, _):
            pass

    monkeypatch.setitem(trackers.SERVICES, "wandb", Flaky)
    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.1 if fault == "hanging" else 10)
    with trackers.Tracker("wandb", resolve({"data": "d", "output_dir": tmp_path})) as tracker:
        for step in range(60):
            tracker.add({"step": step, "loss": None, "keys": ["a"]})
        assert failed.wait(10)
    assert got == ([] if fault == "hanging" else [{"step": step} for step in range(60)])
    assert len(caplog.records) == 1 and "s3cret" not in caplog.text
    end.set()
