"""Files over HTTP: range requests, redirects, credentials, and what a status means.

Not through fsspec, which reports a 503 as a missing file and takes a 200 for a range. No message
here quotes a library or a redirect's target, since either may hold credentials.
"""

import logging
import os
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from outrigger_data.errors import UserError
from outrigger_data.storage import hub_client, retry_after
from outrigger_data.storage.retry_after import Paused, server_of
from outrigger_data.storage.stores import (
    CHUNK,
    Chunks,
    File,
    Missing,
    Stat,
    TransientError,
    Unseekable,
    with_deadline,
)

MOST_TARGETS = 4096

_targets: OrderedDict[str, str] = OrderedDict()
"""Where each address last led, the one used longest ago first."""


def forget_redirect(address: str) -> None:
    _targets.pop(address, None)


class Http(File):
    __slots__ = ()
    PROBE = 1024

    @property
    def server(self) -> str:
        return server_of(self.address)

    def child(self, name: str) -> Self:
        path, mark, query = self.address.partition("?")
        return replace(self, address=f"{path.rstrip('/')}/{quote(name)}{mark}{query}")

    def stat(self) -> Stat:
        return with_deadline(2 * self.stall_seconds, self._probe)

    def _probe(self) -> Stat:
        forget_redirect(self.address)  # the old target would hide that the file has been replaced
        # A signed URL is not good for HEAD.
        with Resource(self, self.address).get(0, self.PROBE) as reply:
            headers, seekable = reply.headers, reply.status_code != 200
            head = zlib.crc32(reply.raw.read(self.PROBE))
        length = headers.get("Content-Range" if seekable else "Content-Length", "")
        size = int(total) if (total := length.rpartition("/")[2]).isdecimal() else None
        version = headers.get("ETag") or headers.get("Last-Modified")
        return Stat(size, f"{version} {head}" if version else None, seekable)

    def pieces(self, start: int, end: int | None) -> Chunks:
        return Resource(self, self.address).download(start, end)


@dataclass(frozen=True)
class Resource:
    file: File
    url: str = field(repr=False)
    """The file's address, or for hf:// the URL that it stands for."""

    def download(self, start: int, end: int | None) -> Chunks:
        """A server may send less than the range that was asked for. Then the rest is asked for."""
        while end is None or start < end:
            with self.get(start, end) as reply:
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

    @contextmanager
    def get(self, start: int, end: int | None) -> Iterator[Any]:
        """Give the reply to a request for these bytes, with its body still to be read."""
        import requests  # slow to import, seldom needed
        import urllib3

        headers = {"Accept-Encoding": "identity"}
        if start or end:
            headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"
        try:
            with self._reply(headers) as reply:
                self._check(reply.status_code)
                yield reply
        except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
            raise TransientError(f"nothing came for {self.file.stall_seconds:g} s") from None
        except ValueError as error:
            raise UserError(
                f"{self.file} is not a usable URL ({type(error).__name__}); in a password, write "
                "/ ? # and @ as %2F %3F %23 and %40"
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UserError(
                    f"the certificate of {self.file} is not trusted; name its authority's file in "
                    "REQUESTS_CA_BUNDLE"
                ) from None
            cut = not isinstance(error, requests.RequestException)
            raise TransientError(
                "the connection was cut" if cut else "the connection failed"
            ) from None

    def _reply(self, headers: dict[str, str]) -> Any:
        # A link that has expired may answer anything, even 200 with a page to log in on. Only a
        # 206 shows that it holds, so only requests for a range take the short way.
        if "Range" in headers and (target := _targets.get(self.file.address)):
            reply = self._send(target, headers)
            if reply.status_code == 206:
                self._remember(target)
                return reply
            reply.close()
            forget_redirect(self.file.address)
        parts = urlsplit(self.url)
        first = url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        # requests would follow a redirect during a pause, and with netrc's `default` password.
        for _ in range(_session(os.getpid()).max_redirects):
            reply = self._send(url, headers)
            if not reply.is_redirect:
                if reply.status_code == 206 and url != first:
                    self._remember(url)
                return reply
            url = reply.next.url
        raise UserError(f"{self.file} is redirected without end; check the URL and its credentials")

    def _remember(self, target: str) -> None:
        _targets[self.file.address] = target
        with suppress(KeyError):  # another thread has just forgotten it
            _targets.move_to_end(self.file.address)
            if len(_targets) > MOST_TARGETS:
                _targets.popitem(last=False)

    def _send(self, url: str, headers: dict[str, str]) -> Any:
        retry_after.check(server_of(url))
        reply = _session(os.getpid()).get(
            url,
            auth=self._credentials(url) or _authorization(None),  # or requests would try netrc
            headers=headers,
            stream=True,
            timeout=self.file.stall_seconds,
            allow_redirects=False,
        )
        try:
            retry_after.obey(server_of(url), reply.status_code, reply.headers)
        except (Paused, UserError):
            reply.close()
            raise
        return reply

    def _credentials(self, url: str) -> Any:
        """Return those for `url`, which is this resource's own or one that it led to."""
        from requests.utils import get_netrc_auth

        own = urlsplit(self.url)
        if _session(os.getpid()).should_strip_auth(self.url, url):
            # Another host gets the entry that names it, and not netrc's `default`.
            entry, default = get_netrc_auth(url), get_netrc_auth("http://unnamed.invalid")
            return entry if urlsplit(url).hostname != own.hostname and entry != default else None
        if own.username or own.password:
            return unquote(own.username or "").encode(), unquote(own.password or "").encode()
        if self._on_hub and (token := hub_client.token()):
            return _authorization(f"Bearer {token}")
        return get_netrc_auth(url)

    @property
    def _on_hub(self) -> bool:
        return server_of(self.url) == hub_client.server()

    def _check(self, status: int) -> None:
        if status in (404, 410):
            raise Missing(f"{self.file} is missing (HTTP {status})")
        if status in (401, 403):
            advice = "give credentials in the URL or in ~/.netrc. Run files and indexes keep none"
            advice = hub_client.ADVICE if self._on_hub else advice
            raise UserError(f"{self.file} refuses access (HTTP {status}); {advice}")
        if status in (408, 425, 429) or status >= 500:
            raise TransientError(f"HTTP {status}")
        if status not in (200, 206, 416):
            raise UserError(f"{self.file} cannot be fetched: HTTP {status}")


def _authorization(value: str | None) -> Callable[[Any], Any]:
    def authorize(request: Any) -> Any:
        if value:
            request.headers["Authorization"] = value
        return request

    return authorize


@cache
def _session(process: int) -> Any:
    """A forked worker must not speak on its parent's connections."""
    import requests

    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its warnings quote whole URLs
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session
