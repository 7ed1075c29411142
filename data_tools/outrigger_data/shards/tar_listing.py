"""The tars that a folder or a pattern stands for, and the index that `outrigger index` writes."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from outrigger_data.durable_files import write_whole
from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.json_files import parse_json
from outrigger_data.shards import index
from outrigger_data.shards.index import INDEX, OFFSETS_VERSION
from outrigger_data.shards.shard_sets import ForeignShard, ShardSet, Tar
from outrigger_data.shards.staging import STAGING
from outrigger_data.storage.access import Access
from outrigger_data.storage.cache import key_of
from outrigger_data.storage.data_patterns import TABLES, describe, file_at, in_order, tars_in
from outrigger_data.storage.http_client import Http
from outrigger_data.storage.pipe_files import Pipe
from outrigger_data.storage.retrying import read_all, retried
from outrigger_data.storage.stores import URL, File, Local, Missing

FORMAT = "outrigger-adopted-shards"
VERSION = 1


@dataclass(frozen=True)
class Listing:
    """Other people's tars, before it is known whether they need indexing."""

    name: str
    files: list[File]
    image_key: str | None
    indexed: dict[File, Tar] = field(default_factory=dict)
    """What a stored index says of some of them, which may be out of date."""
    pixels: PixelFormat | None = None
    """The format in that index."""

    def format_of(self, tars: list[Tar]) -> PixelFormat | None:
        """The stored format holds while any of the tars is as it was indexed."""
        known = {tar.shard.offsets_crc32 for tar in self.indexed.values()}
        return self.pixels if any(tar.shard.offsets_crc32 in known for tar in tars) else None


@dataclass(frozen=True)
class ImageFolder:
    """A local folder with no index and no tars, which has to be sharded."""

    folder: Local

    @property
    def name(self) -> str:
        return str(self.folder)


Found = ShardSet | Listing | ImageFolder


def list_tars(files: list[File], access: Access) -> Listing:
    indexed: dict[File, Tar] = {}
    formats = set()
    for parent in {Path(file.address).parent for file in files if isinstance(file, Local)}:
        folder = Local(str(parent), access.patience)
        with suppress(UserError, OSError):  # it was not asked for, and would only save time
            stored = _stored_index(folder)
            if stored.get("format") == FORMAT and stored.get("image_key") == access.image_key:
                indexed |= (listing := _read(folder, stored, access)).indexed
                formats.add(listing.pixels)
    pixels = formats.pop() if len(formats) == 1 else None
    return Listing(describe(files), files, access.image_key, indexed, pixels)


def list_folder(folder: File, access: Access, anew: bool = False) -> Found:
    """With `anew`, a tar that is gone from an indexed folder is no longer part of it."""
    stored = _stored_index(folder)
    if stored.get("format") == index.FORMAT:
        return _own_set(folder, stored)
    if stored.get("format") == FORMAT:
        return _read(folder, stored, access, anew)
    if isinstance(folder, Local) and Path(folder.address, STAGING).exists():
        raise UserError(f"{folder} is not a finished data set; run `outrigger shard` again")
    if files := tars_in(folder):
        return Listing(str(folder), files, access.image_key)
    if isinstance(folder, Local):
        return ImageFolder(folder)
    raise UserError(_why_no_data(folder))


def _stored_index(folder: File) -> dict[str, Any]:
    """Another tool's index.json, which is just a stray file, has another format or none."""
    if isinstance(folder, Local) and not Path(folder.address).is_dir():
        raise UserError(f"{folder} is not a folder, a tar, or a pattern that matches tars")
    try:
        with index.parsing(file := folder.child(INDEX)):
            stored = parse_json(read_all(file).decode("utf-8-sig", "replace"), file)
    except Missing:
        return {}
    return stored if isinstance(stored, dict) else {}


def check_no_deeper_tars(folder: Path, larger_than: int) -> None:
    """Raise if the tars in its subfolders outweigh its images, which may then be previews."""
    tars = [*sorted(folder.glob("*/*.tar*")), *sorted(folder.glob("*/*/*.tar*"))]
    if tars and sum(tar.stat().st_size for tar in tars if tar.exists()) >= larger_than:
        one, every = map(shlex.quote, (str(tars[0].parent), f"{folder}/**/*.tar*"))
        raise UserError(
            f"{folder} has tars only in its subfolders; name those that you mean, such "
            f"as {one}, or all of them with {every}"
        )


