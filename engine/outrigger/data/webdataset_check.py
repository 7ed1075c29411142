"""Reading our shards with the `webdataset` library, to show that it finds what the index says."""

import io
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest
from typing import Any

import numpy as np

from outrigger_data.json_files import parse_json
from outrigger_data.process_pool import ordered_map
from outrigger_data.progress import Observer
from outrigger_data.shards.index import NO_LABEL
from outrigger_data.shards.shard_sets import Tar
from outrigger_data.storage.tar_streams import tar_stream

# Each worker imports torch, which takes seconds and hundreds of megabytes.
SAMPLES_A_WORKER = 20_000
MOST_WORKERS = 8


def webdataset_problems(tars: list[Tar], workers: int, observer: Observer) -> list[str]:
    """The library believes any header, so these must be tars in which `inspect` found no fault."""
    samples = sum(tar.shard.samples for tar in tars)
    workers = min(workers, MOST_WORKERS, len(tars), samples // SAMPLES_A_WORKER)
    with closing(ordered_map(_problems_of, tars, workers)) as results:
        found = observer.track(results, len(tars), "reading with webdataset")
        return [problem for problems in found for problem in problems]


def _problems_of(tar: Tar) -> list[str]:
    from webdataset.tariterators import group_by_keys, tar_file_expander  # imports torch

    table, problems = np.load(io.BytesIO(tar.table_bytes()), allow_pickle=False), list[str]()
    with tar_stream(tar.file) as stream:
        # Fields stay bytes. The library's decoders would unpickle some, by their extensions.
        samples = group_by_keys(tar_file_expander([{"url": tar.shard.name, "stream": stream}]))
        try:
            problems += _differences(samples, table)
        except (tarfile.TarError, ValueError) as error:
            problems.append(f"webdataset cannot read it: {str(error.args[0]).partition(' @ ')[0]}")
    return [f"{tar.shard.name}: {problem}" for problem in problems]


def _differences(samples: Iterator[dict[str, Any]], table: np.ndarray) -> Iterator[str]:
    for sample, row in zip_longest(samples, table):
        if row is None:
            yield f"damaged tar: sample {sample['__key__']} is not in its table"
            return
        if (key := row["key"].decode()) != (sample and sample["__key__"]):
            yield f"damaged tar: no header for sample {key}"
            return
        try:
            source = parse_json(sample["json"], key)["source"]
            label = int(sample.get("cls", NO_LABEL))
        except (KeyError, ValueError, TypeError):
            yield f"sample {key}: its json or cls field is damaged"
            continue
        checksums = {zlib.crc32(data) for data in sample.values() if isinstance(data, bytes)}
        if label != row["label"]:
            yield f"sample {key} ({source}): has label {label}, and its table says {row['label']}"
        elif not checksums.issuperset(row["crc32"].tolist()):
            yield f"sample {key} ({source}): webdataset finds other images than its table does"
