"""Reading a sample's bytes: in place, or through the cache, with what comes next fetched ahead."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.shards.shard_sets import ForeignShard, Tar
from outrigger_data.storage.access import Access
from outrigger_data.storage.cache import Copy, NoRoom, key_of
from outrigger_data.storage.retry_after import LONGEST_WAIT, Paused, end_of_pause
from outrigger_data.storage.retrying import chunks, wait_out
from outrigger_data.storage.stores import Local
from outrigger_data.storage.tar_streams import BAD_GZIP, tar_stream
from outrigger_data.thread_pool import Threads

THREADS = 8
TRANSFERS = 3
"""How often bytes that arrive wrong are fetched, before the fault is put down to the source."""


class Place(NamedTuple):
    """Where one image lies."""

    tar: Tar
    offset: int
    size: int
    crc32: int


class _Span(NamedTuple):
    """A stretch of a tar that is fetched and cached as one."""

    tar: Tar
    start: int
    end: int
    key: str


@dataclass
class _Background:
    threads: Threads = field(default_factory=lambda: Threads(THREADS))
    waiting: set[str] = field(default_factory=set)


@cache
def _background(process: int) -> _Background:
    """A forked worker has none of its parent's threads."""
    return _Background()


@dataclass(frozen=True)
class Reader:
    access: Access
    started: float
    """A copy of a tar with no stamp is trusted only if it was fetched after this time."""
    block: int = 0
    """Bytes in a range request. With 0, each asks for just one image."""

    def read(self, place: Place) -> bytes:
        """Raises `UnreadableImage` for corrupt bytes, and `UserError` if the tar has changed."""
        tar, previous = place.tar, None
        for _ in range(TRANSFERS if tar.key else 1):
            data = self._read_copy(place) if tar.key else self._read_in_place(place)
            if len(data) == place.size and zlib.crc32(data) == place.crc32:
                return data
            if data == previous:
                break
            previous = data
            for span in self._spans(place):
                self.access.cache.discard(span.key)
        tar.check()
        if len(data) < place.size:
            raise tar.changed()
        if not isinstance(tar.shard, ForeignShard):
            tar.table_bytes()  # it has no stamp, but a set that was sharded anew has other tables
        raise UnreadableImage("its bytes have changed since it was sharded")

    def fetch(self, places: Iterable[Place]) -> None:
        """Bring these into the cache, several at a time."""
        if absent := self._absent(places):
            list(Threads(THREADS).map(self._fetch, absent))

    def fetch_ahead(self, places: Iterable[Place]) -> None:
        """Do the same without waiting. A failure shows when the bytes are needed."""
        background = _background(os.getpid())

        def fetch(span: _Span) -> None:
            try:
                self._fetch(span, wait=False)
            finally:
                background.waiting.discard(span.key)

        for span in self._absent(places):
            if span.key not in background.waiting and len(background.waiting) < 4096:
                background.waiting.add(span.key)
                background.threads.submit(fetch, span)

    def _read_in_place(self, place: Place) -> bytes:
        assert isinstance(place.tar.file, Local)
        with place.tar.file.opened() as file:
            return os.pread(file.fileno(), place.size, place.offset)

    def _read_copy(self, place: Place) -> bytes:
        parts = []
        for span in self._spans(place):
            start, end = max(span.start, place.offset), min(span.end, place.offset + place.size)
            wanted = span.key, start - span.start, end - start, self._since(place.tar)
            for _ in range(1 + TRANSFERS):
                if (part := self.access.cache.read(*wanted)) is not None:
                    break
                self._fetch(span)
            else:
                raise NoRoom(
                    f"{place.tar.file} leaves the cache before it can be read; raise --cache-size, "
                    "or give each job its own --cache-dir"
                )
            parts.append(part)
        return b"".join(parts)

    def _since(self, tar: Tar) -> float:
        return self.started if isinstance(tar.shard, ForeignShard) and not tar.shard.stamp else 0

    def _spans(self, place: Place) -> list[_Span]:
        tar, start, end = place.tar, place.offset, place.offset + place.size
        if not tar.key or not place.size:
            return []
        if not tar.seekable or self.access.cache.has(tar.key, self._since(tar)):
            return [_Span(tar, 0, tar.size, tar.key)]
        limits = [(start, end)]
        if self.block:
            firsts = range(start - start % self.block, end, self.block)
            limits = [(first, min(first + self.block, tar.size)) for first in firsts]
        return [_Span(tar, *ends, key_of(tar.key, ends)) for ends in limits]

    def _absent(self, places: Iterable[Place]) -> list[_Span]:
        spans = {span.key: span for place in places for span in self._spans(place)}
        # Reading nothing counts as a use, which keeps what is about to be needed from eviction.
        touch = partial(self.access.cache.read, offset=0, size=0)
        return [s for s in spans.values() if touch(s.key, since=self._since(s.tar)) is None]

    def _fetch(self, span: _Span, wait: bool = True) -> None:
        for _ in range(TRANSFERS):
            with self._writing(span, wait) as copy:
                if self.access.cache.has(span.key, self._since(span.tar)):
                    return
                if _transfer(span, copy):
                    copy.publish()
                    return
        span.tar.check()
        raise span.tar.changed()

    @contextmanager
    def _writing(self, span: _Span, wait: bool) -> Iterator[Copy]:
        """Give the right to write the copy, once any other process that has it is done."""
        file, pauses = span.tar.file, 0.0
        # Longer than the other process will try, so that its reason is heard if it fails.
        patience = file.patience + 2 * file.stall_seconds if wait else 0
        with ExitStack() as stack:
            while True:
                try:
                    copy = stack.enter_context(self.access.cache.writing(span.key, patience))
                    break
                except TimeoutError:
                    # The part of this silence that the server asked for, and what is yet to come.
                    until = end_of_pause(file.server)
                    asked = until - (time.time() - patience)
                    if not wait or asked <= 0 or pauses > LONGEST_WAIT:
                        raise UserError(
                            f"{file} could not be read: nothing came for {patience:g} s"
                        ) from None
                    pauses += asked
                    wait_out(Paused(file.server, until))
            yield copy


def _transfer(span: _Span, copy: Copy) -> bool:
    """Return whether all of it came, and as it was indexed, as far as that is known."""
    tar, size = span.tar, 0
    if span.key != tar.key:
        with closing(chunks(tar.file, span.start, span.end)) as source:
            for chunk in source:
                copy.write(chunk)
                size += len(chunk)
        return size == span.end - span.start
    with tar_stream(tar.file) as stream:
        stream.copy_to = copy.write
        try:
            stream.seek(tar.size + 1)
        except BAD_GZIP:
            return False
    as_indexed = not isinstance(tar.shard, ForeignShard) or stream.crc32 == tar.shard.tar_crc32
    return stream.size == tar.size and as_indexed
