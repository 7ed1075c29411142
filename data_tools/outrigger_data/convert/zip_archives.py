"""The images in a zip, read where they lie."""

import posixpath
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NoReturn, Self

from outrigger_data.convert.image_files import SYSTEM_FOLDERS, Content, is_image_name
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.volumes.file_kinds import is_unnamed_dicom
from outrigger_data.limits import LARGEST_IMAGE

_ENCRYPTED, _UTF_8 = 0x1, 0x800
_READABLE = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def is_zip(file: Path) -> bool:
    return file.is_file() and (file.suffix.lower() == ".zip" or zipfile.is_zipfile(file))


class Archive:
    """`members` are named from `top`, the innermost folder that holds all of the images."""

    def __init__(self, file: Path, others: Counter[str]) -> None:
        """Files that are not named as images are counted in `others`, by extension."""
        try:
            self._zip = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, UnicodeDecodeError, NotImplementedError) as error:
            raise UserError(f"{file} is not a whole zip ({error}); fetch it again") from None
        images = {}
        for member in self._zip.infolist():
            *folders, name = _path(member).split("/")
            if any(part.startswith(".") or part in SYSTEM_FOLDERS for part in folders):
                continue
            if is_image_name(name) or is_unnamed_dicom(name, partial(self._zip.open, member)):
                images["/".join((*folders, name))] = member
            elif name and not name.startswith("."):
                others[PurePosixPath(name).suffix.lower() or "no extension"] += 1
        for member in images.values():
            if member.flag_bits & _ENCRYPTED or member.compress_type not in _READABLE:
                self._zip.close()
                why = (
                    "has a password" if member.flag_bits & _ENCRYPTED else "has a rare compression"
                )
                raise UserError(f"{file} {why}; unpack it, and shard the folder")
        self.top = posixpath.commonpath({posixpath.dirname(path) for path in images} or {""})
        ordered = sorted(images, key=lambda path: path.split("/"))  # as a folder is walked
        self.members = {path.removeprefix(f"{self.top}/"): images[path] for path in ordered}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._zip.close()

    def content(self, path: str) -> Content:
        """This process reads it: the zip's directory is too large to hold in every worker."""
        if (member := self.members[path]).file_size > LARGEST_IMAGE:
            return partial(
                _fail, f"over the limit of {LARGEST_IMAGE >> 30} GiB in a zip; unpack it"
            )
        try:
            return self._zip.read(member)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            return partial(_fail, f"damaged in the zip: {error}")


def _path(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF_8:
        with suppress(UnicodeError):  # macOS and `zip` write UTF-8, and do not say so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _fail(reason: str) -> NoReturn:
    raise UnreadableImage(reason)
