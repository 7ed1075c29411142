"""Indexing other people's tars: each one once, by one rank, with the same result on all."""

import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from outrigger_data.errors import TooDeep, UserError, some
from outrigger_data.escaping import printable
from outrigger_data.json_files import parse_json
from outrigger_data.limits import MOST_CLASSES, MOST_MISSING
from outrigger_data.shards.index import OFFSETS_VERSION
from outrigger_data.shards.shard_sets import ForeignShard, ShardSet, Tar
from outrigger_data.shards.tar_listing import VERSION, Listing
from outrigger_data.shards.tar_scanning import DamagedTar, Unusable, scan
from outrigger_data.shards.work_sharing import RankGroup, log
from outrigger_data.storage.access import Access
from outrigger_data.storage.cache import Copy, NoRoom, key_of
from outrigger_data.storage.retrying import retried
from outrigger_data.storage.stores import File, Local, Missing, Stat
from outrigger_data.storage.tar_streams import tar_stream

WORTH_PROCESSES = 256 << 20
GUESSED_BYTES = 32 << 20
ROWS_SENT_TOGETHER = 1_000_000
LOOKED_FOR_TOGETHER = 10_000


class _Task(NamedTuple):
    file: File
    stat: Stat
    image_key: str | None

    @property
    def copy(self) -> str:
        return key_of(self.file.identity(), self.stat.size, self.stat.stamp)

    @property
    def entry(self) -> str:
        return key_of(self.copy, self.image_key, VERSION, OFFSETS_VERSION)


def index_foreign_tars(
    listing: Listing, access: Access, group: RankGroup, reread: bool = False
) -> list[Tar]:
    """Return the tars with their tables, which are made where need be. A collective.

    `reread` distrusts what is known of tars that have no stamp.
    """
    stats = _stat_all(listing, group)
    tasks = [_Task(*seen, listing.image_key) for seen in zip(listing.files, stats, strict=True)]
    own = [
        _known(task, listing.indexed.get(task.file), access, n % group.size == group.rank)
        for n, task in enumerate(tasks)
    ]
    # Only reading shows whether a tar with no stamp has changed. If they fit in the cache, that
    # is free: the job would fetch them anyway.
    doubtful = {n: tar for n, tar in enumerate(own) if tar and not tasks[n].stat.stamp}
    if doubtful and (reread or sum(t.size for t in doubtful.values()) <= access.cache.capacity):
        own = [None if n in doubtful else tar for n, tar in enumerate(own)]

    held = np.array(group.gather(np.array([tar is not None for tar in own])))
    owners = held.argmax(axis=0)
    shards: dict[int, ForeignShard] = {}
    for part in group.gather(
        {n: t.shard for n, t in enumerate(own) if t and owners[n] == group.rank}
    ):
        shards |= part
    if new := [n for n in range(len(tasks)) if n not in shards]:
        if stale := [str(tasks[n].file) for n in new if tasks[n].file in listing.indexed]:
            log.warning("the stored index is out of date for %s", some(stale))
        shards |= zip(new, _index_all([tasks[n] for n in new], access, group), strict=True)
        owners[new] = np.arange(len(new)) % group.size
        for n in new:
            own[n] = _stored(tasks[n], shards[n], access) if owners[n] == group.rank else None

    lacking = {
        n for n, tar in enumerate(own) if not tar or _contents(tar.shard) != _contents(shards[n])
    }
    for batch in _batches(sorted(set().union(*group.gather(lacking))), shards):
        tables = {n: t.table_bytes() for n in batch if owners[n] == group.rank and (t := own[n])}
        for part in group.gather(tables):
            for n in lacking & part.keys():
                own[n] = _stored(tasks[n], _keep(tasks[n], shards[n], part[n], access), access)
    return [_placed(task, tar) for task, tar in zip(tasks, own, strict=True) if tar]


