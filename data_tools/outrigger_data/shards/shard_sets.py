"""A data set once it is open: its tars, wherever they are and whoever wrote them."""

import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrigger_data.errors import UserError, some
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelFormat, picked
from outrigger_data.images.scaling import Scaling
from outrigger_data.shards.class_matching import class_key
from outrigger_data.shards.index import MaskValue, Shard
from outrigger_data.shards.tar_members import open_members
from outrigger_data.storage.access import Access
from outrigger_data.storage.cache import key_of
from outrigger_data.storage.cached_folders import Lease
from outrigger_data.storage.data_patterns import describe
from outrigger_data.storage.retrying import read_all, retried
from outrigger_data.storage.stores import File, Local, Missing
from outrigger_data.storage.tar_streams import tar_stream


@dataclass(frozen=True, slots=True)
class ForeignShard(Shard):
    """What is known of a tar that another tool wrote."""

    stamp: str | None
    gzipped: bool
    tar_bytes: int
    """Once unzipped, as is `tar_crc32`. The table's offsets count these bytes."""
    tar_crc32: int
    kind: str
    classes: int
    imageless: int
    bad_labels: int


@dataclass(frozen=True, slots=True)
class Tar:
    shard: Shard
    file: File
    table: File
    seekable: bool = True
    """False if it must be copied whole before a sample can be read."""
    key: str = ""
    """Its name in the cache. Empty for a tar that is read where it lies."""
    prefix: str = ""
    """Makes its samples' keys unique in the data set."""
    origin: str = ""
    """The user's folder of images, if it was sharded from one into the cache."""
    unlisted: int = 0
    """How many samples it holds besides those of its table, which a split has cut down."""

    @property
    def size(self) -> int:
        """Once unzipped."""
        return self.shard.tar_bytes if isinstance(self.shard, ForeignShard) else self.shard.bytes

    def check(self) -> None:
        """Raise unless the tar is still the one that was indexed, as far as a glance shows."""
        try:
            size, stamp, _ = retried(self.file, self.file.stat)
        except Missing:
            raise UserError(f"{self.file} is in the index but is missing") from None
        if size not in (None, self.shard.bytes):
            raise UserError(
                f"{self.file} has {size} bytes and the index says {self.shard.bytes}: it was cut "
                "short or changed; copy it again"
            )
        if isinstance(self.shard, ForeignShard) and stamp != self.shard.stamp:
            raise self.changed()

    def changed(self) -> UserError:
        advice = "copy it again"
        if isinstance(self.shard, ForeignShard):
            advice = "put it back, or start a new run"
            advice += "" if self.shard.stamp else " after `outrigger index` on each machine"
        return UserError(f"{self.file} was cut short or changed after it was indexed; {advice}")

    def table_bytes(self) -> bytes:
        for _ in range(1 if isinstance(self.table, Local) else 2):
            try:
                stored = read_all(self.table)
            except Missing:
                raise UserError(f"{self.table} is in the index but is missing") from None
            if zlib.crc32(stored) == self.shard.offsets_crc32:
                self._check_rows(stored)
                return stored
        raise UserError(f"{self.table} has changed since it was indexed; copy it again")

    def _check_rows(self, table: bytes) -> None:
        """No checksum covers the index's own count, and too low a one would drop samples."""
        shape = re.search(rb"'shape': \((\d+),\)", table)  # NumPy's parser would slow the start
        if (rows := int(shape[1]) if shape else 0) != self.shard.samples:
            raise UserError(
                f"{self.file} has {rows:,} samples, and the index says {self.shard.samples:,}; "
                "copy the index again"
            )

    def local_table(self, access: Access) -> Path:
        """Return the table's file. A remote one is fetched once, and kept with the indexes."""
        if isinstance(self.table, Local):
            return Path(self.table.address)
        name = f"{key_of(str(self.table), self.shard.samples, self.shard.offsets_crc32)}.npy"
        kept = access.indexes / name
        return kept if kept.exists() else access.keep(name, self.table_bytes())


@contextmanager
def open_tar(tar: Tar, ignore_zeros: bool = False) -> Iterator[tarfile.TarFile]:
    """Open it for one walk from start to end."""
    stream: Any
    with (
        tar_stream(tar.file) if tar.key else Path(tar.file.address).open("rb") as stream,
        open_members(stream, ignore_zeros) as members,
    ):
        yield members


