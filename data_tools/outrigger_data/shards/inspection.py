"""Counting what a data set holds, and checking its files against its index."""

import io
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from outrigger_data.errors import TooDeep
from outrigger_data.images import decoding, measurements
from outrigger_data.images.pixel_survey import fits
from outrigger_data.process_pool import ordered_map
from outrigger_data.progress import Observer
from outrigger_data.shards.shard_sets import ForeignShard, ShardSet, Tar, open_tar
from outrigger_data.shards.tar_members import (
    OverLimit,
    check_image,
    read_field,
    read_json_field,
    walk,
)
from outrigger_data.storage.retrying import read_all, retried
from outrigger_data.storage.stores import Missing
from outrigger_data.storage.tar_streams import BAD_GZIP
from outrigger_data.thread_pool import Threads


@dataclass
class Findings:
    labels: Counter[int] = field(default_factory=Counter)
    """How many samples have each label, `NO_LABEL` among them."""
    problems: list[str] = field(default_factory=list)
    sound_shards: list[Tar] = field(default_factory=list)
    """Those of our own writing that were verified, and had no problem."""


def inspect(
    data: ShardSet, *, verify: bool = False, workers: int = 0, observer: Observer | None = None
) -> Findings:
    """Check each shard's size and table. With `verify`, also read and decode every image."""
    bands = len(data.held_bands or range(data.pixels.measured)) if data.pixels else None
    findings, check = Findings(), partial(_check_shard, verify, bands)
    workers = min(workers, len(data.tars), data.samples // 100)
    mapped = ordered_map(check, data.tars, workers) if verify else Threads(8).map(check, data.tars)
    with closing(mapped) as results:
        for found in (observer or Observer()).track(results, len(data.tars), "checking shards"):
            findings.labels.update(found.labels)
            findings.problems += found.problems
            findings.sound_shards += found.sound_shards
    return findings


def _check_shard(verify: bool, bands: int | None, tar: Tar) -> Findings:
    found, shard = Findings(), tar.shard
    name = str(tar.file) if isinstance(shard, ForeignShard) else shard.name
    try:
        stored = read_all(tar.table)
        if zlib.crc32(stored) != shard.offsets_crc32:
            return Findings(problems=[f"{shard.offsets}: differs from the table that was written"])
        table = np.load(io.BytesIO(stored), allow_pickle=False)
        found.labels.update(table["label"].tolist())
        size = retried(tar.file, tar.file.stat).size
        if len(table) != shard.samples:
            found.problems.append(
                f"{name}: has {len(table):,} samples, and the index says {shard.samples:,}"
            )
        if size not in (None, shard.bytes):
            found.problems.append(f"{name}: has {size:,} bytes, and the index says {shard.bytes:,}")
        elif verify:
            is_foreign = isinstance(shard, ForeignShard)
            with open_tar(tar) as members:
                check = _check_images if is_foreign else _check_members
                for problem in check(members, table, bands):
                    found.problems.append(f"{name}: {problem}")
            if not (is_foreign or found.problems):
                found.sound_shards.append(tar)
    except Missing as error:
        found.problems.append(f"No such file: {error}")
    except (OverLimit, TooDeep) as error:
        found.problems.append(f"{name}: {error}")
    except (tarfile.TarError, *BAD_GZIP) as error:
        found.problems.append(f"{name}: damaged tar: {error}")
    except OSError as error:
        found.problems.append(f"{error.filename or name}: {error.strerror}")
    return found


def _check_images(tar: tarfile.TarFile, table: np.ndarray, bands: int | None) -> Iterator[str]:
    """Read the images of another tool's tar in the order in which they are stored."""
    shapes: dict[int, tuple[int, ...]] = {}
    offsets, held = table["offset"], (-1, b"")
    for place in np.argsort(offsets, axis=None, kind="stable").tolist():
        number, side = divmod(place, offsets.shape[1])
        row = table[number]
        if (offset := int(row["offset"][side])) != held[0]:  # hard links share their bytes
            tar.fileobj.seek(offset)
            held = offset, tar.fileobj.read(int(row["size"][side]))
        if fault := _fault(held[1], row["crc32"][side], number, shapes, bands):
            yield f"sample {row['key'].decode()}: {fault}"


def _check_members(tar: tarfile.TarFile, table: np.ndarray, bands: int | None) -> Iterator[str]:
    """Hold each header of our own tar to the limits, and find the images where training would."""
    unseen = {int(offset): place for place, offset in np.ndenumerate(table["offset"])}
    shapes, faults, sources = dict[int, tuple[int, ...]](), dict[str, str](), {}
    for member in walk(tar):
        if place := unseen.pop(member.offset_data, None):
            number, data = place[0], read_field(member, tar)
            if fault := _fault(
                data,
                int(table["crc32"][place]),
                number,
                shapes,
                None if ".mask." in member.name else bands,
            ):
                faults.setdefault(table["key"][number].decode(), fault)
        elif member.name.endswith(".json"):
            if isinstance(about := read_json_field(member, tar), dict):
                sources[member.name.removesuffix(".json")] = f" ({about.get('source')})"
        else:
            check_image(member)
    for key, fault in faults.items():
        yield f"sample {key}{sources.get(key, '')}: {fault}"
    if unseen:
        yield f"damaged tar: no header for sample {table['key'][min(unseen.values())[0]].decode()}"


def _fault(
    data: bytes, crc32: int, sample: int, shapes: dict[int, tuple[int, ...]], bands: int | None
) -> str | None:
    """`shapes` has that of each sample's first image. `bands` is what the set's images have."""
    if zlib.crc32(data) != crc32:
        return "differs from the bytes that were indexed"
    try:
        image = measurements.decode(data)
        *shape, count = (image.values if image else decoding.decode(data)).shape
    except decoding.UnreadableImage as error:
        return str(error)
    if bands and not fits(count, bands) and (image or bands != 1):
        return f"it has {count} bands, and the index says {bands}"
    size = tuple(shape)
    return None if shapes.setdefault(sample, size) == size else "its two images differ in size"
