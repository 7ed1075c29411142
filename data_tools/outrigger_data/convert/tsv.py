"""A TSV of base64 images, as SEED's authors keep ImageNet, to shards.

One pass notes where each row lies and what its label is, with its key. The rows are then
read by seeking, in shuffled order. That pass is needed for the labels in any case, so a `.lineidx`
would save nothing, and one that is stale can do no harm. Neither `csv` nor pyarrow tells a row's
byte offset, so lines are split here.
"""

import base64
import binascii
import codecs
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal, Unpack

from outrigger_data.convert.columns import LABEL_TITLE, column_named
from outrigger_data.convert.label_values import count_labels, integer, name_classes
from outrigger_data.convert.packed_strings import PackedStrings
from outrigger_data.convert.pipeline import Conversion, Options, Summary
from outrigger_data.convert.single_images import Entry, write_images
from outrigger_data.convert.tiling import Tiling
from outrigger_data.errors import UserError, some
from outrigger_data.progress import Skip
from outrigger_data.shards.class_matching import class_name
from outrigger_data.shards.index import NO_LABEL

Labels = Literal["auto", "integer", "text", "none"]

MAX_INTEGER_LABEL = 99_999
"""Larger numbers are identifiers rather than class numbers, and are taken as names."""

_SHORTEST_IMAGE = 32  # base64 characters; a GIF of one pixel has 36
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_IMAGE_START = re.compile(  # each format's signature, in base64
    rb"(data:[\w/+.-]*;base64,|b')?"
    rb"([/_]9j[/_]|iVBORw0K|UklGR|SUk[qr]A|TU0AK|R0lGOD|Qk[0-3]|UD[I-Y]|AAAA|[/_]0[/_]{2}U)"
    rb"[\w+/-]{24}"
)
_SAMPLED_ROWS = 200


@dataclass(frozen=True)
class _Columns:
    """Places in a row. The image's counts from the row's end, if it is the last."""

    image: int = -1
    key: int | None = 0
    label: int | None = 1


@dataclass
class _Rows:
    lines: array = field(default_factory=lambda: array("Q"))
    offsets: array = field(default_factory=lambda: array("Q"))
    keys: PackedStrings = field(default_factory=PackedStrings)
    spellings: array = field(default_factory=lambda: array("I"))
    """Each row's label, as a number from `labels`."""
    labels: dict[str, int] = field(default_factory=dict)

    def first_line(self, label: str) -> int:
        return self.lines[self.spellings.index(self.labels[label])]