@dataclass(frozen=True)
class ShardSet:
    name: str
    """For messages."""
    kind: str
    classes: list[str]
    tars: list[Tar]
    scaling: Scaling | None = None
    pixels: PixelFormat | None = None
    """Of its measured images."""
    is_8_bit: bool = False
    """Whether its index says that it has none."""
    mask_values: list[MaskValue] | None = None
    """Each class's value in the user's own masks, if known: all numbers, or all colours."""
    lease: Lease | None = field(default=None, compare=False)
    """Keeps the shards of a folder of images in the cache."""

    @property
    def held_bands(self) -> tuple[int, ...] | None:
        """Those that its files have, if known. Other tools' tars have all, despite `--bands`."""
        is_ours = not isinstance(self.tars[0].shard, ForeignShard)
        return self.pixels.bands if self.pixels and is_ours else None

    def in_its_bands(self, image: Measurement | None) -> Measurement | None:
        """Return one of its images with just the bands of its format."""
        if not (image and self.pixels) or self.held_bands:
            return image
        has_all = image.values.shape[2] == self.pixels.measured
        return picked(image, [band - 1 for band in self.pixels.bands]) if has_all else image

    @property
    def shards(self) -> list[Shard]:
        return [tar.shard for tar in self.tars]

    @property
    def samples(self) -> int:
        return sum(tar.shard.samples for tar in self.tars)


def union(sets: Sequence[ShardSet]) -> ShardSet:
    """Each set numbers its own classes, so they are matched by name, in order of appearance.

    A class keeps its first spelling. The scaling and the format are the first that a set has.
    """
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(name for one in sets for name in one.classes):
        spellings.setdefault(class_key(name), name)
    classes = list(spellings.values())
    tars = [tar for one in sets for tar in one.tars]
    scaling = next((one.scaling for one in sets if one.scaling), None)
    pixels = next((one.pixels for one in sets if one.pixels), None)
    name, is_8_bit = describe([one.name for one in sets]), all(one.is_8_bit for one in sets)
    values = _mask_values(sets, classes)
    return ShardSet(name, sets[0].kind, classes, tars, scaling, pixels, is_8_bit, values)


def _mask_values(sets: Sequence[ShardSet], classes: list[str]) -> list[MaskValue] | None:
    """A class has its first set's value. None unless one mask could tell all classes apart."""
    known: dict[int, MaskValue] = {}
    for one in sets:
        if one.mask_values:
            known = dict(zip(renumbering(one, classes), one.mask_values, strict=True)) | known
    values = [known[number] for number in sorted(known)]
    is_one_kind = len(set(map(type, values))) == 1
    return values if is_one_kind and len(set(map(str, values))) == len(classes) else None


Entry = tuple[str, int, int]
"""A shard's name, samples and checksum. One made of a folder of images is named `FOLDER/`."""


def entry_of(tar: Tar) -> Entry:
    name = f"{tar.origin}/" if tar.origin else tar.file.name
    return name, tar.shard.samples, tar.shard.offsets_crc32


def difference(before: Sequence[Entry], now: Sequence[Entry]) -> str:
    """Say how two lists of shards differ. A shard that only has another name does not."""

    def lacking(these: Sequence[Entry], those: Sequence[Entry]) -> dict[str, None]:
        known = {(samples, checksum) for _, samples, checksum in those}
        return {name: None for name, samples, checksum in these if (samples, checksum) not in known}

    old, new = lacking(before, now), lacking(now, before)
    kept = {entry[0] for entry in before} & {entry[0] for entry in now}
    if folders := [name[:-1] for name in new | old if name.endswith("/") and name in kept]:
        counts = [sum(entry[1] for entry in entries) for entries in (before, now)]
        return (
            f"the folder {some(folders)} has changed, so that the data had {counts[0]:,} samples "
            f"and now has {counts[1]:,}{', not all the same' * (counts[0] == counts[1])}; put its "
            "files back as they were"
        )
    groups = {
        "changed": [name for name in old if name in new],
        "gone": [name for name in old if name not in new],
        "new": [name for name in new if name not in old],
    }
    named = "; ".join(f"{what}: {some(names)}" for what, names in groups.items() if names)
    had, has = (f"{sum(e[1] for e in s):,} samples in {len(s):,} shards" for s in (before, now))
    return f"the data had {had} and now has {has} ({named or 'the shards are in another order'})"


def renumbering(one: ShardSet, classes: list[str]) -> list[int]:
    """Return the place in `classes` of each of the set's own."""
    numbers = {class_key(name): number for number, name in reversed([*enumerate(classes)])}
    return [numbers[class_key(name)] for name in one.classes]
