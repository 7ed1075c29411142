"""Image data sets as the Hugging Face hub stores them, in Parquet, to shards."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from outrigger_data.convert.columns import LABEL_TITLE, column_named
from outrigger_data.convert.label_values import count_labels, number_classes
from outrigger_data.convert.pipeline import Conversion, Options, Summary
from outrigger_data.convert.single_images import Entry, write_images
from outrigger_data.convert.splits import (
    ALL,
    OTHER,
    chosen_split,
    is_keyword,
    shared_levels,
    split_in,
    split_of,
    usual_name,
)
from outrigger_data.convert.spool import Spool
from outrigger_data.convert.tiling import Tiling
from outrigger_data.errors import UserError, some
from outrigger_data.json_files import parse_json
from outrigger_data.progress import Skip
from outrigger_data.shards.class_matching import class_key, class_name
from outrigger_data.shards.index import NO_LABEL

BATCH_BYTES = 16 << 20
_SPLIT_IN_NAME = re.compile(r"(.+?)-\d{5}-of-\d{5}.*")


@dataclass(frozen=True)
class _Columns:
    image: str
    label: str | None
    names: list[str] | None
    """Of the label's numbers, where the hub's metadata has them."""


def shard_parquet(
    source: Path,
    out: Path,
    *,
    split: str | None = None,
    labels: bool = True,
    image_column: str | None = None,
    label_column: str | None = None,
    na_values: Sequence[str] | None = None,
    tiling: Tiling | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Rows can only be read in order, so they pass through a spool on their way to the shuffle."""
    job = Conversion(out, **options)
    plans = {}
    for file in _files(source, split, job):
        with _opened(file) as table:
            plans[file] = _columns(file, table.schema_arrow, image_column, label_column, labels)
    first = next(iter(plans.values()))
    job.facts.append(
        (
            "columns",
            f"images in {first.image!r}" + f", labels in {first.label!r}" * bool(first.label),
        )
    )

    spellings, known = array("i"), dict[str | None, int]()
    with Spool[Entry](out) as spool:
        rows = (row for file, columns in plans.items() for row in _rows(file, columns, job))
        for entry, label in job.observer.track(rows, None, "reading rows"):
            spool.append(entry)
            spellings.append(known.setdefault(label, len(known)))
        spelt = [label or "" for label in known]
        if named := [name for plan in plans.values() for name in plan.names or ()]:
            names: dict[str, str] = {}
            for name in (*named, *count_labels(spelt, na_values or ())):
                names.setdefault(class_key(name), name)
            classes, order = list(names.values()), {key: n for n, key in enumerate(names)}
            places = {x: order[class_key(x)] for x in count_labels(spelt, na_values or ())}
        else:
            classes, places = number_classes(count_labels((spelt[n] for n in spellings), na_values))
        by_spelling = [places.get(label or "", NO_LABEL) for label in known]
        numbers = array("i", (by_spelling[spelling] for spelling in spellings))
        if first.label and (without := numbers.count(NO_LABEL)):
            job.notes.append(f"rows without a label: {without:,}")
        return write_images(job, spool.__getitem__, numbers, classes, tiling)


def _files(source: Path, split: str | None, job: Conversion) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise UserError(f"{source} does not exist; give a Parquet file, or a folder of them")
    found = (file.relative_to(source) for file in sorted(source.rglob("*.parquet")))
    paths = [
        path
        for path in found
        if not (source / path).is_dir() and not any(part.startswith(".") for part in path.parts)
    ]
    if not paths:
        raise UserError(f"found no .parquet file under {source}; check the path")
    start = shared_levels(path.parent.as_posix() for path in paths)
    named = [_split(path.parts[start:-1], path.stem) for path in paths]
    splits = [name or (OTHER if "train" in named else "train") for name in named]
    if set(named) == {None}:  # a lone split's folder is common to all
        splits = [split_of(reversed(paths[0].parent.parts[:start])) or "train"] * len(paths)
    chosen = chosen_split(splits, split, source, job) or range(len(paths))
    # Each configuration of a hub's data set has a folder with splits of its own.
    configurations = {
        "/".join(x for x in paths[n].parts[:-1] if not split_in(x) and "=" not in x) or "."
        for n in chosen
        if named[n] and split != ALL
    }
    if len(configurations) > 1:
        raise UserError(
            f"{source} has the configurations {some(sorted(configurations))}, which may hold the "
            "same images; give one of those folders"
        )
    return [source / paths[number] for number in chosen]


