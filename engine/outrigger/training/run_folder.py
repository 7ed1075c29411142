"""The run folder: who may write to it, where a run resumes, and the files written at the start."""

import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrigger.checkpoint import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folders,
    find_checkpoint,
)
from outrigger.recipes import to_yaml
from outrigger.settings import Settings
from outrigger_data.durable import write_whole
from outrigger_data.errors import UserError

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
KNN = "knn.jsonl"
CONFIG = "config.yaml"
DS_CONFIG = "ds_config.json"
LOG = "train.log"
STOP = "STOP"
_LOCK = ".lock"

SHARING_SECONDS = 70.0
"""NFS may remember for a minute that a folder did not exist."""


@contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Keep other jobs out of the folder, and give the mark that this job leaves in it.

    The system lifts the lock when the process dies.
    """
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise UserError(f"--output-dir {folder} cannot be used: {reason}") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"another job is writing to {folder}") from None
            log.warning("%s cannot be locked; make sure that no other job writes to it", folder)
        try:
            lock.truncate(0)
            print(mark := uuid.uuid4().hex, end="", file=lock, flush=True)
            os.fsync(lock.fileno())
            yield mark
        finally:
            if is_new and not (folder / METRICS).exists():  # a mistake leaves nothing behind
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    folder.rmdir()


def check_shared(folder: Path, mark: str) -> None:
    """Raise unless this rank, which must not be the one that holds the lock, sees its mark."""
    deadline = time.monotonic() + SHARING_SECONDS
    while True:
        with suppress(OSError):
            if (folder / _LOCK).read_text() == mark:
                return
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see rank 0's {folder}. The ranks write each "
                "checkpoint together, so --output-dir must be on a file system that they share"
            )
        time.sleep(0.2)


def starting_point(folder: Path, resume: str | None) -> Checkpoint | None:
    """Return the checkpoint to go on from, or None for a new run."""
    metrics = folder / METRICS
    holds_run = bool(checkpoint_folders(folder)) or (metrics.exists() and metrics.stat().st_size)
    if not holds_run and not metrics.exists():
        for name in (CONFIG, DS_CONFIG):
            if (folder / name).exists():
                raise UserError(
                    f"the run would overwrite {folder / name}; use another --output-dir"
                )
    if resume == "auto":
        if holds_run and not checkpoint_folders(folder):
            log.warning("the run in %s saved no checkpoint, so it starts again", folder)
        return _latest_sound(folder)
    if resume is None:
        if holds_run:
            raise UserError(
                f"{folder} already holds a run; add `--resume auto` to continue it, "
                "or use another --output-dir"
            )
        return None

    path = Path(resume)
    if path.is_file() and path.name != MANIFEST:
        raise UserError(
            f"--resume {path} is a file, and Outrigger's checkpoints are folders. To start from "
            f"the weights in another program's checkpoint, use `--pretrained {path}`"
        )
    checkpoint = find_checkpoint(origin(folder, resume))
    if checkpoint is None:
        raise UserError(f"--resume {path} is neither a checkpoint nor a run folder")
    if holds_run and not is_inside(checkpoint, folder):
        raise UserError(
            f"{folder} already holds a run, and {path} is not part of it; use another --output-dir"
        )
    return checkpoint


def origin(folder: Path, resume: str | None) -> Path:
    """Return the folder that holds the starting point, as this rank reaches it."""
    path = folder if resume in (None, "auto") else Path(str(resume))
    return path.parent if path.is_file() else path


def is_inside(checkpoint: Checkpoint, folder: Path) -> bool:
    return checkpoint.path.parent.resolve() == (folder / "checkpoints").resolve()


def _latest_sound(folder: Path) -> Checkpoint | None:
    paths = checkpoint_folders(folder)
    for path in reversed(paths):
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
            return checkpoint
        except DamagedCheckpoint as error:
            log.warning("passing over %s: %s", path.name, error)
    if paths:
        raise UserError(
            f"every checkpoint in {folder} is damaged; restore one, or use another --output-dir"
        )
    return None


def begin(settings: Settings, ds_config: dict[str, Any], checkpoint: Checkpoint | None) -> None:
    """Make the folder say what is true at the first step, and nothing of any later one."""
    folder, step = settings.output_dir, checkpoint.step if checkpoint else 0
    # A checkpoint that lies in a run brings that run's history with it.
    around = checkpoint.path.absolute().parent if checkpoint else None
    history = around.parent if around and around.name == "checkpoints" else None
    for name in (METRICS, KNN):
        lines = b"".join(_lines_up_to(step, history and history / name))
        if lines or name == METRICS:
            write_whole(folder / name, lines)
        else:
            (folder / name).unlink(missing_ok=True)
    write_whole(folder / CONFIG, to_yaml(settings).encode())
    write_whole(folder / DS_CONFIG, (json.dumps(ds_config, indent=2) + "\n").encode())

    for partial in (folder / "checkpoints").glob(".step-*.partial"):
        discard(partial)
    for later in checkpoint_folders(folder):
        if int(later.name.removeprefix("step-")) > step:
            # Not deleted, but no longer this run's: it would outrank the checkpoints to come.
            kept = later.rename(later.with_name(f"{later.name}.superseded-{int(time.time())}"))
            log.warning("%s is later than step %d, and is kept as %s", later.name, step, kept.name)


def _lines_up_to(step: int, metrics: Path | None) -> Iterator[bytes]:
    if metrics and metrics.is_file():
        with metrics.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a kill can tear the last line
                    if json.loads(line)["step"] <= step:
                        yield line.rstrip() + b"\n"


def discard(folder: Path) -> None:
    """Delete a checkpoint. Failing to is no reason to stop a run."""
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            shutil.rmtree(folder.rename(folder.with_name(f".step-old-{uuid.uuid4().hex}.partial")))
    except OSError as error:
        log.warning("%s could not be deleted: %s", folder, error)
