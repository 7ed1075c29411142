"""Whole folders in the cache, which stay for as long as a process holds a lease on them.

Beside the folder NAME lies `NAME.lock`. A reader holds it shared, and whoever writes or removes
the folder holds it exclusively. Its modification time is the folder's last use.
"""

import fcntl
import os
import shutil
import weakref
from contextlib import closing, suppress
from pathlib import Path


class Lease:
    """It ends when it is closed or collected, or with its process."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, folder.with_suffix(".lock")
        self._descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        self._finalizer = weakref.finalize(self, os.close, self._descriptor)

    def take(self, exclusive: bool = False) -> bool:
        """Return whether it is granted at once. If not, close it."""
        try:
            how = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
            fcntl.flock(self._descriptor, how | fcntl.LOCK_NB)
            # Its last holder may have deleted the lock since it was opened.
            is_granted = os.path.samestat(os.fstat(self._descriptor), self._lock.stat())
        except (BlockingIOError, FileNotFoundError):
            return False
        with suppress(PermissionError):  # another user's
            os.utime(self._descriptor)
        return is_granted

    def close(self) -> None:
        self._finalizer()


def listed(home: Path) -> list[Path]:
    return [lock.with_suffix("") for lock in home.glob("*.lock")]


def last_use(folder: Path) -> int:
    return folder.with_suffix(".lock").stat().st_mtime_ns


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(parent, name).stat().st_size
    return size


def remove_if_unused(folder: Path) -> bool:
    """Return whether it is gone."""
    with suppress(PermissionError), closing(Lease(folder)) as lease:
        if lease.take(exclusive=True):
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink()
            return True
    return False