def as_set(listing: Listing, tars: list[Tar]) -> ShardSet:
    """Put the tars together, and say what was left out."""
    shards = {tar: tar.shard for tar in tars if isinstance(tar.shard, ForeignShard)}
    troubles = {
        "shards with no samples are left out": [int(not s.samples) for s in shards.values()],
        "samples with no image are left out": [s.imageless for s in shards.values()],
        f"samples have no label, as their cls is not a whole number below {MOST_CLASSES:,}": [
            s.bad_labels for s in shards.values()
        ],
    }
    for what, counts in troubles.items():
        if any(counts):
            first = tars[int(np.flatnonzero(counts)[0])].file
            log.warning("%s: %s, the first in %s", what, f"{sum(counts):,}", first)
    if not (tars := [tar for tar in tars if tar.shard.samples]):
        raise UserError(f"{listing.name} holds no samples")
    kinds = {shards[tar].kind: tar.file for tar in tars}
    if len(kinds) > 1:
        raise UserError(
            f"{kinds['images']} holds images and {kinds['pairs']} holds pairs; a run takes one kind"
        )
    classes = [str(number) for number in range(max(shard.classes for shard in shards.values()))]
    named = [replace(t, prefix=f"{p}/") for t, p in zip(tars, _short_names(tars), strict=True)]
    return ShardSet(listing.name, next(iter(kinds)), classes, named, pixels=listing.format_of(tars))


def _short_names(tars: list[Tar]) -> list[str]:
    """The files' names, with as many folders as it takes to tell them apart."""
    names = [tar.file.name for tar in tars]
    if len(set(names)) < len(names):
        paths = [str(tar.file).split("/") for tar in tars]
        shared = sum(
            1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        )
        names = ["/".join(path[shared:]) for path in paths]
    if len(set(names)) < len(names) or not all(names):
        return [str(number) for number in range(len(tars))]
    return list(map(printable, names))


def _stat_all(listing: Listing, group: RankGroup) -> list[Stat]:
    """Raise unless all of the tars are there. A collective."""
    stats: list[Stat | None] = []
    while len(stats) < len(listing.files) and stats.count(None) <= MOST_MISSING:
        stage = "looking for shards" + (f" after the first {len(stats):,}" if stats else "")
        stats += group.map(
            _stat, listing.files[len(stats) : len(stats) + LOOKED_FOR_TOGETHER], stage
        )
    if missing := [str(f) for f, found in zip(listing.files, stats, strict=False) if not found]:
        which = "the first" if len(stats) < len(listing.files) else "the"
        raise UserError(
            f"{len(missing):,} of {which} {len(stats):,} shards of {listing.name} "
            f"{'is' if len(missing) == 1 else 'are'} missing: {some(missing)}"
        )
    return [found for found in stats if found]


def _stat(file: File) -> Stat | None:
    with suppress(Missing):
        return retried(file, file.stat)
    return None


def _contents(shard: object) -> tuple[int, int]:
    assert isinstance(shard, ForeignShard)
    return shard.offsets_crc32, shard.tar_crc32


def _known(task: _Task, indexed: Tar | None, access: Access, verify: bool) -> Tar | None:
    """Return what a stored index or the cache knows of the tar as it is now."""
    candidates = []
    if (
        indexed
        and isinstance(indexed.shard, ForeignShard)
        and indexed.shard.bytes == task.stat.size
    ):
        # An upload has lost its stamps. Like our own sets, it is held to sizes and checksums.
        if not isinstance(indexed.table, Local):
            return replace(indexed, shard=replace(indexed.shard, stamp=task.stat.stamp))
        if indexed.shard.stamp == task.stat.stamp:
            candidates.append(indexed)
    with suppress(OSError, ValueError, TypeError, TooDeep):
        file = access.indexes / f"{task.entry}.json"
        shard = ForeignShard.from_entry(parse_json(file.read_bytes(), file))
        candidates.append(_stored(task, shard, access))
    for tar in candidates:
        with suppress(UserError):
            if tar.table_bytes() if verify else Path(tar.table.address).exists():
                return tar
    return None


