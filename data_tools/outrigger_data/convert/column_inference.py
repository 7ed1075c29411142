"""Inferring a label table's header, and which columns hold image names, splits and labels."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from outrigger_data.convert.columns import IMAGE_TITLE, LABEL_TITLE
from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.image_names import ImageNames
from outrigger_data.convert.label_values import integer
from outrigger_data.convert.splits import is_keyword, usual_name
from outrigger_data.convert.text_tables import SAMPLED_ROWS, Row, listed_path, read_rows
from outrigger_data.errors import UserError, shortened, some
from outrigger_data.escaping import printable

_BOOLEANS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0, "": 0}


@dataclass(frozen=True)
class Table:
    file: Path
    titles: list[str]
    """Empty strings if it has no header."""
    rows: list[Row]
    """Those below the header, each with a cell for every title."""

    def column(self, number: int) -> list[str]:
        return [row.cells[number] for row in self.rows]

    def shown(self, columns: list[int]) -> str:
        """Name the columns for a message, by title or by number from 1."""
        return some([repr(self.titles[n]) if self.titles[n] else str(n + 1) for n in columns])

    def titled_as_labels(self, columns: list[int]) -> list[int]:
        return [n for n in columns if LABEL_TITLE.fullmatch(self.titles[n])]


def read_table(file: Path, images: ImageNames, wanted: tuple[str | None, ...]) -> Table:
    """The header is the row above the first image with the most usual or `wanted` titles."""
    if not file.is_file():
        raise UserError(f"--label-table {file} is not a file; give a CSV or TSV file")
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{file} is a workbook; save the sheet as CSV UTF-8")
    rows = list(read_rows(file, "an image and its label"))
    if (width := max((len(row.cells) for row in rows), default=0)) < 2:
        raise UserError(
            f"{file} has one column; separate names and labels by commas, tabs or spaces"
        )
    rows = [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]

    def is_data(row: Row) -> bool:
        return any(cell and (is_image_name(cell) or images.named(cell)[0]) for cell in row.cells)

    def likeness(row: Row) -> tuple[int, int]:
        known = (
            c in wanted or IMAGE_TITLE.fullmatch(c) or LABEL_TITLE.fullmatch(c) for c in row.cells
        )
        return sum(map(bool, known)), sum(map(bool, row.cells))

    above = rows[: next((n for n, row in enumerate(rows[:SAMPLED_ROWS]) if is_data(row)), 10)]
    header = max(above, key=likeness, default=None)
    if header and likeness(header)[1] > 1:
        rest = rows[rows.index(header) + 1 :]
        return Table(file, header.cells, [row for row in rest if row.cells != header.cells])
    return Table(file, [""] * width, rows[len(above) :] or rows)


def image_column(table: Table, images: ImageNames) -> int:
    sample = table.rows[:: max(1, len(table.rows) // SAMPLED_ROWS)]
    columns = list(zip(*(row.cells for row in sample), strict=True))
    matches = [tuple(tuple(images.named(cell)[0][:1]) for cell in cells) for cells in columns]
    counts = [len(set(found) - {()}) for found in matches]
    if not any(counts):
        first = shortened(", ".join(sample[0].cells), 100) if sample else "no row"
        raise UserError(
            f"no column of {table.file} names the images: it has {first}, and an image is called "
            f"{printable(images.paths[0])}; check the table and SOURCE"
        )
    # Numbered images also fit a column of row numbers, or of labels.
    fitting = [n for n, count in enumerate(counts) if count >= 0.5 * max(counts)]
    for is_better in (
        lambda n: any(map(is_image_name, columns[n])),
        lambda n: any("/" in listed_path(cell) for cell in columns[n]),
        lambda n: not LABEL_TITLE.fullmatch(table.titles[n]),
        lambda n: table.titles[n],
    ):
        fitting = list(filter(is_better, fitting)) or fitting
    if len({matches[n] for n in fitting}) > 1:
        raise UserError(
            f"the columns {table.shown(fitting)} of {table.file} could each name the images; "
            "choose one with --image-column"
        )
    return fitting[0]


def holds_splits(table: Table, column: int) -> bool:
    title, cells = table.titles[column], Counter(table.column(column))
    named = {cell: n for cell, n in cells.items() if is_keyword(cell)}
    several = len({*map(usual_name, named)}) > 1 or title.lower() == "split"
    return several and 2 * sum(named.values()) > cells.total() and not LABEL_TITLE.fullmatch(title)


def likely_labels(table: Table, columns: list[int], names: int, has_folders: bool) -> list[int]:
    """Return the columns of a list of images that may be labels, and not row numbers or remarks."""
    if titled := table.titled_as_labels(columns):
        return titled
    has_header = any(table.titles)
    if has_folders and has_header:
        return []

    def may_be_labels(column: int) -> bool:
        kinds = set(table.column(column))
        is_numbered = column > names and not has_header and None not in map(integer, kinds)
        return is_numbered or None not in map(boolean, kinds) or 1 < len(kinds) < len(table.rows)

    return list(filter(may_be_labels, columns))


def label_columns(table: Table, candidates: list[int]) -> list[int]:
    """Return the one that holds the labels, or all if they are one-hot."""
    file, titles, rows = table.file, table.titles, table.rows
    if any(titles):  # pandas saves its row numbers under an empty title
        candidates = [n for n in candidates if titles[n]]
    if len(fitting := table.titled_as_labels(candidates) or candidates) > 1:
        flags = [[boolean(row.cells[n]) for n in fitting] for row in rows[:SAMPLED_ROWS]]
        # Columns that are seldom set are findings, and a row without any is a class of its own.
        if not any(None in row for row in flags) and 2 * sum(map(any, flags)) > len(flags):
            return fitting
    if len(fitting) != 1:
        could = f"{table.shown(fitting)} could each" if fitting else "no column can"
        raise UserError(
            f"in {file}, {could} hold the labels; choose one with --label-column, or several "
            "one-hot ones as A,B,C"
        )
    after = slice(fitting[0] + 1, None)
    is_last = any(titles) and not any(titles[after])
    if is_last and (stray := next((row for row in rows if any(row.cells[after])), None)):
        raise UserError(
            f"{file} line {stray.line} has more cells than the header; put quotes around a label "
            "that holds the separator"
        )
    return fitting


def boolean(cell: str) -> int | None:
    """Return the 0 or 1 of a one-hot cell, or None if it holds anything else."""
    number = _BOOLEANS.get(cell.lower(), integer(cell))
    return number if number in (0, 1) else None
