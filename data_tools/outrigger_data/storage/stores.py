"""The places that a file can be in. Each makes one attempt; `transfer` does the retrying.

No message here quotes a library or a command, since their words may hold credentials.
"""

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
from urllib.parse import quote

from outrigger_data.errors import UserError
from outrigger_data.process_pool import Result
from outrigger_data.storage import huggingface_hub_files, retry_after
from outrigger_data.storage.http_client import Resource, forget_redirect
from outrigger_data.storage.read_errors import Missing, TransientError, Unseekable
from outrigger_data.storage.redaction import PIPE, without_secrets
from outrigger_data.thread_pool import Threads

URL = re.compile(r"([A-Za-z][A-Za-z0-9+]*)://")
CHUNK = 1 << 20
Chunks = Generator[bytes, None, None]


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

    @property
    def server(self) -> str:
        """Whose pauses hold up a read of it. Empty if it has no server."""
        return ""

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


def _within(seconds: float, action: Callable[..., Result], *arguments: Any) -> Result:
    """A library's time-out, where it has one, starts again with each byte."""
    try:
        return Threads(1).submit(action, *arguments).result(seconds)
    except TimeoutError:
        raise TransientError(f"no answer came in {seconds:g} s") from None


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
    __slots__ = ()
    PROBE = 1024

    @property
    def server(self) -> str:
        return retry_after.server_of(self.address)

    def child(self, name: str) -> Self:
        path, mark, query = self.address.partition("?")
        return replace(self, address=f"{path.rstrip('/')}/{quote(name)}{mark}{query}")

    def look(self) -> Facts:
        return _within(2 * self.stall_seconds, self._probe)

    def _probe(self) -> Facts:
        forget_redirect(self.address)  # the old target would hide that the file has been replaced
        resource = Resource(self.address, self.address, str(self), self.stall_seconds)
        with resource.get(0, self.PROBE) as reply:  # a signed URL is not good for HEAD
            headers, seekable = reply.headers, reply.status_code != 200
            head = zlib.crc32(reply.raw.read(self.PROBE))
        length = headers.get("Content-Range" if seekable else "Content-Length", "")
        size = int(total) if (total := length.rpartition("/")[2]).isdecimal() else None
        version = headers.get("ETag") or headers.get("Last-Modified")
        return Facts(size, f"{version} {head}" if version else None, seekable)

    def pieces(self, start: int, end: int | None) -> Chunks:
        return _download(self, self.address, start, end)


def _download(file: File, url: str, start: int, end: int | None) -> Chunks:
    """A server may send less than the range that was asked for. Then the rest is asked for."""
    resource = Resource(file.address, url, str(file), file.stall_seconds)
    while end is None or start < end:
        with resource.get(start, end) as reply:
            if reply.status_code == 416:  # the file ends before `start`
                return
            sent, first = reply.headers.get("Content-Range", ""), start
            if start and not sent.startswith(f"bytes {start}-"):
                raise Unseekable
            for piece in iter(partial(reply.raw.read1, CHUNK), b""):
                start += len(piece)
                yield piece
        size = sent.rpartition("/")[2]  # or *, if the server does not know it
        if reply.status_code != 206 or (size.isdecimal() and start >= int(size)):
            return
        if start == first:
            raise TransientError("the reply was empty")


