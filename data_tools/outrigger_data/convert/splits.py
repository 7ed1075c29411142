"""Telling a source's training, validation and test parts apart, by the Hugging Face hub's rule.

A split is named by a keyword between `-._ ` or digits, in a folder's name or else in a file's.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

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
_GAP = re.compile(r"[-._ 0-9=]+")  # = is for Hive's split=train


def is_keyword(name: str) -> bool:
    return class_key(name) in _KEYWORDS


def usual_name(split: str) -> str:
    return _KEYWORDS.get(class_key(split), split)


@lru_cache(1 << 12)
def split_in(name: str) -> str | None:
    """Return the split that one folder's or file's name stands for."""
    found = {_KEYWORDS[word] for word in _GAP.split(name.lower()) if word in _KEYWORDS}
    return found.pop() if len(found) == 1 else None


def split_of(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_in, names)), None)


def shared_folders(paths: Iterable[str]) -> int:
    """Return how many leading folders all paths have in common."""
    folders = {posixpath.dirname(path) for path in paths}
    return len(posixpath.commonprefix([folder.split("/") if folder else [] for folder in folders]))


def splits_of_images(paths: Sequence[str]) -> list[str] | None:
    """Return each image's split, or None if the source has no splits.

    Classes are also called `train` or `test_tube`. So it takes two splits, which either hold
    most of the images or are folders with a keyword for their whole name.
    """
    start = shared_folders(paths)
    folders = {name for path in paths for name in path.split("/")[start:-1]}
    plain = len({usual_name(name) for name in folders if is_keyword(name)}) > 1
    for part, evident in ((slice(start, -1), plain), (slice(-1, None), False)):
        splits = [split_of(path.split("/")[part]) or OTHER for path in paths]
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
