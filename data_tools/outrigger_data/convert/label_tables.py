"""A spreadsheet's table of labels, matched with the images that it names."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outrigger_data.convert.columns import IMAGE_TITLE, LABEL_TITLE, column_named
from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.image_lists import listed_path, read_text, split_at_spaces
from outrigger_data.convert.image_names import ImageNames
from outrigger_data.convert.label_values import integer, number_classes, without_gaps
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.splits import OTHER, is_keyword, usual_name
from outrigger_data.errors import UserError, shortened, some
from outrigger_data.escaping import printable
from outrigger_data.progress import Skip
from outrigger_data.shards.index import NO_LABEL

_ROWS_TRIED = 2000
_TICKS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0, "": 0}


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class LabelTable:
    """The flags that describe it."""

    file: Path
    image_column: str | None = None
    label_column: str | None = None
    na_values: Sequence[str] | None = None
    is_source: bool = False
    """Whether it is the list of the images, whose further columns need not be labels."""


class Labelled(NamedTuple):
    classes: list[str]
    labels: list[int]
    """For each image, a place in `classes`, or `NO_LABEL`."""
    splits: list[str] | None
    """For each image, if a column gives them."""


def read_label_table(
    table: LabelTable, root: Path, paths: Sequence[str], job: Conversion, labelled: bool
) -> Labelled:
    """Match the rows with `paths`, which start from `root`. Unless `labelled`, only for splits."""
    file, images = table.file, ImageNames(root, paths)
    titles, rows = _split_header(_rows(file), images, (table.image_column, table.label_column))
    shown = [repr(title) if title else str(n) for n, title in enumerate(titles, start=1)]
    if table.image_column is None:
        names = _image_column(file, titles, shown, rows, images)
    else:
        names = column_named(table.image_column, titles, "--image-column", file)
    others = [n for n in range(len(titles)) if n != names and any(row.cells[n] for row in rows)]
    split = next((n for n in others if _holds_splits(titles[n], n, rows)), None)
    columns: list[int] = []
    if labelled and table.label_column is not None:
        typed = table.label_column
        parts = [typed] if typed in titles else typed.split(",")
        columns = [column_named(part, titles, "--label-column", file) for part in parts]
    elif labelled:
        others = [n for n in others if n != split]
        if table.is_source:
            has_folders = any("/" in path for path in paths)
            others = _likely_labels(titles, rows, others, names, has_folders)
        nothing = not others and (table.is_source or split is not None)
        columns = [] if nothing else _label_columns(file, titles, shown, rows, others)
    if columns:
        where = f"{'one-hot ' * (len(columns) > 1)}labels in {some([shown[n] for n in columns])}"
        job.facts.append(("table", f"images in column {shown[names]}, {where}"))

    matched = _match(table, rows, names, images, job)
    texts = {
        row.line: _label(file, row, titles, columns) for own in matched.values() for row in own
    }
    classes, places = number_classes(without_gaps(texts.values(), table.na_values))
    if columns and not classes:
        raise UserError(f"no row of {file} gives an image a label; check the columns")
    labels, splits = [NO_LABEL] * len(paths), [OTHER] * len(paths)
    for number, own in matched.items():
        lines = {places[texts[row.line]]: row.line for row in own if texts[row.line] in places}
        if len(lines) > 1:
            one, other, *_ = (f"{texts[line]!r} on line {line}" for line in lines.values())
            raise UserError(
                f"{file} gives {paths[number]} the label {one} and {other}; an image has one class"
            )
        labels[number] = next(iter(lines), NO_LABEL)
        if split is not None:
            splits[number] = usual_name(own[0].cells[split]) or OTHER
    return Labelled(classes, labels, None if split is None else splits)


def _match(
    table: LabelTable, rows: list[_Row], names: int, images: ImageNames, job: Conversion
) -> dict[int, list[_Row]]:
    """Return the rows that name each image best: train/a.png, not val/a.png, for a.png in train."""
    best: dict[int, tuple[int, list[_Row]]] = {}
    for row in rows:
        found, agreement = images.named(name := row.cells[names])
        if len(found) > 1:
            fitting = some([images.paths[n] for n in found], most=3)
            raise UserError(
                f"{table.file} line {row.line}: {name!r} fits {fitting}; give the names in the "
                "table their folders and extensions, or give one of those folders as SOURCE"
            )
        if found and agreement > best.get(found[0], (0, []))[0]:
            best[found[0]] = agreement, [row]
        elif found and agreement == best[found[0]][0]:
            best[found[0]][1].append(row)
        elif not found and not table.is_source:  # a list's own reader has counted it
            job.skip(Skip(f"{table.file.name} line {row.line}", "row without an image", repr(name)))
    return {number: own for number, (_, own) in best.items()}


def _label(file: Path, row: _Row, titles: list[str], columns: list[int]) -> str:
    """Several columns are one-hot: the label is the title, or else the place, of the one set."""
    if len(columns) == 1:
        return row.cells[columns[0]]
    ticks = [_tick(row.cells[n]) for n in columns]
    if None in ticks or ticks.count(1) > 1:
        raise UserError(
            f"{file} line {row.line} is not one-hot: it has "
            f"{some([row.cells[n] for n in columns])}, and an image has one class; choose one "
            "column with --label-column"
        )
    return (titles[columns[ticks.index(1)]] or str(ticks.index(1))) if 1 in ticks else ""


def _tick(cell: str) -> int | None:
    number = _TICKS.get(cell.lower(), integer(cell))
    return number if number in (0, 1) else None


def _holds_splits(title: str, column: int, rows: list[_Row]) -> bool:
    cells = Counter(row.cells[column] for row in rows)
    named = {cell: n for cell, n in cells.items() if is_keyword(cell)}
    several = len({*map(usual_name, named)}) > 1 or title.lower() == "split"
    return several and 2 * sum(named.values()) > len(rows) and not LABEL_TITLE.fullmatch(title)


def _likely_labels(
    titles: list[str], rows: list[_Row], others: list[int], names: int, has_folders: bool
) -> list[int]:
    """Return the columns of a list of images that may be labels, and not row numbers or remarks."""
    if titled := [n for n in others if LABEL_TITLE.fullmatch(titles[n])]:
        return titled
    if has_folders and any(titles):
        return []

    def may_be_labels(column: int) -> bool:
        kinds = {row.cells[column] for row in rows}
        is_numbered = column > names and not any(titles) and None not in map(integer, kinds)
        return is_numbered or None not in map(_tick, kinds) or 1 < len(kinds) < len(rows)

    return list(filter(may_be_labels, others))


def _rows(file: Path) -> list[_Row]:
    """Return the rows that are not empty, all of one length."""
    if not file.is_file():
        raise UserError(f"--label-table {file} is not a file; give a CSV or TSV file")
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{file} is a workbook; save the sheet as CSV UTF-8")
    text = read_text(file, "an image and its label")
    lines = [line for line in text[: 1 << 20].split("\n")[:_ROWS_TRIED] if line.strip()]
    # A comma may stand inside a cell, which a tab or a semicolon seldom does in every row.
    delimiter = max("\t;,", key=lambda one: min(sum(one in x for x in lines), 0.8 * len(lines)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    if 2 * sum(delimiter in x for x in lines) < len(lines):
        numbered = enumerate(map(split_at_spaces, text.split("\n")), start=1)
        return _padded(file, [_Row(number, cells) for number, cells in numbered if any(cells)])
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                if any(cell.count("\n") > 1 and delimiter in cell for cell in cells):
                    raise csv.Error("a quote opens here, and runs on over other rows")
                rows.append(_Row(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file} line {line} is not CSV: {error}") from None
    return _padded(file, rows)


def _padded(file: Path, rows: list[_Row]) -> list[_Row]:
    width = max((len(row.cells) for row in rows), default=0)
    if width < 2:
        raise UserError(
            f"{file} has one column; separate names and labels by commas, tabs or spaces"
        )
    return [_Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _split_header(
    rows: list[_Row], images: ImageNames, wanted: tuple[str | None, ...]
) -> tuple[list[str], list[_Row]]:
    """Return the columns' titles, empty if there are none, and the rows of data."""

    def is_data(row: _Row) -> bool:
        return any(cell and (is_image_name(cell) or images.named(cell)[0]) for cell in row.cells)

    def likeness(row: _Row) -> tuple[int, int]:
        known = (
            c in wanted or IMAGE_TITLE.fullmatch(c) or LABEL_TITLE.fullmatch(c) for c in row.cells
        )
        return sum(map(bool, known)), sum(map(bool, row.cells))

    above = rows[: next((n for n, row in enumerate(rows[:_ROWS_TRIED]) if is_data(row)), 10)]
    header = max(above, key=likeness, default=None)
    if header and likeness(header)[1] > 1:
        rest = rows[rows.index(header) + 1 :]
        return header.cells, [row for row in rest if row.cells != header.cells]
    return [""] * len(rows[0].cells), rows[len(above) :] or rows


