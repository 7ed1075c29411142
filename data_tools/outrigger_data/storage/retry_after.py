"""Retry-After: the pauses that servers ask for, shared by a user's processes on the machine.

Each server has an empty file, whose modification time is the end of its latest pause.
"""

import fcntl
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from urllib.parse import urlsplit

from outrigger_data.errors import UserError
from outrigger_data.storage.stores import TransientError

LONGEST_WAIT = 20 * 60.0
"""Less than the 30 minutes for which the other ranks wait in a collective."""


class Paused(TransientError):
    """A server has asked for no requests before `until`, in seconds since the epoch."""

    def __init__(self, server: str, until: float) -> None:
        super().__init__(server, until)
        self.server, self.until = server, until


def server_of(url: str) -> str:
    """Return the scheme, host and port of `url`, which hold no credentials."""
    parts = urlsplit(url)
    default = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2].lower().removesuffix(default)}"


def check(server: str) -> None:
    """Raise `Paused` if the server may not be asked now."""
    if (until := end_of_pause(server)) > time.time():
        raise Paused(server, until)


def obey(server: str, status: int, headers: Mapping[str, str]) -> None:
    """If this reply asks for a pause, begin it and raise `Paused`."""
    if status != 429 and status < 500:
        return
    seconds = _seconds_asked({name.lower(): value for name, value in headers.items()})
    if seconds > LONGEST_WAIT:
        raise UserError(
            f"{server} asks for a pause of {seconds:,.0f} s (HTTP {status}), over the limit of "
            f"{LONGEST_WAIT:,.0f} s; run again after it, or copy the shards elsewhere"
        )
    if seconds > 0:
        pause(server, time.time() + max(seconds, 1))
        check(server)


def pause(server: str, until: float) -> None:
    """Let no one ask the server before `until`. A pause is never shortened."""
    file = _file(server)
    try:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with file.open("ab") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            try:
                if until > os.fstat(held.fileno()).st_mtime:
                    os.utime(held.fileno(), (until, until))
            finally:
                fcntl.flock(held, fcntl.LOCK_UN)  # closing would not do if a fork holds it too
    except OSError as error:
        raise UserError(
            f"{file.parent} cannot record the pause that {server} asks for ({error.strerror}); "
            "set TMPDIR to another folder"
        ) from None


def end_of_pause(server: str) -> float:
    """Return when the server's latest pause ends or ended, or 0 if it has had none."""
    with suppress(OSError):
        status = _file(server).stat()
        if status.st_uid == os.getuid():
            return status.st_mtime
    return 0


def _file(server: str) -> Path:
    name = hashlib.sha256(ascii(server).encode()).hexdigest()[:32]
    return Path(tempfile.gettempdir(), f"outrigger-retry-after-{os.getuid()}", name)


def _seconds_asked(headers: dict[str, str]) -> float:
    """Unlike urllib3's parser, this reads a date by the server's clock, and knows RateLimit."""
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if date := _timestamp(asked):
        return date - (_timestamp(headers.get("date", "")) or time.time())
    # The Hugging Face Hub gives what remains of a quota and when it is renewed: "api";r=0;t=55
    renewals = re.findall(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))
    return max(map(float, renewals), default=0)


def _timestamp(date: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None
