"""Samples to WebDataset tars, their tables of offsets, and the index."""

import io
import json
import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from outrigger_data.durable_files import naming_if_full, write_durably
from outrigger_data.errors import UserError
from outrigger_data.shards.index import INDEX, KINDS, NO_LABEL, Index, Shard, offsets_dtype
from outrigger_data.shards.staging import shard_files, staged

MAX_SAMPLES = 10_000
MAX_BYTES = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Sample:
    images: tuple[bytes, ...]
    """Encoded, in the order of its kind's `fields`."""
    extensions: tuple[str, ...]
    label: int | None
    source: str
    """The original path or row."""
    remarks: tuple[str, ...] = ()
    """What was done to it, for the summary. They are not stored."""
    group: int | None = None
    """A number that the samples of one scene, volume or patient share."""


_Numbered = tuple[int, Sample]


def write_dataset(
    samples: Iterable[Sample],
    out: Path,
    *,
    kind: str = "images",
    classes: Sequence[str] = (),
    max_samples: int = MAX_SAMPLES,
    max_bytes: int = MAX_BYTES,
    overwrite: bool = False,
) -> Index:
    with staged(out, overwrite) as folder:
        if not (shards := write_shards(samples, folder, kind, max_samples, max_bytes)):
            raise UserError(f"no sample was usable, so nothing was written to {out}")
        write_index(index := Index(out, kind, list(classes), shards), folder)
    return index


def write_shards(
    samples: Iterable[Sample], folder: Path, kind: str, max_samples: int, max_bytes: int
) -> list[Shard]:
    """Write the samples in the order given. A sample's key is its position, as nine digits.

    The limits are per shard; a single sample that is over `max_bytes` gets a shard to itself.
    """
    shards: list[Shard] = []
    numbered = enumerate(samples)
    first = next(numbered, None)
    while first:
        rest = chain([first], numbered)
        shard, first = _write_shard(folder, len(shards), rest, kind, max_samples, max_bytes)
        shards.append(shard)
    return shards


def write_index(index: Index, folder: Path) -> None:
    write_durably(folder / "index.tmp", index.to_json().encode())
    (folder / "index.tmp").replace(folder / INDEX)


def _write_shard(
    folder: Path,
    number: int,
    samples: Iterator[_Numbered],
    kind: str,
    max_samples: int,
    max_bytes: int,
) -> tuple[Shard, _Numbered | None]:
    """Also return the sample that did not fit, if any."""
    name, table_name = shard_files(number)
    rows: list[tuple] = []
    left_over = None
    with naming_if_full(folder / name), (folder / name).open("wb") as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for position, sample in samples:
                images = _image_fields(sample, kind)
                group = {} if sample.group is None else {"group": sample.group}
                fields = {**images, "json": json.dumps({"source": sample.source, **group}).encode()}
                if sample.label is not None:
                    fields["cls"] = str(sample.label).encode()
                offsets, end = _lay_out(fields, tar.offset)
                if rows and (len(rows) >= max_samples or _closed_size(end) > max_bytes):
                    left_over = position, sample
                    break
                key = f"{position:09d}"
                for field in sorted(fields):
                    _add(tar, f"{key}.{field}", fields[field])
                if tar.offset != end:
                    raise RuntimeError("this Python lays out tars in an unexpected way")
                rows.append(
                    (
                        key,
                        NO_LABEL if sample.label is None else sample.label,
                        [offsets[field] for field in images],
                        [len(image) for image in sample.images],
                        [zlib.crc32(image) for image in sample.images],
                    )
                )
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
    table = io.BytesIO()
    np.save(table, np.array(rows, offsets_dtype(kind, len(rows[-1][0]))))
    write_durably(folder / table_name, table.getvalue())
    return Shard(name, len(rows), size, table_name, zlib.crc32(table.getvalue())), left_over


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    """With the header of webdataset's TarWriter, which would import torch."""
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.uname, member.gname = len(data), 0o444, "bigdata", "bigdata"
    tar.addfile(member, io.BytesIO(data))


def _image_fields(sample: Sample, kind: str) -> dict[str, bytes]:
    parts = zip(KINDS[kind].fields, sample.extensions, sample.images, strict=True)
    return {field.format(extension): image for field, extension, image in parts}


def _lay_out(fields: dict[str, bytes], start: int) -> tuple[dict[str, int], int]:
    """Return where the tar will put each field's bytes, and where the sample will end."""
    offsets = {}
    for field in sorted(fields):
        offsets[field] = start + tarfile.BLOCKSIZE
        start = offsets[field] + _round_up(len(fields[field]), tarfile.BLOCKSIZE)
    return offsets, start


def _closed_size(end: int) -> int:
    return _round_up(end + 2 * tarfile.BLOCKSIZE, tarfile.RECORDSIZE)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
