"""The run folder: who may write to it, where a run resumes, and the files written at the start."""

import errno
import fcntl
import json
import logging
import os
import re
import shlex
import shutil
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrigger.checkpoint.best import BEST, KNN, read_best
from outrigger.checkpoint.format import (
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folders,
    find_checkpoint,
)
from outrigger.checkpoint.records import read_records
from outrigger.checkpoint.verdicts import VERDICTS
from outrigger.settings.definitions import Settings
from outrigger.training.monitoring.log_files import dispensable
from outrigger.training.recipes import to_yaml
from outrigger_data.durable_files import write_whole
from outrigger_data.errors import UserError
from outrigger_data.paths import with_home

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
CHANGES = "changes.jsonl"
CONFIG = "config.yaml"
DS_CONFIG = "ds_config.json"
LOG = "train.log"
STOP = "STOP"
LAST_CHECKPOINT = "last_checkpoint"
"""Empty until the first save. It lies outside `checkpoints/`, so that it outlives their loss."""
_LOCK = ".lock"
_SAVE_IN_LOG = re.compile(rb" rank 0 DEBUG (saved|start: resumed from) /")

SHARING_SECONDS = 70.0
"""NFS may remember for a minute that a folder did not exist."""


def check_not_moved(recipe: Path, output_dir: Path) -> None:
    """Raise if `recipe` is a run's own `config.yaml`, and the `output_dir` in it lies elsewhere."""
    file = with_home(recipe).resolve()
    folder = file.parent
    if file.name != CONFIG or not _was_begun(folder):
        return
    if not (output_dir.exists() and output_dir.samefile(folder)):
        raise UserError(
            f"{recipe} names {output_dir} as its run folder, but the run was moved or copied to "
            f"{folder}; to continue it there, give "
            f"`--output-dir {shlex.quote(str(folder))} --resume auto`"
        )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. The system lifts the lock when the process dies."""
    is_new, had_lock = not os.path.lexists(folder), os.path.lexists(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("a")
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        if folder.is_symlink() and not folder.exists():
            reason = f"it is a link to {folder.readlink()}, which is not there; mount its disk"
        raise UserError(f"--output-dir {folder} cannot be used: {reason}") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"another job is writing to {folder}") from None
            log.warning("%s cannot be locked; make sure that no other job writes to it", folder)
        keeps_lock = had_lock
        try:
            yield
            keeps_lock = had_lock or _was_begun(folder)
        finally:
            if not keeps_lock:  # a mistake leaves nothing behind
                with suppress(OSError):
                    (folder / _LOCK).unlink()
                    if is_new:
                        folder.rmdir()


@contextmanager
def marked(folder: Path) -> Iterator[str]:
    """Put a file into the folder for the other ranks to find, and give its name."""
    mark = folder / f".mark-{uuid.uuid4().hex}"
    try:
        mark.touch()
    except OSError as error:
        raise UserError(f"--output-dir {folder} cannot be used: {error.strerror}") from None
    try:
        yield mark.name
    finally:
        mark.unlink(missing_ok=True)


def check_shared(folder: Path, mark: str) -> None:
    """Raise unless this rank sees rank 0's mark."""
    deadline = time.monotonic() + SHARING_SECONDS
    while not os.path.lexists(folder / mark):
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see rank 0's {folder}. The ranks write each "
                "checkpoint together, so --output-dir must be on a file system that they share"
            )
        time.sleep(0.2)


def named_checkpoint(resume: str) -> Checkpoint:
    """Return the checkpoint that `--resume PATH` means."""
    path = with_home(resume)
    if path.is_file() and path.name != MANIFEST:
        raise UserError(
            f"--resume {path} is a file, and Outrigger's checkpoints are folders. To start from "
            "the weights in another program's checkpoint, use "
            f"`--pretrained {shlex.quote(str(path))}`"
        )
    checkpoint = find_checkpoint(path.parent if path.is_file() else path)
    if checkpoint is None:
        raise UserError(f"--resume {path} is neither a checkpoint nor a run folder")
    return checkpoint


