"""The places that a file can be in. Each makes one attempt; `transfer` does the retrying.

No message here quotes a library or a command, since their words may hold credentials.
"""

import logging
import os
import re
import select
import signal
import subprocess
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

from outrigger_data.errors import UserError
from outrigger_data.redaction import PIPE, without_secrets
from outrigger_data.threads import Threads
from outrigger_data.workers import Result

URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
CHUNK = 1 << 20
Chunks = Generator[bytes, None, None]


class Missing(UserError):
    """There is no such file."""


class Setback(Exception):
    """A failure that may pass."""


class Facts(NamedTuple):
    size: int | None
    stamp: str | None
    """Changes when the file does. None if only reading all of it would tell."""
    seekable: bool


@dataclass(frozen=True, slots=True)
class File:
    address: str = field(repr=False)
    """As typed, with any credentials. `str` gives what may be shown."""
    patience: float
    """For how many seconds failures are retried."""

    def __str__(self) -> str:
        return without_secrets(self.address)

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    @property
    def stall_seconds(self) -> float:
        return self.patience / 4

    def identity(self) -> str:
        """The same for two spellings of one file. Never to be shown or stored as it is."""
        return str(self)

    def child(self, name: str) -> Self:
        return replace(self, address=f"{self.address.rstrip('/')}/{name}")

    def look(self) -> Facts:
        raise NotImplementedError

    def pieces(self, start: int, end: int | None) -> Chunks:
        """Give the bytes from `start`, up to `end` or beyond. Raises `Unseekable` if it cannot."""
        raise NotImplementedError


class Unseekable(Exception):
    """The file can be read only from its start."""


def _within(seconds: float, action: Callable[..., Result], *arguments: Any) -> Result:
    """A library's time-out, where it has one, starts again with each byte."""
    try:
        return Threads(1).submit(action, *arguments).result(seconds)
    except TimeoutError:
        raise Setback(f"no answer came in {seconds:g} s") from None


class Local(File):
    __slots__ = ()

    def __str__(self) -> str:
        return self.address

    def identity(self) -> str:
        return os.path.realpath(self.address)

    def child(self, name: str) -> Self:
        return type(self)(os.path.join(self.address, name), self.patience)  # noqa: PTH118  (faster)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with Path(self.address).open("rb", buffering=0) as file:
                yield file
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{self} is missing") from None

    def look(self) -> Facts:
        with self.opened() as file:
            status = os.fstat(file.fileno())
            # Copies keep their times, and tars are padded to the same few sizes.
            head = zlib.crc32(file.read(1 << 16))
        return Facts(status.st_size, f"{status.st_mtime_ns} {head}", True)

    def pieces(self, start: int, end: int | None) -> Chunks:
        with self.opened() as file:
            file.seek(start)
            yield from iter(lambda: file.read(CHUNK), b"")


