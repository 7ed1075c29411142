"""A list on disk, for a source that can only be read in order but must be written shuffled."""

import pickle
import tempfile
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Generic, Self

from outrigger_data.process_pool import Item
from outrigger_data.shards.staging import needing_room


class Spool(Generic[Item]):
    """Its file has no name, so it goes with the process however that ends."""

    def __init__(self, out: Path) -> None:
        """It lies on the disk of `out`: the system's temporary folder may be memory."""
        home = next(folder for folder in (out, *out.absolute().parents) if folder.is_dir())
        self._file = tempfile.TemporaryFile(dir=home)  # noqa: SIM115
        self._out, self._starts = out, array("Q")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # closing tries again to write what a full disk refused
            self._file.close()

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, item: Item) -> None:
        with needing_room(self._out):
            self._starts.append(self._file.seek(0, 2))
            pickle.dump(item, self._file)
            self._file.flush()

    def __getitem__(self, number: int) -> Item:
        self._file.seek(self._starts[number])
        return pickle.load(self._file)
