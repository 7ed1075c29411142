"""Text files that name the classes of masks, as labelling tools and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from outrigger_data.convert.text_tables import delimiter_of, read_lines
from outrigger_data.errors import UserError, shortened
from outrigger_data.images.label_maps import format_value, parse_value
from outrigger_data.limits import MOST_MASK_CLASSES
from outrigger_data.shards.class_matching import class_key, class_name

_GAP = r"[\s,;:=]"
_COLOUR = rf"#[0-9a-fA-F]{{6}}|\d{{1,5}}{_GAP}+\d{{1,5}}{_GAP}+\d{{1,5}}"
_NUMBER = r"-?\d{1,9}"
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?P<value>{_COLOUR}){_GAP}+(?P<name>.+)",
        rf"(?P<name>.+?){_GAP}+(?P<value>{_COLOUR})",
        rf"(?P<value>{_NUMBER}){_GAP}+(?P<name>.+)",
        rf"(?P<name>.+?)[\t,;:=] *(?P<value>{_NUMBER})",  # a space alone is no gap, as in "grade 2"
    )
]
_NUMERIC_FIELD = re.compile(r"(^|[,;\t])\s*-?[\d.]+\s*[,;\t]|[,;\t]\s*-?[\d.]+$")
_NAME_TITLES = (r".*names?", "label|class|category")
_VALUE_TITLES = (
    [r"((class|label|category|pixel)[ _]?)?(id|index|value|number)|label|class"],
    ["r|red", "g|green", "b|blue"],
    ["colou?r|hex|rgb"],
)
_COMMENT = re.compile(r"#(?![0-9a-fA-F]{6}\b)")
_LONGEST_LINE = 500

Lines = list[tuple[int, str]]
Entry = tuple[str, list[str]]
"""A name, and its value, its colour or both. Without them, the line was not understood."""


def read_class_names(file: Path) -> dict[int, str]:
    """Return the name of each value or colour, in the file's order. Several may share a name."""
    if not file.is_file():
        raise UserError(f"{file} is not a file; give one that lists a class on each line")
    lines = [
        (n, x) for n, x in read_lines(file, "a class") if x.strip(",;") and not _COMMENT.match(x)
    ]
    if not 0 < len(lines) <= MOST_MASK_CLASSES or max(len(x) for _, x in lines) > _LONGEST_LINE:
        raise UserError(
            f"{file} is not a list of classes: it should have from 1 to {MOST_MASK_CLASSES:,} "
            f"lines of up to {_LONGEST_LINE} characters"
        )
    entries = list(_table(lines)) or _list(lines)
    names: dict[int, str] = {}
    spellings: dict[str, str] = {}
    for (number, line), (name, texts) in zip(lines[-len(entries) :], entries, strict=True):
        if name != "__ignore__":
            name = spellings.setdefault(class_key(name), class_name(name))
        try:
            values = [parse_value(re.sub(f"{_GAP}+", ",", text)) for text in texts]
        except ValueError:
            values = []
        if not (values and name):
            raise UserError(
                f"{file} line {number} ({shortened(line, 80)}) is not a class with its value; "
                "write lines such as `3 road` or `128 64 128 road`, or a table headed `id,name`"
            )
        for value in values:
            if names.setdefault(value, name) != name:
                raise UserError(
                    f"{file} line {number} calls {format_value(value)} {name!r}, but it is "
                    f"{names[value]!r} already; give each value one name"
                )
    return {value: name for value, name in names.items() if name != "__ignore__"}


def _table(lines: Lines) -> Iterator[Entry]:
    """Yield the rows below a header that names a column of classes and one of values, if any."""
    delimiter = delimiter_of([lines[0][1]])
    titles, *rows = (
        [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        for _, line in lines
    )

    def column(pattern: str, besides: int | None = None) -> int | None:
        fitting = (n for n, title in enumerate(titles) if re.fullmatch(pattern, title.lower()))
        return next((n for n in fitting if n != besides), None)

    name = next((n for n in map(column, _NAME_TITLES) if n is not None), None)
    groups = [[column(pattern, name) for pattern in group] for group in _VALUE_TITLES]
    found = [[n for n in group if n is not None] for group in groups if None not in group]
    if name is not None and found:
        for row in rows:
            row += [""] * len(titles)
            yield row[name], [",".join(row[n] for n in group) for group in found]


def _list(lines: Lines) -> list[Entry]:
    texts = [line.replace('"', "").rstrip(",;: ") for _, line in lines]  # CVAT's end in ::
    form = max(_FORMS, key=lambda form: sum(bool(form.fullmatch(text)) for text in texts))
    matches = [form.fullmatch(text) for text in texts]
    if 2 * sum(map(bool, matches)) > len(texts):
        entries = [(match["name"], [match["value"]]) if match else ("", []) for match in matches]
    else:  # Names alone count from 0. In labelme's labels.txt, __ignore__ comes before that.
        first = -(texts[0] == "__ignore__")
        entries = [(text, [str(value)]) for value, text in enumerate(texts, first)]
    return [(name, [] if _NUMERIC_FIELD.search(name) else values) for name, values in entries]