def _image_column(
    file: Path, titles: list[str], shown: list[str], rows: list[_Row], images: ImageNames
) -> int:
    tried = rows[:: max(1, len(rows) // _ROWS_TRIED)]
    counts = [
        len({tuple(images.named(row.cells[n])[0][:1]) for row in tried if row.cells[n]} - {()})
        for n in range(len(titles))
    ]
    if not max(counts):
        first = shortened(", ".join(rows[0].cells), 100) if rows else "no row"
        raise UserError(
            f"no column of {file} names the images: it has {first}, and an image is called "
            f"{printable(images.paths[0])}; check the table and SOURCE"
        )
    # Numbered images also fit a column of row numbers, or of labels.
    fitting = [n for n, count in enumerate(counts) if count >= 0.5 * max(counts)]
    for better in (
        [n for n in fitting if any(is_image_name(row.cells[n]) for row in tried)],
        [n for n in fitting if any("/" in listed_path(row.cells[n]) for row in tried)],
        [n for n in fitting if not LABEL_TITLE.fullmatch(titles[n])],
        [n for n in fitting if titles[n]],
    ):
        fitting = [n for n in fitting if n in better] or fitting
    if len({tuple(tuple(images.named(row.cells[n])[0][:1]) for row in tried) for n in fitting}) > 1:
        raise UserError(
            f"the columns {some([shown[n] for n in fitting])} of {file} could each name the "
            "images; choose one with --image-column"
        )
    return fitting[0]


def _label_columns(
    file: Path, titles: list[str], shown: list[str], rows: list[_Row], filled: list[int]
) -> list[int]:
    """Return the one that holds the labels, or all if they are one-hot."""
    if any(titles):  # pandas saves its row numbers under an empty title
        filled = [n for n in filled if titles[n]]
    titled = [n for n in filled if LABEL_TITLE.fullmatch(titles[n])]
    if len(fitting := titled or filled) > 1:
        ticks = [[_tick(row.cells[n]) for n in fitting] for row in rows[:_ROWS_TRIED]]
        # Columns that are seldom set are findings, and a row without any is a class of its own.
        if not any(None in row for row in ticks) and 2 * sum(map(any, ticks)) > len(ticks):
            return fitting
    if len(fitting) != 1:
        could = f"{some([shown[n] for n in fitting])} could each" if fitting else "no column can"
        raise UserError(
            f"in {file}, {could} hold the labels; choose one with --label-column, or several "
            "one-hot ones as A,B,C"
        )
    after = slice(fitting[0] + 1, None)
    if (
        not any(titles[after])
        and (stray := next((r for r in rows if any(r.cells[after])), None))
        and any(titles)
    ):
        raise UserError(
            f"{file} line {stray.line} has more cells than the header; put quotes around a label "
            "that holds the separator"
        )
    return fitting
