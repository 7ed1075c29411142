"""A fine-tuned head's scores on validation data, and those of a classifier."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import CentreCrop
from outrigger.evaluation.features import EncodedBatches
from outrigger.evaluation.labels import read_labels
from outrigger.export.writer import input_config
from outrigger.models.task_networks import TaskNetwork
from outrigger.runtime.distributed import collectives
from outrigger_data.escaping import escaped
from outrigger_data.shards.class_matching import class_key

CONFUSION = "confusion.png"
MOST_DRAWN = 40
"""Of more classes, the confusion matrix shows those with the most errors."""


class HeadScores(NamedTuple):
    score: float
    by_class: dict[str, float]
    """In percent, as `score` is. A class that the data lacks is left out."""
    draw: Callable[[Path], Path]
    """Draws a picture into a folder, and returns its file."""


def score_classifier(
    network: TaskNetwork, data: Dataset, positions: Sequence[int], rows: int, workers: int
) -> HeadScores:
    """Return top-1 accuracy on samples that all have one of its classes. A collective."""
    crop = CentreCrop(network.spec.cropsize, input_config(network.spec)["crop_pct"])
    own: dict[int, int] = {}
    batches = EncodedBatches(lambda view: network([view]), data, positions, crop, rows)
    for crops, logits in batches.read(workers):
        own |= zip(crops.positions, logits.argmax(1).tolist(), strict=True)
    found = dict(item for part in collectives.all_gather_objects(own) for item in part.items())

    classes, (names, labels) = network.task.classes, read_labels(data)
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    renumbered = torch.tensor([numbers.get(class_key(name), -1) for name in names])
    truth, predicted = renumbered[labels[list(found)]].numpy(), np.array(list(found.values()))
    counts = np.bincount(truth, minlength=len(classes))
    hits = np.bincount(truth[truth == predicted], minlength=len(classes))
    by_class = {classes[n]: float(100 * hits[n] / counts[n]) for n in counts.nonzero()[0]}
    score = float(100 * hits.sum() / counts.sum())
    return HeadScores(score, by_class, partial(_draw_confusion, classes, truth, predicted))


def _draw_confusion(
    classes: list[str], truth: np.ndarray, predicted: np.ndarray, folder: Path
) -> Path:
    from matplotlib.figure import Figure  # slow to import

    errors = np.concatenate([side[truth != predicted] for side in (truth, predicted)])
    worst = np.argsort(-np.bincount(errors, minlength=len(classes)), kind="stable")
    shown = np.sort(worst[:MOST_DRAWN])
    counts = np.array([np.bincount(predicted[truth == n], minlength=len(classes)) for n in shown])
    shares = counts[:, shown] / counts.sum(1, keepdims=True).clip(min=1)

    side = 3 + 0.35 * len(shown)
    figure = Figure(figsize=(side, side), layout="constrained")
    part = f", for the {len(shown)} most confused classes" * (len(shown) < len(classes))
    axes = figure.add_subplot(title=f"validation images{part}", xlabel="predicted", ylabel="true")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [escaped(classes[n])[:30] for n in shown]
    axes.set_xticks(range(len(shown)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    for row, column in zip(*shares.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        count = str(counts[row, shown[column]])
        axes.text(column, row, count, ha="center", va="center", color=colour, size=8)
    figure.savefig(folder / CONFUSION, dpi=100)
    return folder / CONFUSION
