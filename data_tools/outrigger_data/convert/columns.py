"""Choosing the columns of a table of any kind."""

import re
from collections.abc import Sequence

from outrigger_data.errors import UserError, some

IMAGE_TITLE = re.compile(r"(?i)(image|img|file|photo)?[ _-]?(name|path|id|file)|image|img|key")
LABEL_TITLE = re.compile(r"(?i)(label|class|category|target)(e?s|[ _-]?(name|id))?")


def column_named(typed: str, titles: Sequence[str], flag: str, file: object) -> int:
    """A column is chosen by its title, or by its number from 1."""
    for fold in (str, str.casefold):
        if (wanted := fold(typed.strip())) and wanted in (folded := list(map(fold, titles))):
            return folded.index(wanted)
    if typed.isdecimal() and 0 < int(typed) <= len(titles):
        return int(typed) - 1
    known = f"{some([repr(title) for title in titles if title], most=30)}, or " * any(titles)
    raise UserError(
        f"{flag} {typed!r} is no column of {file}; use {known}a number from 1 to {len(titles)}"
    )
