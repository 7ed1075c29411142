"""Labels from the folders that images lie in."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

from outrigger_data.convert.label_values import name_classes
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.splits import split_in, split_of
from outrigger_data.errors import UserError, some
from outrigger_data.escaping import printable
from outrigger_data.shards.index import NO_LABEL

_UNLABELLED = re.compile(r"(?i)_?(unlabell?ed|unsup(ervised)?)")


class UnclearClasses(UserError):
    """Two levels of folders could be the classes."""


def read_class_folders(
    paths: Sequence[str], has_splits: bool, level: int | None, job: Conversion
) -> tuple[list[str], Sequence[int]]:
    """Return the classes, and each image's. `level` counts the folders of a path from 1."""
    counts = Counter(path.rpartition("/")[0] for path in paths)
    levels = {folder: list(enumerate(folder.split("/"), 1)) if folder else [] for folder in counts}
    if level is None:
        names = _class_folders(levels, has_splits)
    elif not (names := {f: own[level - 1][1] for f, own in levels.items() if len(own) >= level}):
        raise UserError(f"--label-level is {level}, but no image lies {level} folders deep")
    sizes = Counter[str]()
    for folder, name in names.items():
        sizes[name] += counts[folder]
    classes, places = name_classes({n: x for n, x in sizes.items() if not _UNLABELLED.fullmatch(n)})
    labels = {folder: places.get(name, NO_LABEL) for folder, name in names.items()}
    numbers = array("i", (labels.get(path.rpartition("/")[0], NO_LABEL) for path in paths))
    if classes and (without := numbers.count(NO_LABEL)):
        job.notes.append(f"images outside any class folder have no label: {without:,}")
    return [printable(name) for name in classes], numbers


def _class_folders(levels: dict[str, list[tuple[int, str]]], has_splits: bool) -> dict[str, str]:
    """Take the outermost folder that is no split, and that does not hold all of the others."""
    named = sum(bool(split_of(folder.split("/"))) for folder in levels)
    if has_splits and 2 * named > len(levels):  # else file names give them, and `train` is a class
        levels = {folder: _without_split(own) for folder, own in levels.items()}
    levels = {f: own for f, own in levels.items() if own and not _UNLABELLED.fullmatch(own[0][1])}
    while len({own[0] for own in levels.values()}) == 1:
        inside = {folder: own[1:] for folder, own in levels.items() if own[1:]}
        if len(inside) < len(levels) and len({own[0] for own in inside.values()}) < 2:
            break
        levels = inside
    parents = defaultdict(set)
    for own in levels.values():
        if len(own) > 1:
            parents[own[1]].add(own[0])
    recurring = sorted(inner for inner, outer in parents.items() if len(outer) > 1)
    if len(recurring) > 1 and 2 * len(recurring) >= len(parents):
        outer = sorted(parents[recurring[0]])
        one, other = (some([name for _, name in x], most=3) for x in (outer, recurring))
        raise UnclearClasses(
            f"cannot tell which folders are the classes; pass --label-level {outer[0][0]} for "
            f"{one}, --label-level {recurring[0][0]} for {other}, or --no-labels"
        )
    return {folder: own[0][1] for folder, own in levels.items()}


def _without_split(levels: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Drop the split's folder, and the twin inside it that unpacking an archive may leave."""
    split = next((name for _, name in levels if split_in(name)), None)
    at = next((n for n, (_, name) in enumerate(levels) if name == split), len(levels))
    twin = [name for _, name in levels[at : at + 2]] == [split] * 2 and len(levels) > at + 2
    return levels[:at] + levels[at + 1 + twin :]
