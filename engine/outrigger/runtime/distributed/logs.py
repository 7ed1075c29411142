"""Logging: ours goes to rank 0's terminal, and every rank's to the run's log file."""

import fcntl
import io
import logging
import logging.handlers
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, cast

from outrigger_data.escaping import escaped
from outrigger_data.storage.redaction import with_urls_redacted
from outrigger_data.terminal import PlainConsole


class _Detachable:
    """A terminal or pipe whose reader may go. The run must still reach its checkpoint."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self.stream.write(text)
            self.stream.flush()

    def flush(self) -> None:
        pass


console = PlainConsole(file=cast(IO[str], _Detachable(sys.stdout)))
"""The terminal. It stays the terminal after `start` has taken over `sys.stdout`."""

# Holds what is said before the run folder is known.
_relay = logging.handlers.MemoryHandler(capacity=1, flushOnClose=False)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        line = "warning: " * warns + escaped(with_urls_redacted(record.getMessage()))
        console.print(line, style="yellow" if warns else None)


class _Chatter(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            logging.getLogger("stdout").warning(text.rstrip())
        return len(text)


class _SharedFile(logging.handlers.WatchedFileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        """On NFS, hosts that append without a lock write over each other's lines."""
        with suppress(OSError):
            self.reopenIfNeeded()  # a log that was deleted is begun again
        self._lock_file(fcntl.LOCK_EX)
        with suppress(OSError):
            logging.FileHandler.emit(self, record)
        self._lock_file(fcntl.LOCK_UN)

    def format(self, record: logging.LogRecord) -> str:
        """A log is read in a terminal too, and a library's words may quote a whole URL."""
        return "\n".join(map(escaped, with_urls_redacted(super().format(record)).split("\n")))

    def _lock_file(self, how: int) -> None:
        with suppress(OSError):  # some file systems have no locks
            if self.stream:
                fcntl.lockf(self.stream, how)

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # a full disk is reported once, by whatever cannot do without it


def start(rank: int) -> None:
    """Call before importing DeepSpeed, which binds its logger to `sys.stdout` on import."""
    ours = logging.getLogger("outrigger")
    ours.setLevel(logging.DEBUG)
    if rank == 0:
        ours.addHandler(_Terminal(logging.INFO))
    logging.getLogger().addHandler(_relay)
    logging.captureWarnings(True)
    sys.stdout = _Chatter()


@contextmanager
def only_to_standard_error() -> Iterator[None]:
    """In place of `start`, for a command whose standard output is its result."""
    ours, handler = logging.getLogger("outrigger"), _Terminal(logging.INFO)
    before = console.file, ours.level
    console.file = sys.stderr
    ours.setLevel(logging.DEBUG)
    ours.addHandler(handler)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(before[1])
        console.file = before[0]


@contextmanager
def writing_to(file: Path, rank: int) -> Iterator[None]:
    """Append to `file`, starting with what has been said so far."""
    handler = _SharedFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(levelname)s %(message)s"))
    _relay.setTarget(handler)
    _relay.flush()
    try:
        yield
    except BaseException:
        logging.getLogger(__name__).debug("the run stopped", exc_info=True)
        raise
    finally:
        _relay.setTarget(None)
        with suppress(OSError):
            handler.close()