def _stored(task: _Task, shard: ForeignShard, access: Access) -> Tar:
    return Tar(shard, task.file, Local(str(access.indexes / shard.offsets), access.patience))


def _keep(task: _Task, shard: ForeignShard, table: bytes, access: Access) -> ForeignShard:
    shard = replace(shard, offsets=f"{task.entry}-{shard.offsets_crc32:08x}.npy")
    access.keep(shard.offsets, table)
    access.keep(f"{task.entry}.json", json.dumps(asdict(shard)).encode())
    return shard


def _placed(task: _Task, tar: Tar) -> Tar:
    seekable = task.stat.seekable and not (
        isinstance(tar.shard, ForeignShard) and tar.shard.gzipped
    )
    in_place = seekable and isinstance(task.file, Local)
    return replace(tar, seekable=seekable, key="" if in_place else task.copy)


def _batches(numbers: list[int], shards: dict[int, ForeignShard]) -> Iterator[list[int]]:
    batch, rows = [], 0
    for number in numbers:
        batch.append(number)
        rows += shards[number].samples
        if rows >= ROWS_SENT_TOGETHER or number == numbers[-1]:
            yield batch
            batch, rows = [], 0


def _index_all(tasks: list[_Task], access: Access, group: RankGroup) -> list[ForeignShard]:
    sizes = [task.stat.size for task in tasks]
    amount = "" if None in sizes else f", {decimal(sum(filter(None, sizes)))}"
    log.info("shards to index: %s%s", f"{len(tasks):,}", amount)
    remote = sum(task.stat.size or 0 for task in tasks if not isinstance(task.file, Local))
    copies = not remote or remote <= access.cache.capacity
    heavy = sum(size or GUESSED_BYTES for size in sizes) > WORTH_PROCESSES
    results = group.map(partial(_index, access, copies), tasks, "indexing shards", heavy)
    if damaged := [result for result in results if isinstance(result, str)]:
        raise UserError(f"{some(damaged, '; ')}. Copy such a shard again, or leave it out")
    return [result for result in results if isinstance(result, ForeignShard)]


def _index(access: Access, copies: bool, task: _Task) -> ForeignShard | str:
    """Return what is wrong with a damaged tar, so that one start names them all."""
    for _ in range(1 if isinstance(task.file, Local) else 2):  # it may have been the transfer
        try:
            return _index_once(access, copies, task)
        except DamagedTar as error:
            problem = f"{task.file} {error}"
        except Unusable as error:
            raise UserError(f"{task.file} {error}") from None
    return problem


def _index_once(access: Access, copies: bool, task: _Task) -> ForeignShard:
    with ExitStack() as stack:
        stream = stack.enter_context(tar_stream(task.file, known=task.stat.size is not None))
        copy: Copy | None = None

        def spool(data: bytes) -> None:
            try:
                assert copy
                copy.write(data)
            except NoRoom:
                stream.copy_to = None

        # What had to be fetched or unzipped is kept, so that the first epoch need not do it again.
        if copies and (stream.gzipped or not isinstance(task.file, Local)):
            with suppress(TimeoutError):
                copy = stack.enter_context(access.cache.writing(task.copy, 0))
                stream.copy_to = spool
        found = scan(stream, task.image_key)
        now = _stat(task.file)
        if not now or now[:2] != task.stat[:2]:
            raise UserError(f"{task.file} changed while it was indexed; is it still being written?")
        if copy and stream.copy_to:
            with suppress(NoRoom):
                copy.publish()
    shard = ForeignShard(
        name=task.file.name,
        samples=found.samples,
        bytes=stream.stored_size,
        offsets="",
        offsets_crc32=zlib.crc32(found.table),
        stamp=task.stat.stamp,
        gzipped=stream.gzipped,
        tar_bytes=stream.size,
        tar_crc32=stream.crc32,
        kind=found.kind,
        classes=found.classes,
        imageless=found.imageless,
        bad_labels=found.bad_labels,
    )
    return _keep(task, shard, found.table, access)
