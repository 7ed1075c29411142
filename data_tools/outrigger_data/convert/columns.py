"""What tables of all kinds share: choosing their columns, and reading labels from one."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from outrigger_data.errors import UserError, some

IMAGE_TITLE = re.compile(r"(?i)(image|img|file|photo)?[ _-]?(name|path|id|file)|image|img|key")
LABEL_TITLE = re.compile(r"(?i)(label|class|category|target)(e?s|[ _-]?(name|id))?")

# pandas writes 3.0 in a column that has gaps, and NumPy 3.000e+00.
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0*|(\.\d*)?[eE][+-]\d\d)?")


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


def integer(text: str) -> int | None:
    if _NUMBER.fullmatch(text) and (value := Decimal(text)) == int(value):
        return int(value)
    return None


def number_classes(labels: Iterable[str]) -> tuple[list[str], dict[str, int]]:
    """Return the classes in order, and each label's place. If all are numbers, 3.0 is 3."""
    values = {label: integer(label) for label in set(labels)}
    keys: dict = {label: label for label in values} if None in values.values() else values
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    return list(map(str, places)), {label: places[key] for label, key in keys.items()}
