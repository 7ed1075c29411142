"""A classifier's predictions as a CSV file: `source`, `label` and `confidence`."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from outrigger_data.escaping import printable

COLUMNS = ("source", "label", "confidence")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def write_label_table(file: Path, rows: Iterable[tuple[str, str, float]]) -> None:
    """Names are quoted, and unchanged unless a spreadsheet would run them as a formula.

    Such a path gets `./`, and so still names its file. Such a label gets an apostrophe.
    """
    with file.open("w", encoding="utf-8", newline="") as stream:
        stream.write(",".join(COLUMNS) + "\r\n")
        table = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        for source, label, confidence in rows:
            table.writerow([_text(source, "./"), _text(label, "'"), round(confidence, 6)])


def _text(name: str, prefix: str) -> str:
    is_formula = _FORMULA.match(name) and not _NUMBER.fullmatch(name)
    return printable(prefix + name if is_formula else name)
