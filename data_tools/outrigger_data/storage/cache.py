"""An LRU cache of remote and gzipped data, in a folder of bounded size that processes share.

A copy is written as `KEY.part`, whose lock also keeps a second process from fetching it. The file
`usage` counts the bytes, and its lock guards every growth and eviction. A copy's access time is
its last use, and its modification time is when it was fetched. The shards of folders of images lie
in `folders/`, and share the capacity and the order of eviction.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.storage import cached_folders
from outrigger_data.storage.stores import CHUNK

LOW_WATER = 0.9
"""Eviction has to list the folder, so it frees more than is needed."""

_OURS = re.compile(r"[0-9a-f]{32}(\.part)?")


def key_of(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


class NoRoom(UserError):
    """The cache, or its disk, cannot take another byte."""


@dataclass(frozen=True)
class Cache:
    folder: Path
    capacity: int

    @classmethod
    def at(cls, folder: Path, capacity: int | None) -> "Cache":
        """Without a capacity, take half of the room that the disk has for it."""
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with cls(folder, 0)._usage() as usage:
                room = shutil.disk_usage(folder).free + _count(usage)
        except OSError as error:
            raise UserError(
                f"the cache {folder} cannot be used ({error.strerror}); choose a --cache-dir"
            ) from None
        return cls(folder, min(capacity, room) if capacity else room // 2)

    @property
    def folders(self) -> Path:
        return self.folder / "folders"

    def has(self, key: str, since: float = 0) -> bool:
        try:
            return (self.folder / key).stat().st_mtime >= since
        except FileNotFoundError:
            return False

    def read(self, key: str, offset: int, size: int, since: float = 0) -> bytes | None:
        """Return bytes of a copy, if there is one that was fetched after `since`."""
        with suppress(FileNotFoundError), (self.folder / key).open("rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_mtime >= since:
                with suppress(PermissionError):  # another user's
                    os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
                return os.pread(file.fileno(), size, offset)
        return None

    def discard(self, key: str) -> None:
        with self._usage() as usage:
            _recount(usage, _count(usage) - _remove(self.folder / key))

    def discard_folder(self, folder: Path) -> None:
        """It stays if a job holds it."""
        if cached_folders.remove_if_unused(folder):
            self.recount()

    def recount(self) -> None:
        with self._usage() as usage:
            _recount(usage, self._evict(sys.maxsize))

    def admit(self, added: int) -> bool:
        """Count bytes that a folder has gained, and return whether eviction made room for them."""
        with self._usage() as usage:
            if (used := _count(usage) + added) > self.capacity:
                used = self._evict(int(LOW_WATER * self.capacity))
            _recount(usage, used)
        return used <= self.capacity

    @contextmanager
    def writing(self, key: str, patience: float) -> Iterator["Copy"]:
        """Give the one right to write this copy. Another process may just have made it.

        Raises TimeoutError if the process that has the right adds nothing for `patience` seconds.
        """
        part = self.folder / f"{key}.part"
        with _claimed(part, patience) as descriptor:
            copy = Copy(self, part, descriptor)
            try:
                if left := os.fstat(descriptor).st_size:  # by a process that was killed
                    self.resize(descriptor, left, 0)
                yield copy
            finally:
                if not copy.published:
                    self.discard(part.name)

    def resize(self, descriptor: int, old: int, new: int) -> None:
        with self._usage() as usage:
            used = _count(usage)
            if new > old and used + new - old > self.capacity:
                used = self._evict(int(LOW_WATER * self.capacity) - (new - old))
                _recount(usage, used)
                if used + new - old > self.capacity:
                    raise NoRoom(
                        f"the cache {self.folder} is full of downloads that are under way, "
                        "or of shards that are in use; raise --cache-size"
                    )
            _recount(usage, used + new - old)  # first: a kill may overcount, which eviction mends
            os.ftruncate(descriptor, new)

    def _evict(self, target: int) -> int:
        """Delete the copies that were used longest ago, and return how many bytes remain."""
        found = []
        for entry in os.scandir(self.folder):
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    found.append((entry.stat().st_atime_ns, entry.stat().st_size, entry.path))
        folders = {str(folder): folder for folder in cached_folders.listed(self.folders)}
        for path, folder in folders.items():
            with suppress(FileNotFoundError):
                found.append(
                    (cached_folders.last_use(folder), cached_folders.size_of(folder), path)
                )
        used = sum(size for _, size, _ in found)
        for _, size, path in sorted(found):
            if used <= target:
                break
            if path in folders:
                used -= size if cached_folders.remove_if_unused(folders[path]) else 0
                continue
            with suppress(FileNotFoundError, BlockingIOError), Path(path).open("r+b") as file:
                if size and path.endswith(".part"):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # is its writer alive?
                used -= _remove(Path(path)) if size else 0
        return used

    @contextmanager
    def _usage(self) -> Iterator[int]:
        descriptor = os.open(self.folder / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            _release(descriptor)


class Copy:
    """One that is being written. It counts against the cache's capacity as it grows."""

    def __init__(self, cache: Cache, part: Path, descriptor: int) -> None:
        self._cache, self._part, self._descriptor = cache, part, descriptor
        self._held, self._size, self.published = bytearray(), 0, False

    def write(self, data: bytes) -> None:
        self._held += data
        if len(self._held) >= CHUNK:
            self._flush()

    def publish(self) -> None:
        self._flush()
        now, final = time.time_ns(), self._part.with_suffix("")
        os.utime(self._descriptor, ns=(now, now))
        with self._cache._usage() as usage:
            _recount(usage, _count(usage) - _remove(final))
            self._part.replace(final)
        self.published = True

    def _flush(self) -> None:
        try:
            self._cache.resize(self._descriptor, self._size, self._size + len(self._held))
            while self._held:
                written = os.pwrite(self._descriptor, self._held, self._size)
                self._size += written
                del self._held[:written]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise NoRoom(
                f"the disk of the cache {self._cache.folder} is full; lower --cache-size, or "
                "choose another --cache-dir"
            ) from None


@contextmanager
def _claimed(part: Path, patience: float) -> Iterator[int]:
    largest, since = 0, time.monotonic()
    while True:
        descriptor = os.open(part, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if _lock(descriptor, part):
                yield descriptor
                return
            if (size := os.fstat(descriptor).st_size) > largest:
                largest, since = size, time.monotonic()
        finally:
            _release(descriptor)
        if time.monotonic() > since + patience:
            raise TimeoutError
        time.sleep(0.02)


def _lock(descriptor: int, part: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its last holder may have renamed or deleted it since it was opened.
        return os.path.samestat(os.fstat(descriptor), part.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _release(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do if a fork holds it open too
    os.close(descriptor)


def _count(usage: int) -> int:
    return int.from_bytes(os.pread(usage, 8, 0))


def _recount(usage: int, used: int) -> None:
    os.pwrite(usage, max(0, used).to_bytes(8), 0)


def _remove(file: Path) -> int:
    with suppress(FileNotFoundError):
        size = file.stat().st_size
        file.unlink()
        return size
    return 0
