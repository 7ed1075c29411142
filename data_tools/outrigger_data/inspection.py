"""Counting what a data set holds, and checking its files against its index."""

import io
import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from outrigger_data import images
from outrigger_data.conversion import Observer
from outrigger_data.index import NO_LABEL, Index, Shard
from outrigger_data.workers import ordered_map


@dataclass
class Findings:
    labels: Counter[int] = field(default_factory=Counter)
    """How many samples have each label, `NO_LABEL` among them."""
    problems: list[str] = field(default_factory=list)


def inspect(
    index: Index, *, verify: bool = False, workers: int = 0, observer: Observer | None = None
) -> Findings:
    """Check each shard's size and table. With `verify`, also read and decode every image."""
    findings = Findings()
    # Without its list of shards, the index is cheap to send to a worker.
    check = partial(_check_shard, Index(index.folder, index.kind, [], []), verify)
    workers = min(workers, len(index.shards), index.samples // 100) if verify else 0
    with closing(ordered_map(check, index.shards, workers)) as results:
        for found in (observer or Observer()).track(results, len(index.shards), "checking shards"):
            findings.labels.update(found.labels)
            findings.problems += found.problems
    return findings


def _check_shard(index: Index, verify: bool, shard: Shard) -> Findings:
    found = Findings()
    try:
        stored = (index.folder / shard.offsets).read_bytes()
        if zlib.crc32(stored) != shard.offsets_crc32:
            return Findings(problems=[f"{shard.offsets}: differs from the table that was written"])
        table = np.load(io.BytesIO(stored), allow_pickle=False)
        found.labels.update(table["label"].tolist())
        size = (index.folder / shard.name).stat().st_size
        if len(table) != shard.samples:
            found.problems.append(
                f"{shard.name}: has {len(table):,} samples, and the index says {shard.samples:,}"
            )
        if size != shard.bytes:
            found.problems.append(
                f"{shard.name}: has {size:,} bytes, and the index says {shard.bytes:,}"
            )
        elif verify:
            with tarfile.open(index.folder / shard.name, "r:") as tar:
                for problem in _check_samples(tar, table):
                    found.problems.append(f"{shard.name}: {problem}")
    except OSError as error:
        found.problems.append(f"{error.filename or shard.name}: {error.strerror}")
    except tarfile.TarError as error:
        found.problems.append(f"{shard.name}: damaged tar: {error}")
    return found


def _check_samples(tar: tarfile.TarFile, table: np.ndarray) -> Iterator[str]:
    """Walk the tar as stock webdataset does, and compare it with what training's table says."""
    samples = groupby(tar, key=lambda member: member.name.partition(".")[0])
    for row in table:
        key, members = next(samples, (None, iter(())))
        if key != row["key"].decode():
            yield f"damaged tar: no header for sample {row['key'].decode()}"
            return
        fields, at = {}, {}
        for member in members:
            file = tar.extractfile(member)
            data = file.read() if file else b""
            fields[member.name.partition(".")[2]] = at[member.offset_data] = data
        try:
            source = json.loads(fields["json"])["source"]
            label = int(fields.get("cls", NO_LABEL))
        except (KeyError, ValueError, TypeError):
            yield f"sample {key}: its json or cls field is damaged"
            continue
        encoded = [at.get(offset, b"") for offset in row["offset"].tolist()]
        if label != row["label"]:
            yield f"sample {key} ({source}): has label {label}, and its table says {row['label']}"
        elif list(map(zlib.crc32, encoded)) != row["crc32"].tolist():
            yield f"sample {key} ({source}): differs from the bytes that were written"
        else:
            try:
                if len({images.decode(data).shape for data in encoded}) > 1:
                    yield f"sample {key} ({source}): its two images differ in size"
            except images.UnreadableImage as error:
                yield f"sample {key} ({source}): {error}"
