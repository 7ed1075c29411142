"""The checkpoint format: finding, verifying and reading. `training/checkpoint_saving.py` writes it.

A checkpoint is a folder of safetensors files and a manifest. Every tensor is whole and stored
under its name, so nothing in it depends on the ranks or the ZeRO stage that wrote it.
"""

import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from outrigger.checkpoint.best import read_best
from outrigger_data.errors import UserError
from outrigger_data.json_files import parse_json

if TYPE_CHECKING:  # a run folder is looked at before torch is imported
    from torch import Tensor

FORMAT = "outrigger-checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"

FILE_ELEMENTS = 1 << 24
"""A file holds about 64 MB, so that a large model spreads over many writers."""

PLACES = (
    *("data", "val_data", "output_dir", "cache_dir"),
    *("resume", "pretrained", "distill", "ds_config"),
)
"""Settings that say where files were. No result depends on the text, so a user may rewrite it."""

ATTEMPTS = 20
"""How many checkpoints a live run may prune under one reader."""

AllGather = Callable[[Any], list[Any]]
_all_gather: ContextVar[AllGather] = ContextVar("all_gather", default=lambda own: [own])


class DamagedCheckpoint(UserError):
    """A file of the checkpoint is missing, or is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    """Its files are mapped into memory, so it stays readable when its run prunes it."""

    path: Path
    manifest: dict[str, Any]
    _parts: "dict[str, dict[str, Tensor]]" = field(repr=False, compare=False)

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        manifest, file = _read_manifest(path), path
        parts: dict[str, dict[str, Tensor]] = {}
        files = {path / name: entry for name, entry in manifest["files"].items()}
        try:
            # The quick work comes first: once it is done, the files' names may go.
            with ExitStack() as stack:
                streams = {}
                for file, entry in files.items():
                    streams[file] = stack.enter_context(file.open("rb"))
                    parts.setdefault(entry["part"], {}).update(load_file(file))
                for file, entry in files.items():
                    if verify and _crc32(streams[file]) != entry["crc32"]:
                        raise DamagedCheckpoint(f"{file} has changed since it was written")
        except (OSError, RuntimeError, SafetensorError) as error:
            if not file.is_file():
                raise DamagedCheckpoint(f"{file} is missing") from error
            if isinstance(error, SafetensorError):
                raise DamagedCheckpoint(f"{file} has changed since it was written") from error
            raise
        return cls(path, manifest, parts)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def tensors(self, part: str) -> "dict[str, Tensor]":
        """Return one part by name: `student`, `teacher`, `method` or `optimizer.KEY`."""
        is_stored = any(entry["part"] == part for entry in self.manifest["files"].values())
        return dict(self._parts[part]) if is_stored else {}

    def take(self, part: str) -> "dict[str, Tensor]":
        """As `tensors`, but once: each file is unmapped when the caller drops its last tensor."""
        tensors = self.tensors(part)
        self._parts.pop(part, None)
        return tensors

    def close(self) -> None:
        """Unmap the files. While they are mapped, deleting them frees no space."""
        self._parts.clear()


def load_file(file: Path) -> "dict[str, Tensor]":
    import safetensors.torch

    return safetensors.torch.load_file(file)


def _read_manifest(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    damaged = DamagedCheckpoint(f"{file} is missing or damaged")
    try:
        manifest = parse_json(file.read_bytes(), file)
        name, version = manifest["format"], manifest["version"]
        if name != FORMAT or version > VERSION:
            raise UserError(
                f"{path} has format {name} {version}, and this release reads {FORMAT} up to "
                f"{VERSION}; upgrade Outrigger"
            )
        is_whole = manifest.keys() >= {"step", "settings", "encoder"} and all(
            entry.keys() >= {"part", "crc32"} for entry in manifest["files"].values()
        )
        if is_whole:
            _check_unedited(manifest, path)
    except OSError as error:
        if file.is_file():  # a fault of the disk or of permissions, which may pass
            raise
        raise damaged from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged from error
    if not is_whole:
        raise damaged
    return manifest


def manifest_bytes(manifest: dict[str, Any]) -> bytes:
    """Return the contents of `checkpoint.json`, with the checksum of its values."""
    stored = json.loads(json.dumps(manifest))
    return json.dumps(stored | {"crc32": _manifest_crc32(stored)}, indent=1).encode()


def _manifest_crc32(manifest: dict[str, Any]) -> int:
    """The same for any layout and order of keys, and for 3 as for 3.0, as `jq` rewrites it."""
    settings = {k: bool(v) if k in PLACES else v for k, v in manifest["settings"].items()}
    values = json.loads(
        json.dumps(manifest | {"settings": settings, "crc32": 0}), parse_float=_number
    )
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _check_unedited(manifest: dict[str, Any], folder: Path) -> None:
    """A manifest from before the checksum can only be held to its folder's name and its counts."""
    file, step = folder / MANIFEST, manifest["step"]
    is_changed = "crc32" in manifest and manifest["crc32"] != _manifest_crc32(manifest)
    if is_changed or not 0 <= manifest.get("engine", {}).get("updates", 0) <= step:
        raise DamagedCheckpoint(f"{file} has changed since it was written")
    if (named := re.fullmatch(r"step-(\d+)", folder.name)) and int(named[1]) != step:
        raise DamagedCheckpoint(f"{file} has step {step}, unlike its folder's name")


