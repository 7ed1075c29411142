"""The classes of a data set. Each folder numbers its own, so only names can be compared."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrigger.data.dataset import Dataset
from outrigger_data.errors import UserError
from outrigger_data.index import NO_LABEL

log = logging.getLogger(__name__)


class Labels(NamedTuple):
    classes: list[str]
    values: Tensor
    """int64 `(samples,)`, by position: a place in `classes`, or -1 for no label."""


def read_labels(data: Dataset) -> Labels:
    """Number the classes of all of the data's folders together, in order of appearance."""
    numbers: dict[str, int] = {}
    parts = []
    for index in data.indexes:
        own = [numbers.setdefault(name, len(numbers)) for name in index.classes]
        renumbered = np.array([*own, NO_LABEL], np.int64)  # so that -1 stays -1
        for shard in index.shards:
            labels = np.load(index.folder / shard.offsets, mmap_mode="r")["label"]
            if labels.max(initial=NO_LABEL) >= len(own):
                raise UserError(
                    f"{index.folder / shard.name} has the label {labels.max()}, but the index "
                    f"names {len(own)} classes; shard the images again"
                )
            parts.append(renumbered[labels])
    return Labels(list(numbers), torch.from_numpy(np.concatenate(parts)))


def check_single_images(data: Dataset, flag: str) -> None:
    if data.kind != "images":
        raise UserError(
            f"{flag} {_folders(data)} holds {data.kind}, and features are taken from single "
            "images; give a set that `outrigger shard folder` or `outrigger shard tsv` wrote"
        )


def labelled_classes(data: Dataset, flag: str) -> list[str]:
    """Return the classes that have a sample. Raises unless every sample is a labelled image."""
    check_single_images(data, flag)
    classes, values = read_labels(data)
    if len(missing := (values == NO_LABEL).nonzero()):
        problem = (
            "has no labels"
            if len(missing) == len(data)
            else f"has no label for {len(missing):,} of its {len(data):,} samples, "
            f"such as {data.name(int(missing[0]))}"
        )
        raise UserError(
            f"{flag} {_folders(data)} {problem}, and a score needs them; shard images that lie "
            "in one subfolder for each class, or a TSV file with labels"
        )
    return [classes[number] for number in values.unique().tolist()]


def match_classes(train: Dataset, val: Dataset) -> list[str]:
    """Return the training set's classes. Raises unless they can score every validation sample."""
    known = set(labelled_classes(train, "--train-data"))
    if missing := [name for name in labelled_classes(val, "--val-data") if name not in known]:
        raise UserError(
            f"{_folders(val)} has classes with no sample in {_folders(train)}: "
            f"{_listing(missing)}. Classes are matched by name, and the training set has "
            f"{_listing(sorted(known))}; give both sets the same class names"
        )
    if len(known) < 2:
        raise UserError(
            f"--train-data {_folders(train)} has the one class {known.pop()!r}, so any model "
            "would score 100; shard the folder whose subfolders are the classes"
        )
    return read_labels(train).classes


def warn_of_overlap(train: Dataset, val: Dataset) -> None:
    """Warn where a validation folder is also a training folder, or a copy of one."""
    for index in val.indexes:
        if any(index.shards == other.shards for other in train.indexes):
            log.warning("the images of %s are in both sets, so the score is too high", index.folder)


def _folders(data: Dataset) -> str:
    return " ".join(str(index.folder) for index in data.indexes)


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more