class Bucket(File):
    """Anything that fsspec opens: s3://, gs://, az:// and more."""

    __slots__ = ()
    PART = 8 << 20
    VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")

    @property
    def server(self) -> str:
        return "/".join(str(self).split("/")[:3])

    def look(self) -> Facts:
        info = self._call(lambda system, path: system.info(path))
        if info["type"] == "directory":
            raise Missing(f"{self} is missing")
        version = next((str(info[key]) for key in self.VERSIONS if info.get(key)), None)
        return Facts(info["size"], version, True)

    def pieces(self, start: int, end: int | None) -> Chunks:
        end = self.look().size or 0 if end is None else end
        while start < end and (piece := self._part(start, last := min(start + self.PART, end))):
            yield piece
            if (start := start + len(piece)) < last:  # the file has ended, or only the reply
                end = min(end, self.look().size or end)

    def matches(self) -> list[Self]:
        """Return the files that the address matches as a glob."""
        scheme, _, rest = self.address.partition("://")
        paths = self._call(lambda system, path: system.glob(path), self.patience * 5)
        # Some systems' paths begin with the bucket, and others' after the host.
        host = rest.partition("/")[0]
        return [replace(self, address=f"{scheme}://{host * p.startswith('/')}{p}") for p in paths]

    def _part(self, start: int, end: int) -> bytes:
        return self._call(lambda system, path: system.cat_file(path, start=start, end=end))

    def _system(self) -> Any:
        scheme, _, rest = self.address.partition("://")
        root = f"{scheme}://{rest.partition('/')[0]}"
        if scheme in ("s3", "s3a", "gs", "gcs") and str(self) != self.address and "@" in rest:
            raise UserError(f"{self} takes its credentials from the environment, not from the URL")
        try:
            return _file_system(os.getpid(), root, self.stall_seconds)
        except (ImportError, ValueError) as error:
            how = "pip install s3fs" if scheme == "s3" else self._quote(error)
            raise UserError(f"{self} cannot be opened: {how}") from None

    def _ask(self, action: Callable[..., Any], system: Any, path: str) -> Any:
        retry_after.check(self.server)
        try:
            return action(system, path)
        except OSError as error:
            reply = getattr(error.__cause__, "response", None)  # botocore's, under s3fs's error
            if isinstance(reply, dict) and (facts := reply.get("ResponseMetadata")):
                retry_after.obey(self.server, facts["HTTPStatusCode"], facts["HTTPHeaders"])
            raise

    def _call(self, action: Callable[..., Any], seconds: float | None = None) -> Any:
        system, seconds = self._system(), seconds or self.patience / 2
        try:
            return _within(seconds, self._ask, action, system, system._strip_protocol(self.address))
        except FileNotFoundError:
            raise Missing(f"{self} is missing") from None
        except (TransientError, UserError):
            raise
        except Exception as error:  # each system has its own dozen types
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise UserError(
                    f"{self} refuses access ({self._quote(error)}); check the credentials in "
                    "the environment"
                ) from None
            if "range is not satisfiable" in str(error):
                return b""
            raise TransientError(self._quote(error)) from None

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


class Hub(Bucket):
    """hf://. Its library lists the files, but would fetch 5 MiB beyond each range of one.

    It is read at the commit that its branch had at first contact, whatever is pushed later.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process reads the same commit."""
        return _pinned, (self.address, self.patience, huggingface_hub_files.commits)

    def pin(self) -> None:
        self._call(lambda system, path: None)

    def matches(self) -> list[Self]:
        """The addresses keep the branch's name, under which the files' indexes are cached."""
        typed = self._call(lambda system, path: huggingface_hub_files.root(system, self.address))
        at_commit = f"hf://{huggingface_hub_files.commits.get(typed, typed)}/"
        return [
            replace(self, address=f"hf://{typed}/{file.address.removeprefix(at_commit)}")
            for file in super().matches()
        ]

    @property
    def server(self) -> str:
        return huggingface_hub_files.server()

    def pieces(self, start: int, end: int | None) -> Chunks:
        yield from _download(self, self._call(lambda system, path: system.url(path)), start, end)

    def _system(self) -> Any:
        return huggingface_hub_files.file_system(self.server)

    def _ask(self, action: Callable[..., Any], system: Any, path: str) -> Any:
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            with huggingface_hub_files.obeying_pauses():
                return action(system, huggingface_hub_files.at_commit(system, path))
        except FileNotFoundError as error:
            if isinstance(error.__cause__, RepositoryNotFoundError):
                raise UserError(
                    f"{self} is in a repository that is private or does not exist; check its "
                    f"name, or {huggingface_hub_files.ADVICE}"
                ) from None
            raise


def _pinned(address: str, patience: float, commits: dict[str, str]) -> Hub:
    huggingface_hub_files.commits.update(commits)
    return Hub(address, patience)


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
            raise TransientError(f"nothing came for {self.stall_seconds:g} s")
        if status in (126, 127):
            raise UserError(f"{self} names a program that cannot be run (status {status})")
        if status:
            raise TransientError(
                f"the command ended with status {status}; run it yourself to see why"
            )


def file_at(address: str, patience: float) -> File:
    """Return the file at a path or URL. Never a command: those come only from the user."""
    if not (url := URL.match(address)):
        return Local(address, patience)
    stores: dict[str, type[File]] = {"http": Http, "https": Http, "hf": Hub}
    return stores.get(url[1].lower(), Bucket)(address, patience)