class Http(File):
    """Not through fsspec, which reports a 503 as a missing file and takes a 200 for a range."""

    __slots__ = ()
    PROBE = 1024

    def child(self, name: str) -> Self:
        path, mark, query = self.address.partition("?")
        return replace(self, address=f"{path.rstrip('/')}/{quote(name)}{mark}{query}")

    def look(self) -> Facts:
        return _within(2 * self.stall_seconds, self._probe)

    def _probe(self) -> Facts:
        with self._get(0, self.PROBE) as reply:  # a signed URL is not good for HEAD
            headers, seekable = reply.headers, reply.status_code != 200
            head = zlib.crc32(reply.raw.read(self.PROBE))
        length = headers.get("Content-Range" if seekable else "Content-Length", "")
        size = int(total) if (total := length.rpartition("/")[2]).isdecimal() else None
        version = headers.get("ETag") or headers.get("Last-Modified")
        return Facts(size, f"{version} {head}" if version else None, seekable)

    def pieces(self, start: int, end: int | None) -> Chunks:
        with self._get(start, end) as reply:
            if reply.status_code == 416:  # the file ends before `start`
                return
            if start and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                raise Unseekable
            yield from iter(lambda: reply.raw.read1(CHUNK), b"")

    @contextmanager
    def _get(self, start: int, end: int | None) -> Iterator[Any]:
        import requests  # slow to import, seldom needed
        import urllib3

        headers = {"Accept-Encoding": "identity"}
        if start or end:
            headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"
        try:
            parts = urlsplit(self.address)
            account = unquote(parts.username or "").encode(), unquote(parts.password or "").encode()
            with _session(os.getpid()).get(
                parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(),
                auth=account if any(account) else None,
                headers=headers,
                stream=True,
                timeout=self.stall_seconds,
            ) as reply:
                self._check(reply.status_code)
                yield reply
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
            raise Setback(f"nothing came for {self.stall_seconds:g} s") from None
        except (ValueError, requests.TooManyRedirects) as error:
            raise UserError(
                f"{self} is not a usable URL ({type(error).__name__}); in a password, write "
                "/ ? # and @ as %2F %3F %23 and %40"
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UserError(
                    f"the certificate of {self} is not trusted; name its authority's file in "
                    "REQUESTS_CA_BUNDLE"
                ) from None
            cut = not isinstance(error, requests.RequestException)
            raise Setback("the connection was cut" if cut else "the connection failed") from None

    def _check(self, status: int) -> None:
        if status in (404, 410):
            raise Missing(f"{self} is missing (HTTP {status})")
        if status in (401, 403):
            raise UserError(
                f"{self} refuses access (HTTP {status}); give credentials in the URL or in "
                "~/.netrc. Run files and indexes keep none"
            )
        if status in (408, 425, 429) or status >= 500:
            raise Setback(f"HTTP {status}")
        if status not in (200, 206, 416):
            raise UserError(f"{self} cannot be fetched: HTTP {status}")


@cache
def _session(process: int) -> Any:
    """A forked worker must not speak on its parent's connections."""
    import requests

    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its warnings quote whole URLs
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


class Bucket(File):
    """Anything that fsspec opens: s3://, gs://, az://, hf:// and more."""

    __slots__ = ()
    PART = 8 << 20
    VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")

    def look(self) -> Facts:
        info = self._call(lambda system, path: system.info(path))
        if info["type"] == "directory":
            raise Missing(f"{self} is missing")
        version = next((str(info[key]) for key in self.VERSIONS if info.get(key)), None)
        return Facts(info["size"], version, True)

    def pieces(self, start: int, end: int | None) -> Chunks:
        end = self.look().size or 0 if end is None else end
        for first in range(start, end, self.PART):
            last = min(first + self.PART, end)
            piece = self._part(first, last)
            yield piece
            if len(piece) < last - first:
                return

    def matches(self) -> list[Self]:
        """Return the files that the address matches as a glob."""
        scheme, _, rest = self.address.partition("://")
        paths = self._call(lambda system, path: system.glob(path), self.patience * 5)
        # Some systems' paths begin with the bucket, and others' after the host.
        host = rest.partition("/")[0]
        return [replace(self, address=f"{scheme}://{host * p.startswith('/')}{p}") for p in paths]

    def _part(self, start: int, end: int) -> bytes:
        return self._call(lambda system, path: system.cat_file(path, start=start, end=end))

    def _call(self, action: Callable[..., Any], seconds: float | None = None) -> Any:
        scheme, _, rest = self.address.partition("://")
        root, seconds = f"{scheme}://{rest.partition('/')[0]}", seconds or self.patience / 2
        if scheme in ("s3", "s3a", "gs", "gcs") and str(self) != self.address and "@" in rest:
            raise UserError(f"{self} takes its credentials from the environment, not from the URL")
        try:
            system = _file_system(os.getpid(), root, self.stall_seconds)
        except (ImportError, ValueError) as error:
            how = "pip install s3fs" if scheme == "s3" else self._quote(error)
            raise UserError(f"{self} cannot be opened: {how}") from None
        try:
            return _within(seconds, action, system, system._strip_protocol(self.address))
        except FileNotFoundError:
            raise Missing(f"{self} is missing") from None
        except Setback:
            raise
        except Exception as error:  # each system has its own dozen types
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise UserError(
                    f"{self} refuses access ({self._quote(error)}); check the credentials in "
                    "the environment"
                ) from None
            if "range is not satisfiable" in str(error):
                return b""
            raise Setback(self._quote(error)) from None

    def _quote(self, error: Exception) -> str:
        words = without_secrets(str(error).partition("\n")[0]) if str(self) == self.address else ""
        return f"{type(error).__name__}: {words}".removesuffix(": ")


@cache
def _file_system(process: int, root: str, stall_seconds: float) -> Any:
    """Kept for ever: a forked worker that dropped its parent's would close the parent's sockets."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True}
    if is_s3 := root.startswith(("s3://", "s3a://")):
        limits = {"read_timeout": stall_seconds, "connect_timeout": stall_seconds}
        limits |= {"max_pool_connections": 64}
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {**limits, "retries": {"total_max_attempts": 1}, **own}
        options["use_listings_cache"] = False
    system = fsspec.url_to_fs(root, **options)[0]
    if is_s3:
        system.retries = 1  # ours are logged, and have a deadline
    return system


class Pipe(File):
    """The output of a shell command."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return next(iter(re.findall(r"[\w.-]+\.(?:tar|tgz)[\w.]*", str(self))[::-1]), "")

    def identity(self) -> str:
        return f"{Path.cwd()} {self.address}"

    def look(self) -> Facts:
        return Facts(None, None, False)

    def pieces(self, start: int, end: int | None) -> Chunks:
        if start:
            raise Unseekable
        run = partial(subprocess.Popen, shell=True, stdout=subprocess.PIPE, stderr=DEVNULL)
        with (
            # The command has a group of its own, so that it outlasts a request to stop. The
            # group's leader ends it when this process goes, even by SIGKILL.
            run("read _; kill -9 0", stdin=subprocess.PIPE, process_group=0) as leader,
            run(self.address[len(PIPE) :], stdin=DEVNULL, process_group=leader.pid) as process,
        ):
            assert process.stdout
            output = select.poll()
            output.register(process.stdout, select.POLLIN)
            try:
                while output.poll(1000 * self.stall_seconds):
                    if not (piece := os.read(process.stdout.fileno(), CHUNK)):
                        with suppress(subprocess.TimeoutExpired):
                            process.wait(self.stall_seconds)
                        break
                    yield piece
            finally:
                status = process.poll()
                os.killpg(leader.pid, signal.SIGKILL)
        if status is None:
            raise Setback(f"nothing came for {self.stall_seconds:g} s")
        if status in (126, 127):
            raise UserError(f"{self} names a program that cannot be run (status {status})")
        if status:
            raise Setback(f"the command ended with status {status}; run it yourself to see why")


def file_at(address: str, patience: float) -> File:
    """Return the file at a path or URL. Never a command: those come only from the user."""
    if not (url := URL.match(address)):
        return Local(address, patience)
    return (Http if url[1].lower() in ("http", "https") else Bucket)(address, patience)
