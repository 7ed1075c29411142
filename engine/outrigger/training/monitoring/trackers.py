"""Weights & Biases and MLflow. They run in threads, so that neither can stop or stall training."""

import json
import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from outrigger.runtime.zero.config.reading import at, read_config
from outrigger.settings.definitions import Settings
from outrigger.training.monitoring.log_files import dispensable
from outrigger_data.durable_files import write_whole
from outrigger_data.storage.redaction import without_secrets, without_url_paths

log = logging.getLogger(__name__)

RUN_IDS = "trackers.json"
PROJECT = "outrigger"
CLOSING_SECONDS = 60.0
RETRY_SECONDS = 30.0
MOST_WAITING = 100_000
STEPS_AT_ONCE = 25

Line = dict[str, float]
"""Numbers by name, with `step` among them."""


class Service(Protocol):
    run_id: str

    def send(self, lines: list[Line]) -> None: ...
    def finish(self, failed: bool) -> None: ...


def _shared(settings: Settings) -> dict[str, Any]:
    return without_url_paths(settings.model_dump(mode="json"))


class Wandb:
    def __init__(self, settings: Settings, run_id: str | None) -> None:
        import wandb

        section = at(read_config(settings.ds_config), "wandb") or {}
        self.run_id = run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            id=self.run_id,
            resume="allow",
            project=section.get("project") or os.environ.get("WANDB_PROJECT", PROJECT),
            entity=section.get("team"),
            group=section.get("group"),
            name=os.environ.get("WANDB_NAME", settings.output_dir.name),
            dir=os.environ.get("WANDB_DIR", settings.output_dir),
            # Its metadata would hold the command line, and with it any credentials.
            settings=wandb.Settings(console="off", x_disable_meta=True, login_timeout=10),
        )
        self._run.config.update(_shared(settings), allow_val_change=True)
        # W&B drops a line whose own step is not new, as after a crash. Ours is an axis instead.
        self._run.define_metric("*", step_metric="step")

    def send(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log(line)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class Mlflow:
    def __init__(self, settings: Settings, run_id: str | None) -> None:
        from mlflow import MlflowClient, is_tracking_uri_set
        from mlflow.entities import Param, RunTag

        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # or it refuses a plain folder
        # Its default store is SQLite, which mlflow-skinny cannot open.
        has_store = is_tracking_uri_set() or (find_spec("sqlalchemy") and find_spec("alembic"))
        self._client = client = MlflowClient(None if has_store else "mlruns")
        if run_id is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            run_id = client.create_run(experiment, run_name=settings.output_dir.name).info.run_id
        self.run_id: str = run_id
        client.update_run(run_id, "RUNNING")
        # A parameter cannot be changed, so one that a resume changes becomes a tag.
        had = client.get_run(run_id).data.params
        now = {name: str(value)[:6000] for name, value in _shared(settings).items()}
        new = [Param(name, value) for name, value in now.items() if name not in had]
        tags = [RunTag(f"resumed.{k}", v) for k, v in now.items() if had.get(k, v) != v]
        client.log_batch(run_id, params=new, tags=tags)

    def send(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(k, v, now, x["step"]) for x in lines for k, v in x.items() if k != "step"]
        self._client.log_batch(self.run_id, metrics=metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self.run_id, "FAILED" if failed else "FINISHED")


SERVICES: dict[str, Callable[[Settings, str | None], Service]] = {"wandb": Wandb, "mlflow": Mlflow}
_ids_lock = threading.Lock()


class Tracker:
    """Lines wait in memory while the service fails, and it is tried again."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings = name, settings
        self._lines: queue.Queue[Line | None] = queue.Queue()
        self._closing = threading.Event()
        self._failed = self._has_warned = False
        self._thread = threading.Thread(target=self._serve, name=f"outrigger-{name}", daemon=True)
        self._thread.start()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._failed = kind is not None
        self._lines.put(None)
        self._closing.set()
        self._thread.join(CLOSING_SECONDS / (6 if self._failed else 1))
        if self._thread.is_alive():
            log.warning("%s does not answer, and may lack the last steps", self.name)

    def add(self, values: dict[str, Any]) -> None:
        if self._lines.qsize() < MOST_WAITING:
            self._lines.put({k: v + 0 for k, v in values.items() if isinstance(v, int | float)})

    def _serve(self) -> None:
        service: Service | None = None
        waiting: list[Line | None] = []
        while True:
            is_last_try = self._closing.is_set()
            try:
                service = service or self._start()
                waiting = waiting or [self._lines.get()]
                while len(waiting) < STEPS_AT_ONCE and not self._lines.empty():
                    waiting.append(self._lines.get())
                if lines := [line for line in waiting if line]:
                    service.send(lines)
                if waiting[-1] is None:
                    waiting = [None]
                    return service.finish(self._failed)
                waiting = []
            except Exception as error:  # whatever its library raises
                if not self._has_warned:
                    reason = " ".join(map(without_secrets, str(error).split()))[:300]
                    log.warning(
                        "%s failed (%s); training goes on, and it is tried again", self.name, reason
                    )
                self._has_warned = True
                if is_last_try:
                    return None
                self._closing.wait(RETRY_SECONDS)

    def _start(self) -> Service:
        file = self.settings.output_dir / RUN_IDS
        service = SERVICES[self.name](self.settings, _run_ids(file).get(self.name))
        with _ids_lock, dispensable(file):
            write_whole(file, json.dumps(_run_ids(file) | {self.name: service.run_id}).encode())
        return service


def _run_ids(file: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}
