"""Reading any sample of one or more data sets, by its position."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from outrigger_data.errors import UserError
from outrigger_data.images import UnreadableImage
from outrigger_data.index import IMAGES_PER_SAMPLE, read_index

TABLE_BLOCK = 128
"""Rows of an offsets table that are read and kept together."""


@dataclass(frozen=True)
class Record:
    key: str
    label: int
    images: tuple[bytes, ...]


class Dataset:
    """The union of data sets, in the order given. It holds nothing for each sample."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.indexes = [read_index(Path(folder)) for folder in folders]
        first = self.indexes[0]
        seen = set()
        for index in self.indexes:
            if index.kind != first.kind:
                raise UserError(
                    f"{first.folder} holds {first.kind} and {index.folder} holds {index.kind}; "
                    "a run takes one kind"
                )
            if index.folder.resolve() in seen:
                raise UserError(f"{index.folder} is listed twice")
            seen.add(index.folder.resolve())
        self.kind = first.kind
        self.images_per_sample = IMAGES_PER_SAMPLE[self.kind]
        self._shards = [(n, s) for n, index in enumerate(self.indexes) for s in index.shards]
        self.shard_sizes = [shard.samples for _, shard in self._shards]
        self._starts = np.cumsum([0, *self.shard_sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fingerprint(self) -> str:
        """Identify the contents and their order, wherever the folders are."""
        facts = np.array([(shard.samples, shard.offsets_crc32) for _, shard in self._shards], "<u8")
        return hashlib.sha256(facts.tobytes()).hexdigest()[:16]

    def check_files(self, share: slice = slice(None)) -> None:
        """Raise unless this share of the shards is present at its recorded size."""
        for number, shard in self._shards[share]:
            tar, table = (self.indexes[number].folder / n for n in (shard.name, shard.offsets))
            for file in (tar, table):
                if not file.is_file():
                    raise UserError(f"{file} is in the index but is missing")
            if (size := tar.stat().st_size) != shard.bytes:
                raise UserError(
                    f"{tar} has {size} bytes and the index says {shard.bytes}: it was cut short "
                    "or changed; copy it again"
                )
            if zlib.crc32(table.read_bytes()) != shard.offsets_crc32:
                raise UserError(f"{table} has changed since it was indexed; copy it again")

    def name(self, position: int) -> str:
        """Say where a sample is, for a message."""
        _, tar, row = self._locate(position)
        return f"sample {row['key'].decode()} of {tar}"

    def read(self, position: int) -> Record:
        """Read just the bytes of one sample's images. Raises `UnreadableImage` if they rotted."""
        number, tar, row = self._locate(position)
        images = []
        with tar.open("rb", buffering=0) as file:
            for offset, size, crc in zip(row["offset"], row["size"], row["crc32"], strict=True):
                images.append(os.pread(file.fileno(), int(size), int(offset)))
                if len(images[-1]) < size:
                    raise UserError(f"{tar} was cut short after it was indexed; copy it again")
                if zlib.crc32(images[-1]) != crc:
                    raise UnreadableImage("its bytes have changed since it was sharded")
        # Each data set numbers its own samples, so a union needs the set's place in --data too.
        prefix = f"{number}/" if len(self.indexes) > 1 else ""
        return Record(prefix + row["key"].decode(), int(row["label"]), tuple(images))

    def _locate(self, position: int) -> tuple[int, Path, np.void]:
        slot = int(np.searchsorted(self._starts, position, side="right")) - 1
        number, shard = self._shards[slot]
        folder = self.indexes[number].folder
        block, row = divmod(position - int(self._starts[slot]), TABLE_BLOCK)
        table = _table_block(folder / shard.offsets, shard.offsets_crc32, block)
        return number, folder / shard.name, table[row]


@lru_cache(maxsize=8192)  # two blocks for each row of a 4,096-row batch: under 64 MB
def _table_block(file: Path, crc32: int, block: int) -> np.ndarray:
    """The checksum is in the key so that a table rewritten under its old name is read anew."""
    table = np.load(file, mmap_mode="r")
    return np.array(table[block * TABLE_BLOCK : (block + 1) * TABLE_BLOCK])
