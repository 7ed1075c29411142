"""Atomic and fsynced writes, which survive a kill or a power cut."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming_if_full(path: Path) -> Iterator[None]:
    """Put `path` into the error of a full disk. A failed `write` names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


def write_durably(path: Path, data: bytes) -> None:
    """Reach the disk before a rename does, or a power cut could leave a folder that looks whole."""
    with naming_if_full(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_whole(file: Path, data: bytes) -> Path:
    """Write so that no reader sees a part, however many processes write the same file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    aside = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_if_full(file):
            write_durably(aside, data)
        return aside.replace(file)
    finally:
        aside.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some cannot
            raise
    finally:
        os.close(descriptor)
