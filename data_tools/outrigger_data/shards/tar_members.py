"""Reading an untrusted tar's members, with limits on sizes that `tarfile` alone lacks."""

import tarfile
from collections.abc import Iterator
from typing import Any

from outrigger_data.json_files import parse_json
from outrigger_data.limits import (
    LARGEST_EXTENDED_HEADER,
    LARGEST_IMAGE,
    LARGEST_JSON_FIELD,
    LARGEST_MEMBER,
    LONGEST_MEMBER_NAME,
)

_EXTENDED = (b"L", b"K", b"x", b"g", b"X")
"""The types of GNU's long names and of pax headers, which `tarfile` reads whole."""


class OverLimit(tarfile.TarError):
    """The message goes on from the shard's name."""


class _CheckedHeader(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """This is the method that `tarfile` offers to subclasses. A header has just been read."""
        if self.type in _EXTENDED:
            _check_size("an extended header", self.size, LARGEST_EXTENDED_HEADER)
        elif self.size < 0:  # newer Pythons would take it for the end of the tar
            _check_size(self.name, self.size, LARGEST_MEMBER)
        try:
            member = super()._proc_member(tar)  # type: ignore[misc]
        except (ValueError, IndexError, RecursionError):
            raise tarfile.ReadError("invalid extended header") from None
        if len(member.name) > LONGEST_MEMBER_NAME:
            raise OverLimit(
                f"has a name of {len(member.name):,} characters, over the limit of "
                f"{LONGEST_MEMBER_NAME:,}"
            )
        # A sparse file's size is not what it takes in the tar.
        stored = tar.offset - member.offset_data if member.issparse() else member.size
        _check_size(member.name, stored, LARGEST_MEMBER)
        return member


def _check_size(what: str, size: int, most: int) -> None:
    if size < 0:  # `tarfile` would go back, and round for ever
        raise tarfile.ReadError(f"{what} has a negative size")
    if size > most:
        limit = f"{most >> 30} GiB" if most >> 30 else f"{most >> 20} MiB"
        raise OverLimit(f"claims {size:,} bytes for {what}, over the limit of {limit}")


def open_members(stream: Any, ignore_zeros: bool = False) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=stream, tarinfo=_CheckedHeader, ignore_zeros=ignore_zeros)


def walk(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Iterating over `tar` itself would keep every header."""
    for member in iter(tar.next, None):
        yield member
        tar.members.clear()  # type: ignore[attr-defined]


def check_image(member: tarfile.TarInfo) -> None:
    _check_size(member.name, member.size, LARGEST_IMAGE)


def read_field(member: tarfile.TarInfo, tar: tarfile.TarFile) -> bytes:
    """Return the bytes of a member that is a file, and no larger than an image may be."""
    check_image(member)
    file = tar.extractfile(member) if member.isfile() else None
    return file.read() if file else b""


def read_json_field(member: tarfile.TarInfo, tar: tarfile.TarFile) -> Any:
    """Return None if it is not JSON."""
    _check_size(member.name, member.size, LARGEST_JSON_FIELD)
    try:
        return parse_json(read_field(member, tar), member.name)
    except ValueError:
        return None
