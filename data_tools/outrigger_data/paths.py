"""Paths as users type them, on the command line, in a recipe or in Python. A URL is not one."""

import os
import re
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import without_secrets

_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):(?:/+|$)")
"""With any number of slashes, since `Path` makes s3:/bucket of s3://bucket."""


def can_be_a_name(text: str) -> bool:
    """Whether the operating system would take it. A file can spell what a shell cannot."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def with_home(path: str | os.PathLike[str]) -> Path:
    """Return the local path that was meant, or refuse a URL.

    As in a shell, `~name` stays as it is if there is no such user.
    """
    text = os.fspath(path)
    if url := _URL.match(text):
        shown = without_secrets(f"{url[1]}://{text[url.end() :]}")
        advice = "mount the storage, or use a local path and copy the files"
        if os.path.lexists(text):
            advice = f"for the local folder named {url[1]}:, begin the path with $PWD/"
        raise UserError(f"{shown} is a URL, where a local path is needed; {advice}")
    local = Path(os.path.expanduser(text))  # noqa: PTH111
    return local.absolute() if is_url(local) else local  # `Path` drops the ./ of ./s3:


def full_path(path: str | os.PathLike[str]) -> Path:
    if not can_be_a_name(os.fspath(path)):
        raise ValueError("it holds a character that no file's name can")
    return with_home(path).absolute()
