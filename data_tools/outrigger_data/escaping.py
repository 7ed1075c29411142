"""Escaping control characters and unencodable text, so that names are safe to print."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Control characters, line separators, overrides of the writing direction, and surrogates.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_ASCII = str.maketrans({"×": "x", "–": "-", "±": "+/-", "…": "..."})

RESPELL = "outrigger.respell"
"""An `errors` for encoders: our own symbols become ASCII, and other characters their escapes."""


def escaped(text: str) -> str:
    """Return `text` as one line, with `\\x1b` for an escape and `\\xe9` for a byte of a name."""
    return _UNSAFE.sub(_escape, text)


@contextmanager
def respelling() -> Iterator[None]:
    """Let the standard streams take any character. A batch job's locale may be ASCII."""
    streams = [s for s in (sys.stdout, sys.stderr) if isinstance(s, io.TextIOWrapper)]
    before = [stream.errors for stream in streams]
    for stream in streams:
        stream.reconfigure(errors=RESPELL)
    try:
        yield
    finally:
        for stream, errors in zip(streams, before, strict=True):
            with suppress(OSError):  # it flushes, and the reader may have gone
                stream.reconfigure(errors=errors)


def _escape(match: re.Match[str]) -> str:
    if "\udc80" <= match[0] <= "\udcff":  # how Python holds a name's bytes that are not UTF-8
        return f"\\x{ord(match[0]) & 0xFF:02x}"
    return ascii(match[0])[1:-1]


def _respell(error: UnicodeError) -> tuple[bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = escaped(error.object[error.start : error.end]).translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace"), error.end


codecs.register_error(RESPELL, _respell)


def as_text(word: object) -> str:
    """Return a path or a number as a word of a command line."""
    return os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word)


def printable(name: str | Path) -> str:
    """Spell the bytes of a file name that are not UTF-8 as `\\xe9`, for JSON and terminals."""
    return str(name).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
