"""The file that `outrigger embed` writes: a NumPy `.npz` archive with a row for each sample."""

import json
import logging
import os
import tarfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from rich.filesize import decimal

from outrigger.data.dataset import Dataset
from outrigger.evaluation.features import Features
from outrigger.evaluation.frozen_encoder import FrozenEncoder
from outrigger.runtime.distributed import collectives
from outrigger_data.durable_files import naming_if_full
from outrigger_data.errors import TooDeep, UserError
from outrigger_data.shards.shard_sets import Tar, open_tar
from outrigger_data.shards.tar_members import OverLimit, read_json_field, walk
from outrigger_data.shards.tar_scanning import key_and_field
from outrigger_data.storage.tar_streams import BAD_GZIP

log = logging.getLogger(__name__)

VERSION = 1
ROWS_WRITTEN_TOGETHER = 4096
STRING_BYTES_WRITTEN_TOGETHER = 1 << 20
NOTABLE_PADDING = 1 << 30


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
        arrays = {"version": VERSION, "about": json.dumps(about), "labels": labels.numpy()}
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
        _write_strings(archive, "classes", features.classes)
        _write_strings(archive, "keys", [keys[position] for position in positions.tolist()])
        _write_strings(archive, "sources", [sources[position] for position in positions.tolist()])
        shape = len(positions), features.values.shape[1]
        pieces = (chunk.cpu().numpy() for chunk in chunks)
        _write_pieces(archive, zipfile.ZipInfo("features.npy"), "<f4", shape, pieces)
    return features


def _write_strings(archive: zipfile.ZipFile, name: str, strings: Sequence[str]) -> None:
    """NumPy pads each to the longest, so the array is compressed, and is never whole in memory."""
    width = max(map(len, strings), default=0) or 1
    dtype = np.dtype(f"<U{width}")
    if 4 * (width * len(strings) - sum(map(len, strings))) > NOTABLE_PADDING:
        log.warning(
            "the longest of the %s has %s characters, so numpy.load will need %s for them",
            name,
            f"{width:,}",
            decimal(dtype.itemsize * len(strings)),
        )
    rows = max(1, STRING_BYTES_WRITTEN_TOGETHER // dtype.itemsize)
    pieces = (np.array(strings[n : n + rows], dtype) for n in range(0, len(strings), rows))
    entry = zipfile.ZipInfo(f"{name}.npy")
    entry.compress_type = zipfile.ZIP_DEFLATED
    _write_pieces(archive, entry, dtype.str, (len(strings),), pieces)


def _write_pieces(
    archive: zipfile.ZipFile,
    entry: zipfile.ZipInfo,
    descr: str,
    shape: tuple[int, ...],
    pieces: Iterable[np.ndarray],
) -> None:
    with archive.open(entry, "w", force_zip64=True) as member:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for piece in pieces:
            member.write(piece.tobytes())


@contextmanager
def _aside(file: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Give a hidden file to write, which becomes `file` once it is whole."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with naming_if_full(file), partial.open("wb") as stream:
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
        if (number := first + collectives.rank()) < len(data.tars):
            tar = data.tars[number]
            found = read_sources(tar)
            stored = (key.decode() for key in data.table(tar)["key"])
            own = [(tar.prefix + key, found.get(key, "")) for key in stored]
        for names in collectives.all_gather_objects(own):
            keys += [key for key, _ in names]
            sources += [source for _, source in names]
    if missing := sources.count(""):
        log.warning("%d samples record no source; theirs is the empty string", missing)
    return keys, sources


def read_sources(tar: Tar) -> dict[str, str]:
    """Our own shards record a `source`, and img2dataset's a `url`."""
    sources: dict[str, str] = {}
    try:
        # With `ignore_zeros`, a damaged header costs its own field and not the rest of the tar.
        with open_tar(tar, ignore_zeros=True) as members:
            for member in walk(members):
                key, name = key_and_field(member.name)
                about = read_json_field(member, members) if name == "json" else None
                if isinstance(about, dict):
                    source = about.get("source", about.get("url"))
                    if source is not None:  # the others are counted by the caller
                        sources.setdefault(key, str(source))
    except TooDeep as error:
        raise UserError(f"{tar.file}: {error}") from None
    except (tarfile.TarError, *BAD_GZIP) as error:
        problem = error if isinstance(error, OverLimit) else f"is damaged ({error})"
        raise UserError(f"{tar.file} {problem}; copy it again, or leave it out") from None
    return sources
