"""The run folder's logs. Losing one must not lose the training."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


@contextmanager
def dispensable(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a warning."""
    try:
        yield
    except OSError as error:
        log.warning("%s could not be written: %s; the run goes on", path, error.strerror or error)


class LogFile:
    """Appends to whatever has its name: a file that was deleted or moved is begun again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: FileIO | None = None
        self._has_failed = False

    def write(self, data: bytes) -> None:
        if self._file and not self._has_its_name(self._file):
            log.warning("%s was deleted or replaced, so it may lack the earlier steps", self.path)
            self.close()
        # It is tried at every step, but warned of once.
        with suppress(OSError) if self._has_failed else dispensable(self.path):
            self._has_failed = True
            if not self._file:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("ab", buffering=0)
            while data:
                data = data[self._file.write(data) :]
            self._has_failed = False

    def write_record(self, values: dict[str, Any]) -> None:
        self.write(json.dumps(values).encode() + b"\n")

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with dispensable(self.path):
                file.close()

    def _has_its_name(self, file: FileIO) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), self.path.stat())
        except OSError:
            return False
