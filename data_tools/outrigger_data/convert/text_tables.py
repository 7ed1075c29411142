"""Reading the user's text files as lines or as delimited rows: lists, label tables and classes."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.label_values import integer
from outrigger_data.errors import UserError

SAMPLED_ROWS = 2000
"""A table's delimiter and the roles of its columns are inferred from so many rows."""


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_lines(file: Path, what: str) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped and numbered. Each should hold `what`."""
    lines = enumerate((line.strip() for line in _read_text(file, what).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def read_rows(file: Path, what: str) -> Iterator[Row]:
    """Yield the rows that are not empty, split at tabs, semicolons, commas or else spaces."""
    text = _read_text(file, what)
    sample = [line for line in text.split("\n", SAMPLED_ROWS)[:SAMPLED_ROWS] if line.strip()]
    delimiter = delimiter_of(sample)
    delimited, spaced = (sum(one in line for line in sample) for one in (delimiter, " "))
    if delimited < min(len(sample) / 2, spaced):
        rows: Iterator[Row] = (Row(n, _split_at_spaces(x)) for n, x in read_lines(file, what))
    else:
        rows = _csv_rows(file, text, delimiter)
    return (row for row in rows if any(row.cells))


def delimiter_of(lines: Sequence[str]) -> str:
    """Return the one that most lines hold. `csv.Sniffer` gives up on a title or a short row."""
    # A comma may stand inside a cell, which a tab or a semicolon seldom does in nearly every row.
    nearly_all = 0.8 * len(lines)
    return max("\t;,", key=lambda one: min(sum(one in x.strip() for x in lines), nearly_all))


def listed_path(cell: str) -> str:
    """Normalise a path that was typed with backslashes, `./` or spaces around it."""
    return PureWindowsPath(cell.strip()).as_posix()


def _read_text(file: Path, what: str) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if not text.strip():
        raise UserError(f"{file} is empty; it should list {what} on each line")
    return text


def _csv_rows(file: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.count("\n") > 1 and delimiter in cell for cell in cells):
                raise csv.Error("a quote opens here, and runs on over other rows")
            yield Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file} line {line} is not CSV: {error}") from None


def _split_at_spaces(line: str) -> list[str]:
    """Split `my photo.jpg golden retriever` after the image's name, and numbers at every space."""
    words = list(re.finditer(r'"[^"]*"|\S+', line))
    texts = [word[0].strip('"') for word in words]
    end = next((n + 1 for n, text in enumerate(texts) if is_image_name(text)), None)
    if end is None or len(words) < 2:
        return texts

    def joined(start: int, stop: int) -> str:
        return line[words[start].start() : words[stop - 1].end()].strip('"')

    if end == len(words):  # the label comes first
        return [texts[0], joined(1, end)]
    if all(integer(text) is not None for text in texts[end:]):
        return [joined(0, end), *texts[end:]]
    return [joined(0, end), joined(end, len(words))]