def _split(folders: Sequence[str], stem: str) -> str | None:
    """As in `dev-00000-of-00002`, where any name is a split's; `test/0`; or `cars_test`."""
    sharded = _SPLIT_IN_NAME.fullmatch(stem)
    if sharded and (is_keyword(sharded[1]) or not split_of(folders)):
        return usual_name(sharded[1])
    return split_of([*folders, stem])


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        # With a buffer, a row group is read a page at a time, however large it is.
        with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield table
    except (pyarrow.ArrowException, OSError) as error:
        with file.open("rb") as stream:
            if stream.read(20).startswith(b"version https://git"):
                raise UserError(f"{file} is a Git LFS pointer; run `git lfs pull`") from None
        raise UserError(f"{file} is not a whole Parquet file ({error}); fetch it again") from None


def _columns(
    file: Path, schema: Any, image: str | None, label: str | None, labelled: bool
) -> _Columns:
    from pyarrow import types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)

    def choose(typed: str | None, flag: str, *tiers: list[str]) -> str | None:
        """The first tier that has any column decides."""
        if typed is not None:
            return schema.names[column_named(typed, schema.names, flag, file)]
        if len(fitting := next(filter(None, tiers), [])) > 1:
            raise UserError(f"{file} has the columns {some(fitting)}; choose one with {flag}")
        return next(iter(fitting), None)

    features: dict[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        stored = parse_json(schema.metadata[b"huggingface"], file)["info"]["features"]
        features = {k: v for k, v in stored.items() if k in schema.names and isinstance(v, dict)}
    typed = {name: feature.get("_type") for name, feature in features.items()}

    binary = [field.name for field in schema if holds_bytes(field.type)]
    usual = [name for name in binary if name.lower() in ("image", "img")]
    image = choose(
        image, "--image-column", usual, [n for n in binary if typed.get(n) == "Image"], binary
    )
    if image is None or image not in binary:
        raise UserError(
            f"{file} has no image bytes in {image or 'any of ' + some(schema.names)}; for paths or "
            "URLs, fetch the images and use `outrigger shard folder`"
        )
    plain = [f.name for f in schema if not (types.is_nested(f.type) or holds_bytes(f.type))]
    if labelled:
        classed = [name for name in plain if typed.get(name) == "ClassLabel"]
        titled = [name for name in plain if LABEL_TITLE.fullmatch(name)]
        label = choose(
            label, "--label-column", [n for n in classed if n in titled], classed, titled
        )
        if label not in (None, *plain):
            raise UserError(f"the column {label} of {file} does not hold one label a row")
    names = features.get(label or "", {}).get("names") if labelled else None
    return _Columns(
        image, label if labelled else None, names and [class_name(str(n)) for n in names]
    )


def _rows(file: Path, columns: _Columns, job: Conversion) -> Iterator[tuple[Entry, str | None]]:
    wanted = [columns.image, *filter(None, [columns.label])]
    for number, row in enumerate(_stored_rows(file, wanted)):
        image, where = row[columns.image], f"{file.name} row {number}"
        data, path = (
            (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
        )
        if data is None:
            job.skip(Skip(where, "missing image", f"it only names {path}" if path else "null"))
            continue
        label = row[columns.label] if columns.label else None
        if isinstance(label, int | float) and columns.names and not label >= 0:  # hidden, as -1
            label = None
        if columns.names and isinstance(label, int | float):
            if label >= len(columns.names):
                raise UserError(
                    f"{where} has the label {label}, but only {len(columns.names)} have names"
                )
            label = columns.names[int(label)]
        yield Entry(data, path or where, where), None if label is None else class_name(str(label))


def _stored_rows(file: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    import pyarrow

    with _opened(file) as table:
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            rows = max(1, min(1024, BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)))
            for batch in table.iter_batches(rows, [number], columns, use_threads=False):
                yield from batch.to_pylist()
                pyarrow.default_memory_pool().release_unused()  # or it keeps several pages' worth
