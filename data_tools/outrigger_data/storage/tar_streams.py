"""A tar from any store as one forward stream, gunzipped and checksummed as it is read."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from outrigger_data.storage.retrying import chunks
from outrigger_data.storage.stores import CHUNK, File

BAD_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)


class _Joined(io.RawIOBase):
    def __init__(self, source: Iterator[bytes]) -> None:
        self._source, self._rest, self.size = source, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._source, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        self.size += count
        return count


class TarStream:
    """It seeks only forward."""

    def __init__(self, source: Iterator[bytes]) -> None:
        self._joined = _Joined(source)
        buffered = io.BufferedReader(self._joined, CHUNK)
        self.gzipped = buffered.peek(2).startswith(b"\x1f\x8b")
        self._stream = gzip.GzipFile(fileobj=buffered) if self.gzipped else buffered
        self.size = self.crc32 = 0
        self.latest = b""
        self.copy_to: Callable[[bytes], None] | None = None

    @property
    def stored_size(self) -> int:
        return self._joined.size

    def read(self, size: int = CHUNK) -> bytes:
        self.latest = self._stream.read(size)
        self.size += len(self.latest)
        self.crc32 = zlib.crc32(self.latest, self.crc32)
        if self.copy_to:
            self.copy_to(self.latest)
        return self.latest

    def tell(self) -> int:
        return self.size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> int:
        while self.size < offset and self.read(min(CHUNK, offset - self.size)):
            pass
        return self.size


@contextmanager
def tar_stream(file: File, *, known: bool = True) -> Iterator[TarStream]:
    with closing(chunks(file, known=known)) as source:
        yield TarStream(source)
