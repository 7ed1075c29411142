"""Publishing a data set atomically, so that no failure costs the one that was there.

A run writes into a hidden folder inside OUT, which is on the same file system even when OUT is a
mount point. Once the new index is in that folder the run counts as done: the rest is renames,
which the next run completes if this one is killed among them.
"""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outrigger_data.durable_files import NO_ROOM, sync_folder
from outrigger_data.errors import UserError
from outrigger_data.shards.index import INDEX, read_index

STAGING = ".outrigger-partial"
_SHARD_FILE = re.compile(r"shard-\d{6,}\.(tar|offsets\.npy)")


def shard_files(number: int) -> tuple[str, str]:
    """Return the names of a shard's tar and of its table."""
    return f"shard-{number:06d}.tar", f"shard-{number:06d}.offsets.npy"


def check_output(out: Path, overwrite: bool) -> None:
    """Refuse a folder in which writing would destroy something unasked."""
    if not out.exists() or _killed_while_publishing(out):
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file; give a folder for the shards")
    try:
        ours = _indexed_files(out)
    except UserError as error:
        raise UserError(f"{error}; choose another folder, or empty this one yourself") from error
    if (out / INDEX).exists() and not overwrite:
        raise UserError(
            f"{out} already holds a data set; choose another folder, or replace it with --overwrite"
        )
    for file in sorted(out.iterdir()):
        if _SHARD_FILE.fullmatch(file.name) and file.name not in ours:
            raise UserError(
                f"{file} belongs to no Outrigger data set, and a new shard could replace it; "
                "move it away, or choose another folder"
            )


@contextmanager
def needing_room(out: Path) -> Iterator[None]:
    """Report a full disk as that of `out`, unless the error names a file of another set."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and Path(error.filename or out).is_relative_to(out):
            raise UserError(
                f"{out} could not be written: {error.strerror}; make room, or choose another disk"
            ) from error
        raise


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Give an empty folder to write a data set in, index last, and then move that set to `out`."""
    check_output(out, overwrite)
    with needing_room(out), _staging(out) as folder:
        yield folder


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    created = not out.exists()
    staging = out / STAGING
    staging.mkdir(parents=True, exist_ok=True)
    with (staging / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {out}; wait for it to end") from None
        except OSError:
            pass  # some cluster file systems are mounted without locks
        if _killed_while_publishing(out):
            _publish(out)
        for leftover in (staging / "new", staging / "old"):
            shutil.rmtree(leftover, ignore_errors=True)
            leftover.mkdir()
        try:
            yield staging / "new"
            _publish(out)
        finally:
            if not _killed_while_publishing(out):
                # NFS keeps a stand-in for the open lock file, which only the next run can remove.
                shutil.rmtree(staging, ignore_errors=True)
                if created:
                    with suppress(OSError):  # goes only if the run failed and left it empty
                        out.rmdir()


def _killed_while_publishing(out: Path) -> bool:
    return (out / STAGING / "new" / INDEX).exists() and not (out / INDEX).exists()


def _indexed_files(folder: Path) -> set[str]:
    """Return the files that we wrote for the folder's index: the only ones that we may delete."""
    if not (folder / INDEX).exists():
        return set()
    names = (name for shard in read_index(folder).shards for name in (shard.name, shard.offsets))
    return set(filter(_SHARD_FILE.fullmatch, names))


def _publish(out: Path) -> None:
    """Swap the sets, in steps that can be repeated. `out` has no index while it holds a mix."""
    new, old = out / STAGING / "new", out / STAGING / "old"
    if (out / INDEX).exists():
        (out / INDEX).replace(old / INDEX)
    names = _indexed_files(new)
    for name in names:
        if (new / name).exists():
            (new / name).replace(out / name)
    for name in _indexed_files(old) - names:
        (out / name).unlink(missing_ok=True)
    (new / INDEX).replace(out / INDEX)
    sync_folder(out)
