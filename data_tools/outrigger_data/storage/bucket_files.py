"""Files in object stores, through fsspec: s3://, gs://, az:// and more."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, Self

from outrigger_data.errors import UserError
from outrigger_data.storage import retry_after
from outrigger_data.storage.redaction import without_secrets
from outrigger_data.storage.stores import (
    Chunks,
    File,
    Missing,
    Stat,
    TransientError,
    with_deadline,
)


class Bucket(File):
    __slots__ = ()
    PART = 8 << 20
    VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime")

    @property
    def server(self) -> str:
        return "/".join(str(self).split("/")[:3])

    def stat(self) -> Stat:
        info = self._call(lambda system, path: system.info(path))
        if info["type"] == "directory":
            raise Missing(f"{self} is missing")
        version = next((str(info[key]) for key in self.VERSIONS if info.get(key)), None)
        return Stat(info["size"], version, True)

    def pieces(self, start: int, end: int | None) -> Chunks:
        end = self.stat().size or 0 if end is None else end
        while start < end and (piece := self._part(start, last := min(start + self.PART, end))):
            yield piece
            if (start := start + len(piece)) < last:  # the file has ended, or only the reply
                end = min(end, self.stat().size or end)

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
            return with_deadline(
                seconds, self._ask, action, system, system._strip_protocol(self.address)
            )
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