def shard_tsv(
    source: Path,
    out: Path,
    *,
    labels: Labels = "auto",
    image_column: str | None = None,
    label_column: str | None = None,
    na_values: Sequence[str] | None = None,
    tiling: Tiling | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Shard rows that hold an image and, usually, a key and a label."""
    _check_is_tsv(source)
    job = Conversion(out, **options)
    columns = _find_columns(source, image_column, label_column, labels)
    if columns != _Columns():
        places = {"images": columns.image, "keys": columns.key, "labels": columns.label}
        shown = (
            f"{k} in {'the last' if n < 0 else n + 1}" for k, n in places.items() if n is not None
        )
        job.facts.append(("columns", ", ".join(shown)))
    rows = _scan(source, job, columns, labels != "none")
    if not rows.lines:
        raise UserError(f"{source} has no row with a base64 image; check the file")
    classes, numbers = _number_classes(source, rows, labels, na_values, job)
    by_spelling = [numbers.get(label, NO_LABEL) for label in rows.labels]

    def entry(row: int) -> Entry:
        where = f"{source.name} line {rows.lines[row]}"
        read = partial(_image, source, rows.offsets[row], columns.image, where)
        return Entry(read, where if columns.key is None else rows.keys[row], where)

    own = array("i", (by_spelling[spelling] for spelling in rows.spellings))
    return write_images(job, entry, own, classes, tiling)


def _find_columns(source: Path, image: str | None, label: str | None, labels: Labels) -> _Columns:
    """Beside the image stand the key and then the label, unless titles or values say otherwise."""
    with source.open("rb") as file:
        lines = ([part[:100] for part in _fields(line)] for line in file if line.strip())
        first = list(islice(lines, _SAMPLED_ROWS))
    rows = [row for row in first if any(map(_IMAGE_START.match, row))]
    if not rows:
        return _Columns()
    width = max(map(len, rows))
    titles = [*map(_text, [] if first[0] is rows[0] else first[0]), *[""] * width][:width]
    if image is not None:
        place = column_named(image, titles, "--image-column", source)
    else:
        counts = Counter(
            n for row in rows for n, cell in enumerate(row) if _IMAGE_START.match(cell)
        )
        place, most = counts.most_common(1)[0]
        if sum(bool(_IMAGE_START.match(row[-1])) for row in rows) >= most:
            place = -1
    others = [n for n in range(width) if n != place % width]
    repeats = [n for n in others if len({tuple(row[n : n + 1]) for row in rows}) < len(rows)]
    titled = [n for n in others if LABEL_TITLE.fullmatch(titles[n])]
    if label is not None:
        chosen = [column_named(label, titles, "--label-column", source)]
    elif titled:
        chosen = titled
    elif place == -1:
        return _Columns()
    elif len(others) == 1:
        chosen = others if repeats or labels in ("integer", "text") else []
    else:
        chosen = (
            others[:1] if repeats[:1] == others[:1] and others[1] not in repeats else others[1:2]
        )
    keys = [n for n in others if n not in chosen[:1]]
    return _Columns(place, next(iter(keys), None), next(iter(chosen), None))


def _check_is_tsv(source: Path) -> None:
    if not source.is_file():
        raise UserError(f"{source} is not a regular file; give the TSV itself, such as train.tsv")
    with source.open("rb") as file:
        start = file.read(1 << 20)
    if not start:
        raise UserError(f"{source} is empty; check the path")
    if b"\0" in start:
        raise UserError(f"{source} is not UTF-8 text; unpack it, or save it as UTF-8")
    if b"\t" not in start:
        raise UserError(
            f"{source} has no tabs; a row should be key, label and image, tab-separated"
        )
    if b"\n" not in start and b"\r" in start.rstrip():
        raise UserError(f"{source} ends its lines with CR alone; save it with LF or CRLF")


def _fields(line: bytes) -> list[bytes]:
    # A leading tab is an empty key, so only the right end is stripped before the split.
    return [part.strip(b' "') for part in line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")]


def _text(part: bytes) -> str:
    return part.decode("utf-8", "backslashreplace")


def _scan(source: Path, job: Conversion, columns: _Columns, labelled: bool) -> _Rows:
    rows, end, first = _Rows(), 0, True
    with source.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(job.observer.track(file, None, "finding rows"), start=1):
            offset, end = end, end + len(line)
            fields = _fields(line)
            if not any(fields):
                continue
            place = len(fields) - 1 if columns.image < 0 else columns.image
            cells: dict[int | None, bytes] = dict(enumerate(fields))
            image = cells.pop(place, b"")
            if len(image) >= _SHORTEST_IMAGE and (cells or columns.image == 0):
                rows.lines.append(number)
                rows.offsets.append(offset)
                rows.keys.append(_text(cells.get(columns.key, b"")))
                label = class_name(_text(cells.get(columns.label, b""))) if labelled else ""
                rows.spellings.append(rows.labels.setdefault(label, len(rows.labels)))
            elif not first or integer(_text(fields[:2][-1])) is not None:
                detail = f"expected a key, a tab and a base64 image, found {_text(line[:60])!r}"
                job.skip(Skip(f"{source.name} line {number}", "bad row", detail))
            else:
                job.notes.append(f"took line {number} as a header: {_text(line[:60].strip())!r}")
            first = False
    return rows


def _number_classes(
    source: Path, rows: _Rows, labels: Labels, na_values: Sequence[str] | None, job: Conversion
) -> tuple[list[str], dict[str, int]]:
    """Return the class names, and the class of each label as it is spelt in the file."""
    spelt = list(rows.labels)
    if labels == "integer" and na_values is None:  # no word is a class, so none is in doubt
        counts = count_labels((x for x in spelt if integer(x) is not None), None)
    else:
        counts = count_labels((spelt[number] for number in rows.spellings), na_values)
    integers = {x: value for x in spelt if x in counts and (value := integer(x)) is not None}
    words = [label for label in spelt if label in counts and label not in integers]
    if labels == "auto" and words and integers:
        word, number = words[0], next(iter(integers))
        raise UserError(
            f"{source} mixes text labels ({word[:60]!r} on line {rows.first_line(word)}) and "
            f"integers ({number} on line {rows.first_line(number)}); pass --labels text, "
            "--labels integer to leave the rows with text unlabelled, or --labels none"
        )
    if labels == "text" or (labels == "auto" and words):
        return name_classes(counts)
    if left_out := [label for label in spelt if label and label not in integers]:
        job.facts.append(("unlabelled", f"rows with {some([repr(x[:60]) for x in left_out])}"))
    found = sorted(set(integers.values()))
    from_zero = found and found[0] >= 0 and found[-1] <= MAX_INTEGER_LABEL
    values = range(found[-1] + 1) if from_zero else found
    position = {value: place for place, value in enumerate(values)}
    return list(map(str, values)), {label: position[value] for label, value in integers.items()}


def _image(source: Path, offset: int, column: int, where: str) -> bytes:
    with source.open("rb", buffering=1 << 17) as file:
        file.seek(offset)
        cell = _fields(file.readline())[column]
    # The image may be a data: URI, or b'...' from a script that called str() on its bytes.
    text = cell.rpartition(b";base64,")[2].removeprefix(b"b'").rstrip(b"'=")
    try:
        return base64.b64decode(text.translate(_URL_SAFE) + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error as error:
        raise Skip(where, "bad row", f"its image is not base64 ({error})") from None