def _why_no_data(folder: File) -> str:
    if isinstance(folder, Http):
        return (
            f"{folder} has no {INDEX}, and HTTP cannot list files; name the tars, as in "
            "'.../shard-{0000..0099}.tar'"
        )
    return (
        f"{folder} has no {INDEX} and no tars, so it is not a finished data set; "
        "make one with `outrigger shard folder IMAGES OUT`"
    )


def _own_set(folder: File, stored: dict[str, Any]) -> ShardSet:
    with index.parsing(folder.child(INDEX)):
        about = index.contents(stored, folder.child(INDEX))
        tars = [Tar(s, folder.child(s.name), folder.child(s.offsets)) for s in about.pop("shards")]
    if not isinstance(folder, Local):
        seekable = retried(tars[0].file, tars[0].file.stat).seekable
        tars = [
            replace(tar, seekable=seekable, key=key_of(str(tar.file), tar.shard)) for tar in tars
        ]
    return ShardSet(str(folder), tars=tars, **about)


def _read(folder: File, stored: dict[str, Any], access: Access, anew: bool = False) -> Listing:
    with index.parsing(folder.child(INDEX)):
        index.check_header(stored, folder.child(INDEX), FORMAT, VERSION)
        indexed = {}
        for shard in map(ForeignShard.from_entry, stored["shards"]):
            # A name is never a command, and a remote index reaches only its own folder.
            elsewhere = isinstance(folder, Local) and URL.match(shard.name)
            file = file_at(shard.name, folder.patience) if elsewhere else folder.child(shard.name)
            indexed[file] = Tar(shard, file, folder.child(shard.offsets))
        files, image_key = list(indexed), stored["image_key"]
        if not isinstance(image_key, str | None):
            raise ValueError(f"its image_key is {image_key!r}")
        pixels, _ = index.stored_pixels(stored)
        if stored["whole_folder"] and not isinstance(folder, Http):
            files = in_order({*tars_in(folder), *(() if anew else files)})
    if access.image_key not in (None, image_key):
        return Listing(str(folder), files, access.image_key)
    return Listing(str(folder), files, image_key, indexed, pixels)


def check_destination(out: Path, listing: Listing) -> None:
    if any(isinstance(file, Pipe) for file in listing.files):
        raise UserError(
            "an index never holds a command, so pipe: shards cannot have --output; without it, "
            "their index is kept in the cache"
        )
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give a folder for the index")
    if (out / INDEX).exists() and not holds_foreign_index(out):
        raise UserError(
            f"{out / INDEX} was not written by `outrigger index`; choose another --output"
        )


def holds_foreign_index(folder: Path) -> bool:
    with suppress(OSError), (folder / INDEX).open("rb") as file:
        return FORMAT.encode() in file.read(100)  # even if the rest is damaged
    return False


def write_index(
    out: Path, tars: list[Tar], image_key: str | None, pixels: PixelFormat | None
) -> None:
    """Tables are named for their contents, so the old index is good until the new one is."""
    shards, inside = [], set()
    for tar in tars:
        name = str(tar.file)
        if isinstance(tar.file, Local) and Path(name).parent.resolve() == out.resolve():
            inside.add(name := tar.file.name)
        table = f"{TABLES}/{key_of(name, tar.shard.offsets_crc32)}.npy"
        write_whole(out / table, tar.table_bytes())
        shards.append(replace(tar.shard, name=name, offsets=table))
    present = {file.name for file in tars_in(Local(os.fspath(out), 0))}
    stored = {
        "format": FORMAT,
        "version": VERSION,
        "offsets_version": OFFSETS_VERSION,
        "image_key": image_key,
        "whole_folder": len(inside) == len(tars) and inside == present,
        "samples": sum(shard.samples for shard in shards),
        **({"pixels": pixels.to_dict()} if pixels else {}),
        "shards": [asdict(shard) for shard in shards],
    }
    write_whole(out / INDEX, (json.dumps(stored, indent=1) + "\n").encode())
    for old in set((out / TABLES).glob("*.npy")) - {out / shard.offsets for shard in shards}:
        old.unlink()