def starting_point(folder: Path, resume: str | None, named: Checkpoint | None) -> Checkpoint | None:
    """Return the checkpoint to go on from, or None for a new run. `named` is `--resume PATH`'s."""
    has_checkpoints = bool(checkpoint_folders(folder))
    has_saved = has_checkpoints or _may_have_saved(folder)
    holds_run = has_saved or _has_content(folder / METRICS)
    is_ours = has_saved or _was_begun(folder)
    for file in (folder / CONFIG, folder / DS_CONFIG):
        if file.is_dir() or (file.exists() and not is_ours):
            raise UserError(f"the run would overwrite {file}; move it, or use another --output-dir")
    if named:
        if holds_run and not is_inside(named, folder):
            raise UserError(
                f"{folder} already holds a run, and {resume} is not part of it; "
                "use another --output-dir"
            )
        return named
    if has_saved and not has_checkpoints:
        raise UserError(
            f"the run in {folder} has no checkpoint left; mount the disk that holds its "
            "checkpoints/, or restore them. To start again, use another --output-dir"
        )
    if holds_run and resume is None:
        raise UserError(
            f"{folder} already holds a run; add `--resume auto` to continue it, "
            "or use another --output-dir"
        )
    if holds_run and not has_saved:
        log.warning("the run in %s saved no checkpoint, so it starts again", folder)
    return _latest_sound(folder) if has_checkpoints else None


def _was_begun(folder: Path) -> bool:
    """Whether a run has been here, by any trace that is left of it."""
    return (
        any(os.path.lexists(folder / name) for name in (LAST_CHECKPOINT, METRICS))
        or any(folder.glob(f"checkpoints/step-*/{MANIFEST}"))
        or _may_have_saved(folder)
    )


def _may_have_saved(folder: Path) -> bool:
    if _has_content(folder / LAST_CHECKPOINT):
        return True
    if _has_content(folder / LOG):  # the only record that release 0.1 kept
        with (folder / LOG).open("rb") as lines:
            return any(map(_SAVE_IN_LOG.search, lines))
    return _has_content(folder / METRICS) and not (folder / LAST_CHECKPOINT).exists()


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def note_saved(folder: Path, step: int) -> None:
    with dispensable(folder / LAST_CHECKPOINT):
        write_whole(folder / LAST_CHECKPOINT, f"step-{step}\n".encode() if step else b"")


def is_inside(checkpoint: Checkpoint, folder: Path) -> bool:
    return checkpoint.path.parent.resolve() == (folder / "checkpoints").resolve()


def _latest_sound(folder: Path) -> Checkpoint:
    for path in reversed(checkpoint_folders(folder)):
        try:
            return Checkpoint.open(path)
        except DamagedCheckpoint as error:
            log.warning("passing over %s: %s", path.name, error)
    raise UserError(
        f"every checkpoint in {folder} is damaged; restore one, or use another --output-dir"
    )


def begin(
    settings: Settings,
    ds_config: dict[str, Any],
    checkpoint: Checkpoint | None,
    changes: Sequence[dict[str, Any]] = (),
) -> None:
    """Make the folder say what is true at the first step, and nothing of any later one."""
    folder, step = settings.output_dir, checkpoint.step if checkpoint else 0
    note_saved(folder, step)
    write_whole(folder / CONFIG, to_yaml(settings).encode())
    write_whole(folder / DS_CONFIG, (json.dumps(ds_config, indent=2) + "\n").encode())
    # A checkpoint that lies in a run brings that run's history with it.
    around = checkpoint.path.absolute().parent if checkpoint else None
    history = around.parent if around and around.name == "checkpoints" else None
    for name in (METRICS, KNN, VERDICTS, CHANGES):
        with dispensable(folder / name):
            past = (
                x for x in (read_records(history / name) if history else ()) if x["step"] <= step
            )
            lines = "".join(
                f"{json.dumps(one)}\n" for one in (changes if name == CHANGES else past)
            )
            if lines or name == METRICS:
                write_whole(folder / name, lines.encode())
            else:
                (folder / name).unlink(missing_ok=True)

    if (best := read_best(folder)) and best.step > step:
        (folder / BEST).unlink()
    for partial in (folder / "checkpoints").glob(".step-*.partial"):
        discard(partial)
    for later in checkpoint_folders(folder):
        if int(later.name.removeprefix("step-")) > step:
            # Not deleted, but no longer this run's: it would outrank the checkpoints to come.
            kept = later.rename(later.with_name(f"{later.name}.superseded-{int(time.time())}"))
            log.warning("%s is later than step %d, and is kept as %s", later.name, step, kept.name)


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
