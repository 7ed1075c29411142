"""A CSV or TSV table of labels and splits, matched with the images that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outrigger_data.convert import column_inference as infer
from outrigger_data.convert.column_inference import Table
from outrigger_data.convert.columns import column_named
from outrigger_data.convert.image_names import ImageNames
from outrigger_data.convert.label_values import count_labels, number_classes
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.splits import OTHER, usual_name
from outrigger_data.convert.text_tables import Row
from outrigger_data.errors import UserError, some
from outrigger_data.progress import Skip
from outrigger_data.shards.index import NO_LABEL


@dataclass(frozen=True)
class LabelTable:
    """`--label-table` and the flags that describe it."""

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
    given: LabelTable, root: Path, paths: Sequence[str], job: Conversion, labelled: bool
) -> Labelled:
    """Match the rows with `paths`, which start from `root`. Unless `labelled`, only for splits."""
    file, images = given.file, ImageNames(root, paths)
    table = infer.read_table(file, images, (given.image_column, given.label_column))
    if given.image_column is None:
        names = infer.image_column(table, images)
    else:
        names = column_named(given.image_column, table.titles, "--image-column", file)
    others = [n for n in range(len(table.titles)) if n != names]
    split = next((n for n in others if infer.holds_splits(table, n)), None)
    if columns := _label_columns(given, table, names, split, paths) if labelled else []:
        where = f"{'one-hot ' * (len(columns) > 1)}labels in {table.shown(columns)}"
        job.facts.append(("table", f"images in column {table.shown([names])}, {where}"))

    matched = _match(given, table.rows, names, images, job)
    texts = {row.line: _label(table, row, columns) for own in matched.values() for row in own}
    classes, places = number_classes(count_labels(texts.values(), given.na_values))
    if columns and not classes:
        raise UserError(
            f"no row of {file} gives an image a label in {table.shown(columns)}; choose another "
            "column with --label-column"
        )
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


def _label_columns(
    given: LabelTable, table: Table, names: int, split: int | None, paths: Sequence[str]
) -> list[int]:
    """A list of images, or a table of splits, may have none."""
    if (typed := given.label_column) is not None:
        parts = [typed] if typed in table.titles else typed.split(",")
        return [column_named(part, table.titles, "--label-column", table.file) for part in parts]
    others = [n for n in range(len(table.titles)) if n not in (names, split)]
    filled = [n for n in others if any(table.column(n))]
    if given.is_source:
        likely = infer.likely_labels(table, filled, names, any("/" in path for path in paths))
        return infer.label_columns(table, likely) if likely else []
    if split is not None and not filled:
        return []
    # Where the column titled as the labels is empty, a column of ages must not stand in for it.
    titled = table.titled_as_labels(filled) or table.titled_as_labels(others)
    return infer.label_columns(table, titled or filled)


def _match(
    given: LabelTable, rows: list[Row], names: int, images: ImageNames, job: Conversion
) -> dict[int, list[Row]]:
    """Return the rows that name each image best: train/a.png, not val/a.png, for a.png in train."""
    best: dict[int, tuple[int, list[Row]]] = {}
    for row in rows:
        found, agreement = images.named(name := row.cells[names])
        if len(found) > 1:
            fitting = some([images.paths[n] for n in found], most=3)
            raise UserError(
                f"{given.file} line {row.line}: {name!r} fits {fitting}; give the names in the "
                "table their folders and extensions, or give one of those folders as SOURCE"
            )
        if found and agreement > best.get(found[0], (0, []))[0]:
            best[found[0]] = agreement, [row]
        elif found and agreement == best[found[0]][0]:
            best[found[0]][1].append(row)
        elif not found and not given.is_source:  # a list's own reader has counted it
            job.skip(Skip(f"{given.file.name} line {row.line}", "row without an image", repr(name)))
    return {number: own for number, (_, own) in best.items()}


def _label(table: Table, row: Row, columns: list[int]) -> str:
    """Several columns are one-hot: the label is the title, or else the place, of the one set."""
    cells = [row.cells[n] for n in columns]
    if len(cells) == 1:
        return cells[0]
    flags = list(map(infer.boolean, cells))
    if None in flags or flags.count(1) > 1:
        raise UserError(
            f"{table.file} line {row.line} is not one-hot: it has {some(cells)}, and an image has "
            "one class; choose one column with --label-column"
        )
    return (table.titles[columns[flags.index(1)]] or str(flags.index(1))) if 1 in flags else ""
