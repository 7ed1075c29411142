"""From labels as people and programs spell them to numbered classes and missing values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal

from outrigger_data.errors import UserError
from outrigger_data.shards.class_matching import class_key, class_name

# pandas writes 3.0 in a column that has NaN, and NumPy 3.000e+00.
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0*|(\.\d*)?[eE][+-]\d\d)?")
_MISSING = re.compile(
    r"NA|(?i:[-–—.?]*|<na>|#na|(#n/a )?#?n[/.]a\.?|-?nan|nat|null|\\n|\((blank|empty|null)\)"
    r"|unlabell?ed|#(value|ref|div/0|name|num|null|spill|calc|error)[!?]|err:\d+|-?1\.#(ind|qnan)"
    r"|#(nv|n/[bd]|i/t|н/д))"
)
"""What spreadsheets, pandas, R and databases write where there is no value."""
_MISSING_OR_CLASS = re.compile(r"(?i)none|nil|na|missing|unknown|undefined|blank|empty|tbd|todo")
"""A wafer's defect is `none`, and a circuit board's is `missing`."""
_FILL = re.compile(r"-(99+|100|32768)")


def integer(text: str) -> int | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text) and (value := Decimal(text)) == int(value):
        return int(value)
    return None


def count_labels(labels: Iterable[str], na_values: Collection[str] | None) -> Counter[str]:
    """Count the labels that name a class. `na_values` replaces the usual missing values."""
    counts = Counter(filter(class_name, labels))
    if na_values is not None:
        given = {_key(value) for value in na_values}
        return Counter({label: n for label, n in counts.items() if _key(label) not in given})
    names = {label: class_name(label) for label in counts}
    missing = {label for label, name in names.items() if _MISSING.fullmatch(name)}
    if "+" in names.values():
        missing = {label for label in missing if names[label] != "-"}
    doubtful = sorted(x for x in names.keys() - missing if _MISSING_OR_CLASS.fullmatch(names[x]))
    rest = {label: integer(names[label]) for label in names.keys() - missing - {*doubtful}}
    if doubtful and (None in rest.values() or not rest):
        raise UserError(
            f"cannot tell whether the label {doubtful[0]!r} is a class or a missing value; pass "
            f"`--na-values {doubtful[0]}` with any other missing values, or leave it out of "
            "`--na-values` if it is a class"
        )
    rest = {label: value for label, value in rest.items() if not _FILL.fullmatch(str(value))}
    if {*rest.values()} != {-1, 1} and -2 not in rest.values():  # else -1 is a step of a scale
        rest = {label: value for label, value in rest.items() if value != -1}
    return Counter({label: counts[label] for label in rest})


def number_classes(counts: Mapping[str, int]) -> tuple[list[str], dict[str, int]]:
    """Return the classes in order, and each label's place. If all are numbers, 3.0 is 3."""
    values = {label: integer(class_name(label)) for label in counts}
    numbers = {label: value for label, value in values.items() if value is not None}
    if len(numbers) < len(values):
        return name_classes(counts)
    places = {value: place for place, value in enumerate(sorted({*numbers.values()}))}
    return list(map(str, places)), {label: places[value] for label, value in numbers.items()}


def name_classes(counts: Mapping[str, int]) -> tuple[list[str], dict[str, int]]:
    """As `number_classes`, by name alone. A class is called by its commonest spelling."""
    spellings = Counter[str]()
    for label, count in counts.items():
        spellings[class_name(label)] += count
    names: dict[str, str] = {}
    for name in sorted(spellings, key=lambda name: (-spellings[name], name)):
        names.setdefault(class_key(name), name)
    if letters := sorted(key for key in names if key != key.lower() and key.lower() in names):
        raise UserError(
            f"the labels {letters[0]!r} and {letters[0].lower()!r} may be one class or two; spell "
            "them alike or give one a longer name, or pass --no-labels"
        )
    places = {name: place for place, name in enumerate(sorted(names.values()))}
    return list(places), {label: places[names[class_key(label)]] for label in counts}


def _key(label: str) -> int | str:
    number = integer(class_name(label))
    return class_key(label) if number is None else number
