"""The checkpoint format: finding, verifying and reading. `training/saving.py` writes it.

A checkpoint is a folder of safetensors files and a manifest. Every tensor is whole and stored
under its name, so nothing in it depends on the ranks or the ZeRO stage that wrote it.
"""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from outrigger_data.errors import UserError

FORMAT = "outrigger-checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"

FILE_ELEMENTS = 1 << 24
"""A file holds about 64 MB, so that a large model spreads over many writers."""


class DamagedCheckpoint(UserError):
    """A file of the checkpoint is missing, or is not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            name, version = manifest["format"], manifest["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path / MANIFEST} is missing or damaged") from error
        if name != FORMAT or version > VERSION:
            raise UserError(
                f"{path} has format {name} {version}, and this release reads {FORMAT} up to "
                f"{VERSION}; upgrade Outrigger"
            )
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def verify(self) -> None:
        for name, expected in self.manifest["files"].items():
            file = self.path / name
            if not file.is_file():
                raise DamagedCheckpoint(f"{file} is missing")
            if checksum(file) != expected["crc32"]:
                raise DamagedCheckpoint(f"{file} has changed since it was written")

    def tensors(self, part: str) -> dict[str, Tensor]:
        """Return one part by name: `student`, `teacher`, `method` or `optimizer.KEY`."""
        tensors: dict[str, Tensor] = {}
        for name, entry in self.manifest["files"].items():
            if entry["part"] == part:
                tensors |= load_file(self.path / name)
        return tensors


def checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def checkpoint_folders(run: Path) -> list[Path]:
    """Return the finished checkpoints of a run folder, oldest first."""
    folders = (run / "checkpoints").glob("step-*")
    finished = [folder for folder in folders if re.fullmatch(r"step-\d+", folder.name)]
    return sorted(finished, key=lambda folder: int(folder.name.removeprefix("step-")))


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Return the verified checkpoint at `path`, or a run folder's latest; None if it is neither."""
    if not (path / MANIFEST).exists():
        if folders := checkpoint_folders(path):
            path = folders[-1]
        elif (path / "config.yaml").exists():
            raise UserError(f"the run in {path} has no checkpoint yet")
        else:
            return None
    checkpoint = Checkpoint.open(path)
    checkpoint.verify()
    return checkpoint
