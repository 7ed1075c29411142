"""Which files hold volumes, by their names or, for DICOM, by their first bytes."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Literal

Kind = Literal["dicom", "nifti", "npy"]

_KINDS: dict[str, Kind] = {"dcm": "dicom", "dicom": "dicom", "ima": "dicom", "npy": "npy"}
_SUFFIX = re.compile(r"(?i)\.(dcm|dicom|ima|npy|nii|nii\.gz)$")
_NO_TYPE = re.compile(r"(?i)[^.]+|[^.].*\.(img|dic|[^.]*\d[^.]*)")
"""Scanners name files IM0001, or after a UID, whose last number then looks like an extension."""


def kind_by_name(name: str) -> Kind | None:
    return _KINDS.get(match[1].lower(), "nifti") if (match := _SUFFIX.search(name)) else None


def without_volume_suffix(name: str) -> str:
    return _SUFFIX.sub("", name)


def is_unnamed_dicom(name: str, open_file: Callable[[], IO[bytes]]) -> bool:
    """Look into a file whose name tells no type."""
    if _NO_TYPE.fullmatch(name):
        with suppress(Exception), open_file() as stream:  # of a file system, or of a zip's codec
            return stream.read(132)[128:] == b"DICM"
    return False
