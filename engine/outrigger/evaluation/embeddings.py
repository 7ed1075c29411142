"""The file that `outrigger embed` writes: a NumPy `.npz` archive with a row for each sample."""

import json
import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from outrigger.data.dataset import Dataset
from outrigger.evaluation.features import Features
from outrigger.evaluation.frozen import FrozenEncoder
from outrigger.runtime import collectives
from outrigger_data.errors import UserError
from outrigger_data.scanning import key_and_field
from outrigger_data.shard_sets import Tar, open_tar

log = logging.getLogger(__name__)

VERSION = 1
ROWS_WRITTEN_TOGETHER = 4096


def check_output(file: Path, overwrite: bool) -> None:
    if file.suffix != ".npz" or file.is_dir():
        raise UserError(f"--output {file} should name a NumPy archive, such as features.npz")
    if file.exists() and not overwrite:
        raise UserError(f"{file} exists; choose another name, or replace it with --overwrite")


def write_embeddings(
    encoder: FrozenEncoder, data: Dataset, file: Path, overwrite: bool, about: dict[str, Any]
) -> Features:
    """Write the sound samples in the data's order, from rank 0. A collective."""
    with ExitStack() as stack:
        # Opened first, so that a folder which cannot be written to costs no encoding.
        aside = stack.enter_context(_aside(file, overwrite)) if collectives.rank() == 0 else None
        keys, sources = _names(data)
        features = encoder.embed(data)
        positions, labels = features.everyones()
        chunks = (features.fetch(chunk) for chunk in positions.split(ROWS_WRITTEN_TOGETHER))
        if aside is None:
            for _ in chunks:  # fetching is how a rank hands its rows over
                pass
            return features

        archive = stack.enter_context(zipfile.ZipFile(aside, "w"))
        arrays = {
            "version": VERSION,
            "about": json.dumps(about),
            "classes": np.array(features.classes, str),
            "labels": labels.numpy(),
            "keys": [keys[position] for position in positions.tolist()],
            "sources": [sources[position] for position in positions.tolist()],
        }
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
        with archive.open("features.npy", "w", force_zip64=True) as member:
            shape = len(positions), features.values.shape[1]
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            for chunk in chunks:
                member.write(chunk.cpu().numpy().tobytes())
    return features


@contextmanager
def _aside(file: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Give a hidden file to write, which becomes `file` once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        check_output(file, overwrite)  # it may have appeared in the meantime
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _names(data: Dataset) -> tuple[list[str], list[str]]:
    """Every sample's key and source, by position. The ranks take a shard each at a time."""
    keys, sources = list[str](), list[str]()
    for first in range(0, len(data.tars), collectives.world_size()):
        own = []
        for tar in data.tars[first + collectives.rank() :][:1]:
            found = _read_sources(tar)
            stored = (key.decode() for key in data.table(tar)["key"])
            own = [(tar.prefix + key, found.get(key, "")) for key in stored]
        for names in collectives.all_gather_objects(own):
            keys += [key for key, _ in names]
            sources += [source for _, source in names]
    if missing := sources.count(""):
        log.warning("%d samples record no source; theirs is the empty string", missing)
    return keys, sources


def _read_sources(tar: Tar) -> dict[str, str]:
    """Our own shards record a `source`, and img2dataset's a `url`."""
    sources: dict[str, str] = {}
    # With `ignore_zeros`, a damaged header costs its own field and not the rest of the tar.
    with open_tar(tar, ignore_zeros=True) as members:
        for member in members:
            key, name = key_and_field(member.name)
            if name == "json" and member.isfile() and (field := members.extractfile(member)):
                with suppress(ValueError, KeyError, TypeError):  # counted by the caller
                    about = json.load(field)
                    source = about["source"] if "source" in about else about["url"]
                    sources.setdefault(key, str(source))
    return sources
