"""Telling a source's training, validation and test parts apart, by the Hugging Face hub's rule.

A split is named by a keyword between `-._ ` or digits, in a folder's name or else in a file's.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from outrigger_data.convert.pipeline import Conversion
from outrigger_data.errors import UserError, some
from outrigger_data.shards.class_matching import class_key

ALL = "all"
OTHER = "other"
"""The split of files that lie beside the named ones."""

_KEYWORDS = {
    keyword: split
    for split, keywords in {
        "train": "train training",
        "validation": "validation valid dev val",
        "test": "test testing eval evaluation",
    }.items()
    for keyword in keywords.split()
}
_IN_WORD = "[^-._ 0-9=]"  # = is for Hive's split=train
_KEYWORD = re.compile(f"(?<!{_IN_WORD})({'|'.join(_KEYWORDS)})(?!{_IN_WORD})")


def is_keyword(name: str) -> bool:
    return class_key(name) in _KEYWORDS


def usual_name(split: str) -> str:
    return _KEYWORDS.get(class_key(split), split)


def split_in(name: str) -> str | None:
    """Return the split that one folder's or file's name stands for."""
    found = {_KEYWORDS[word] for word in _KEYWORD.findall(name.lower())}
    return found.pop() if len(found) == 1 else None


def split_of(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_in, names)), None)


def shared_levels(folders: Iterable[str]) -> int:
    """Return how many leading names all of the folders' paths have in common."""
    shared = posixpath.commonpath(list(folders))
    return shared.count("/") + 1 if shared else 0


def splits_of_images(paths: Sequence[str]) -> list[str] | None:
    """Return each image's split, or None if the source has no splits.

    Classes are also called `train` or `test_tube`. So it takes two splits, which either hold
    most of the images or are folders with a keyword for their whole name.
    """
    folders = {path.rpartition("/")[0] for path in paths}
    start = shared_levels(folders)
    names = {folder: folder.split("/")[start:] for folder in folders}
    plain = len({usual_name(x) for own in names.values() for x in own if is_keyword(x)}) > 1
    for part, split_for, evident in (
        (0, {folder: split_of(own) for folder, own in names.items()}.get, plain),
        (2, split_in, False),
    ):
        splits = [split_for(path.rpartition("/")[part]) or OTHER for path in paths]
        if len({*splits} - {OTHER}) > 1 and (evident or 2 * splits.count(OTHER) < len(paths)):
            return splits
    return None


def chosen_split(
    splits: Sequence[str] | None, wanted: str | None, source: object, job: Conversion
) -> list[int] | None:
    """Return the places of the files in the wanted split, by default `train`; None for all."""
    counts = Counter(splits or ["train"])
    chosen = usual_name(wanted or (next(iter(counts)) if len(counts) == 1 else "train"))
    if chosen == ALL or counts.keys() == {chosen}:
        return None
    if splits is None:
        raise UserError(f"{source} has no splits; leave --split out")
    if chosen not in counts:
        raise UserError(
            f"{source} has the splits {some(list(counts))}; choose one with --split, or `{ALL}`"
        )
    others = [f"{name} ({n:,})" for name, n in counts.items() if name != chosen]
    job.facts.append(("split", f"{chosen}, and not {some(others)}; see --split"))
    return [number for number, split in enumerate(splits) if split == chosen]
