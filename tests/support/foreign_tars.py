"""Tars as other tools write them, and a local web server that can be told to misbehave."""

import base64
import io
import re
import socket
import struct
import tarfile
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from support.sample_data import png


def picture(seed, side=8):
    return png(np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8))


def huge_png():
    """A header that promises 400 megapixels."""
    small = picture(0)
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def write_tar(file, members):
    """`members` is a dict or a list of `(name, bytes)`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix in (".gz", ".tgz") else "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file


def write_tars(folder, shards=3, samples=4, suffix=".tar", side=8, seed=0):
    """Every shard has the keys 0, 1, ... Returns the images in order."""
    images = [picture([seed, n], side) for n in range(shards * samples)]
    for shard in range(shards):
        members = {}
        for key in range(samples):
            members[f"{key}.cls"] = str(key % 2).encode()
            members[f"{key}.png"] = images[shard * samples + key]
        write_tar(folder / f"{shard}{suffix}", members)
    return images


def images_of(data):
    return [data.read(position).images[0] for position in range(len(data))]


class Request(NamedTuple):
    time: float
    path: str
    authorization: str | None


class Server(ThreadingHTTPServer):
    """Serves a folder. Each request for a tar takes the next of `faults`, or else `fault`.

    A fault is a word, a status, or a status with headers. With a `target`, another server, all
    else is redirected there, signed with that server's `query`.
    """

    request_queue_size = 128

    def __init__(self, folder, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.ranges, self.stamps, self.account, self.query = True, True, None, ""
        self.faults, self.fault, self.sent, self.connections = [], None, [], set()
        self.target, self.requests = None, []
        self.longest_range = 1 << 40
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # clients hang up


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append(Request(time.time(), self.path, self.headers["Authorization"]))
        self.serve()

    def serve(self):
        server, url = self.server, urlsplit(self.path)
        server.connections.add(self.client_address)
        file, fault = server.folder / unquote(url.path[1:]), None
        if file.suffix in (".tar", ".tgz"):
            fault = server.fault
            with suppress(IndexError):
                fault = server.faults.pop(0)
        account = server.account and f"Basic {base64.b64encode(server.account.encode()).decode()}"
        if self.headers["Authorization"] != account or url.query != server.query:
            return self.answer(403, {}, b"")
        if isinstance(fault, tuple):
            return self.answer(*fault, b"")
        if server.target and not fault:
            return self.redirect(url.path)
        if isinstance(fault, int) or not file.is_file():
            return self.answer(fault or 404, {}, b"sorry")
        size, status = file.stat().st_size, 200
        headers = {"ETag": str(file.stat().st_mtime_ns)} if server.stamps else {}
        start, end = 0, size
        if asked := server.ranges and re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""
        ):
            start, end, status = int(asked[1]), min(int(asked[2] or size) + 1, size), 206
            end = min(end, start + server.longest_range)
            if start >= size:
                return self.answer(416, {"Content-Range": f"bytes */{size}"}, b"")
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        with file.open("rb") as stream:
            stream.seek(start)
            return self.answer(status, headers, stream.read(end - start), fault)

    def redirect(self, path):
        target = self.server.target
        self.answer(302, {"Location": f"{target.url}{path}?{target.query}"}, b"")

    def answer(self, status, headers, body, fault=None):
        if fault == "silence":
            self.server.closing.wait(60)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "garble":
            body = bytes(len(body))
        while fault == "trickle" and body and not self.server.closing.wait(0.02):
            self.wfile.write(body[:1])
            body = body[1:]
        while fault == "slow" and len(body) > 16384 and not self.server.closing.wait(0.05):
            self.wfile.write(body[:16384])
            body = body[16384:]
        body = body[: len(body) // 2] if fault in ("cut", "stall") else body
        self.server.sent.append(len(body))
        self.wfile.write(body)
        if fault == "stall":
            self.server.closing.wait(60)
        if fault == "cut":
            self.connection.shutdown(socket.SHUT_RDWR)
