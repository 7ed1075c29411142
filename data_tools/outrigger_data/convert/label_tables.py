"""A spreadsheet's table of labels, matched with the images that it names."""

import csv
import io
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from outrigger_data.convert.columns import IMAGE_TITLE, LABEL_TITLE, column_named, number_classes
from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.image_lists import listed_path, read_text
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.errors import UserError, shortened, some
from outrigger_data.escaping import printable
from outrigger_data.progress import Skip
from outrigger_data.shards.class_matching import class_name
from outrigger_data.shards.index import NO_LABEL

MOST_LISTED = 100
_ROWS_TRIED = 2000
_NO_VALUE = ("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Images:
    """Finds images by a name with or without its folders and its extension."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.paths = paths
        self._above = _key(str(root.absolute()))
        self._by_ending: dict[str, list[int]] = {}
        for number, path in enumerate(paths):
            parts = _key(path)
            for start in range(len(parts)):
                self._by_ending.setdefault("/".join(parts[start:]), []).append(number)

    def named(self, cell: str) -> tuple[list[int], int]:
        """Return those that fit best, and how many parts of the path agree."""
        parts = _key(cell)
        for start in range(len(parts)):
            found = self._by_ending.get("/".join(parts[start:]), [])
            if start:  # the name has more folders than the image has below the source
                found = [n for n in found if self.paths[n].count("/") == len(parts) - start - 1]
            if found:
                above = zip(reversed(parts[:start]), reversed(self._above), strict=False)
                agreeing = [one == other for one, other in above] + [False]
                return self._closest(found, cell), len(parts) - start + agreeing.index(False)
        return [], 0

    def _closest(self, found: list[int], cell: str) -> list[int]:
        """A key ignores case, extension and leading zeros, unless images differ only in those."""
        if len(found) == 1 or len(found) > MOST_LISTED:
            return found
        typed = class_name(listed_path(cell))
        whole = {n: class_name(self.paths[n]) for n in found}
        names = {n: path.rpartition("/")[2] for n, path in whole.items()}
        last = typed.rpartition("/")[2]
        for fits in (
            [n for n in found if typed in (whole[n], _stem(whole[n])) and "/" in typed],
            [n for n in found if last in (names[n], _stem(names[n]))],
            [n for n in found if last.casefold() == names[n].casefold()],
        ):
            found = [n for n in found if n in fits] or found
        exact = [n for n in found if typed in (whole[n], _stem(whole[n]))]
        return exact or found


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def _key(name: str) -> list[str]:
    parts = _stem(class_name(listed_path(name)).casefold()).split("/")
    if number := re.fullmatch(r"0*(\d+)(\.0)?", parts[-1]):  # a spreadsheet makes 7 of 007
        parts[-1] = number[1]
    return parts


def read_label_table(
    file: Path,
    image_column: str | None,
    label_column: str | None,
    root: Path,
    paths: Sequence[str],
    job: Conversion,
) -> tuple[list[str], Sequence[int]]:
    """Return the classes, and the label of each of `paths`, which start from `root`."""
    rows, images = _rows(file), _Images(root, paths)
    titles, rows = _split_header(rows, images, (image_column, label_column))
    shown = [repr(title) if title else str(n) for n, title in enumerate(titles, start=1)]
    if image_column is None:
        names = _image_column(file, titles, shown, rows, images)
    else:
        names = column_named(image_column, titles, "--image-column", file)
    if label_column is None:
        labels = _label_column(file, titles, shown, rows, names)
    else:
        labels = column_named(label_column, titles, "--label-column", file)
    job.facts.append(("table", f"images in column {shown[names]}, labels in {shown[labels]}"))

    matched: dict[int, tuple[int, int, str]] = {}
    for line, cells in rows:
        name, label = cells[names], class_name(cells[labels])
        found, agreement = images.named(name)
        if len(found) > 1:
            raise UserError(
                f"{file} line {line}: {name!r} fits {some([paths[n] for n in found], most=3)}; "
                "give the names in the table their folders and extensions"
            )
        if not found:
            job.skip(Skip(f"{file.name} line {line}", "row without an image", repr(name)))
        elif label not in _NO_VALUE:
            before = matched.setdefault(found[0], (agreement, line, label))
            if before[0] < agreement:  # as train/a.png and val/a.png, when the source is train
                matched[found[0]] = agreement, line, label
            elif before[0] == agreement and before[2] != label:
                raise UserError(
                    f"{file} gives {paths[found[0]]} the label {before[2]!r} on line {before[1]} "
                    f"and {label!r} on line {line}; an image has one class"
                )
    if not matched:
        raise UserError(f"no row of {file} gives an image a label; check the columns")
    if without := [printable(path) for n, path in enumerate(paths) if n not in matched]:
        listed = some(without, most=MOST_LISTED)
        if job.strict:
            raise UserError(f"{file} has no label for {listed}; mend it, or leave out --strict")
        job.notes.append(f"images without a label in the table, kept: {len(without):,}: {listed}")
    classes, places = number_classes(label for _, _, label in matched.values())
    numbers = (places[matched[n][2]] if n in matched else NO_LABEL for n in range(len(paths)))
    return classes, array("i", numbers)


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
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                if any(cell.count("\n") > 1 and delimiter in cell for cell in cells):
                    raise csv.Error("a quote opens here, and runs on over other rows")
                rows.append(_Row(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file} line {line} is not CSV: {error}") from None
    width = max((len(row.cells) for row in rows), default=0)
    if width < 2:
        raise UserError(
            f"{file} has one column; separate names and labels by commas, semicolons or tabs"
        )
    return [_Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _split_header(
    rows: list[_Row], images: _Images, wanted: tuple[str | None, ...]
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
    file: Path, titles: list[str], shown: list[str], rows: list[_Row], images: _Images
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


def _label_column(
    file: Path, titles: list[str], shown: list[str], rows: list[_Row], names: int
) -> int:
    filled = [n for n in range(len(titles)) if n != names and any(row.cells[n] for row in rows)]
    if any(titles):  # pandas saves its row numbers under an empty title
        filled = [n for n in filled if titles[n]]
    titled = [n for n in filled if LABEL_TITLE.fullmatch(titles[n])]
    if len(fitting := titled or filled) != 1:
        could = f"{some([shown[n] for n in fitting])} could each" if fitting else "no column can"
        raise UserError(f"in {file}, {could} hold the labels; choose one with --label-column")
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
    return fitting[0]