def checksum(file: Path) -> int:
    with file.open("rb") as stream:
        return _crc32(stream)


def _crc32(stream: io.BufferedReader) -> int:
    crc = 0
    while block := stream.read(1 << 24):
        crc = zlib.crc32(block, crc)
    return crc


def checkpoint_folders(run: Path) -> list[Path]:
    """Return the finished checkpoints of a run folder, oldest first."""
    home = run / "checkpoints"
    try:
        folders = list(home.iterdir()) if os.path.lexists(home) else []
    except OSError as error:
        link = f", a link to {home.readlink()}," if home.is_symlink() else ""
        raise UserError(
            f"{home}{link} cannot be read: {error.strerror}; mount its disk, or restore it"
        ) from error
    finished = [folder for folder in folders if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(finished, key=lambda folder: int(folder.name.removeprefix("step-")))


@contextmanager
def reading_together(all_gather: AllGather) -> Iterator[None]:
    """Make `find_checkpoint` a collective, which gives every rank the checkpoint of rank 0.

    Left to themselves, ranks that read a live run would each find another one the latest.
    """
    token = _all_gather.set(all_gather)
    try:
        yield
    finally:
        _all_gather.reset(token)


def find_checkpoint(path: Path, as_result: bool = False) -> Checkpoint | None:
    """Return the verified checkpoint at `path`, or a run folder's latest; None if it is neither.

    With `as_result`, a fine-tuning run gives its best checkpoint instead.
    """
    all_gather = _all_gather.get()
    chosen = all_gather(_chosen_within(path, as_result))[0]
    if chosen is None:
        return None
    for _ in range(ATTEMPTS):
        checkpoint, damage = None, None
        try:
            checkpoint = Checkpoint.open(path / chosen)
        except DamagedCheckpoint as error:
            damage = error
        if not (damages := list(filter(None, all_gather(damage)))):
            return checkpoint
        tried, chosen = chosen, all_gather(_chosen_within(path, as_result))[0]
        if chosen in (tried, None):  # else the run has saved another, and pruned this one
            raise DamagedCheckpoint(f"{damages[0]}; name another checkpoint, or restore this one")
    raise UserError(
        f"the run in {path} prunes its checkpoints faster than they can be read; pause it, and "
        "resume it with a larger --keep or --save-every"
    )


def _chosen_within(path: Path, as_result: bool) -> Path | None:
    """Return the way from `path` to its checkpoint. Each host may have a `path` of its own."""
    if (path / MANIFEST).exists():
        return Path()
    if as_result and (best := read_best(path)) and best.is_result:
        return best.path(Path())
    if folders := checkpoint_folders(path):
        return folders[-1].relative_to(path)
    if (path / "config.yaml").exists():
        raise UserError(f"the run in {path} has no checkpoint yet")
    return None
