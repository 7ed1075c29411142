"""The interface of a file in any store, its errors, and the local disk.

Each call makes one attempt, and `retrying` repeats it. No store's message quotes a library or a
command unredacted, since their words may hold credentials.
"""

import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from outrigger_data.errors import UserError
from outrigger_data.process_pool import Result
from outrigger_data.storage.redaction import without_secrets
from outrigger_data.thread_pool import Threads

URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
CHUNK = 1 << 20
Chunks = Generator[bytes, None, None]


class Missing(UserError):
    """There is no such file."""


class TransientError(Exception):
    """A failure that is worth a retry."""


class Unseekable(Exception):
    """The file can be read only from its start."""


class Stat(NamedTuple):
    size: int | None
    stamp: str | None
    """Changes when the file does. None if only reading all of it would tell."""
    seekable: bool


@dataclass(frozen=True, slots=True)
class File:
    address: str = field(repr=False)
    """As typed, with any credentials. `str` gives what may be shown."""
    patience: float
    """For how many seconds failures are retried."""

    def __str__(self) -> str:
        return without_secrets(self.address)

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def stall_seconds(self) -> float:
        return self.patience / 4

    @property
    def server(self) -> str:
        """Whose pauses hold up a read of it. Empty if it has no server."""
        return ""

    def identity(self) -> str:
        """The same for two spellings of one file. Never to be shown or stored as it is."""
        return str(self)

    def child(self, name: str) -> Self:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def stat(self) -> Stat:
        raise NotImplementedError

    def pieces(self, start: int, end: int | None) -> Chunks:
        """Give the bytes from `start`, up to `end` or beyond. Raises `Unseekable` if it cannot."""
        raise NotImplementedError


def with_deadline(seconds: float, action: Callable[..., Result], *arguments: Any) -> Result:
    """A library's time-out, where it has one, starts again with each byte."""
    try:
        return Threads(1).submit(action, *arguments).result(seconds)
    except TimeoutError:
        raise TransientError(f"no answer came in {seconds:g} s") from None


class Local(File):
    __slots__ = ()

    def __str__(self) -> str:
        return self.address

    def identity(self) -> str:
        return os.path.realpath(self.address)

    def child(self, name: str) -> Self:
        return type(self)(os.path.join(self.address, name), self.patience)  # noqa: PTH118  (faster)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with Path(self.address).open("rb", buffering=0) as file:
                yield file
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{self} is missing") from None

    def stat(self) -> Stat:
        with self.opened() as file:
            status = os.fstat(file.fileno())
            # Copies keep their times, and tars are padded to the same few sizes.
            head = zlib.crc32(file.read(1 << 16))
        return Stat(status.st_size, f"{status.st_mtime_ns} {head}", True)

    def pieces(self, start: int, end: int | None) -> Chunks:
        with self.opened() as file:
            file.seek(start)
            yield from iter(lambda: file.read(CHUNK), b"")
