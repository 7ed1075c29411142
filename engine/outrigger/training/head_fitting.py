"""A new classifier's head starts as a linear probe: logistic regression on frozen features.

Gradients through an untrained head would distort pretrained features before it had learnt.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.dataset import Dataset
from outrigger.data.sample_order import mix
from outrigger.evaluation.features import embed_samples
from outrigger.evaluation.labels import read_labels
from outrigger.evaluation.linear_classifiers import inverse_deviation
from outrigger.methods.base import Method
from outrigger.models.task_networks import Classifier
from outrigger.runtime.distributed import collectives
from outrigger.training.monitoring.encoder_copy import EncoderCopy, NoRoom

log = logging.getLogger(__name__)

USUAL_IMAGES, IMAGES_A_CLASS, MOST_IMAGES = 1_000, 10, 20_000
ROWS = 16
LOGIT_VARIANCE = 3
"""Of a logit under the weights' Gaussian prior. It sets the L2 penalty for any width."""


def fit_new_head(method: Method[Any], data: Dataset) -> str:
    """Return a clause for the log, which is empty if there was no head to fit. A collective.

    Call this before DeepSpeed takes the student apart.
    """
    student, settings = method.student, method.settings
    if not isinstance(student, Classifier) or not settings.starting_weights:
        return ""
    if collectives.from_first_rank(collectives.rank() == 0 and bool(student.head.weight.any())):
        return ""  # it came with the weights
    labels, classes = read_labels(data).values, len(student.task.classes)
    images = min(max(USUAL_IMAGES, IMAGES_A_CLASS * classes), MOST_IMAGES)
    positions = _some_of_each_class(labels.numpy(), max(1, images // classes))
    log.info("fitting the head to the features of %s images", f"{len(positions):,}")
    try:
        with EncoderCopy(student, settings.precision).holding(student.state_dict()) as network:
            features = embed_samples(
                network.features,
                data,
                positions,
                cropsize=settings.cropsize,
                crop_pct=settings.crop_pct,
                batch_size=ROWS,
                workers=settings.workers or 0,
            )
    except NoRoom:
        return "; the head starts at zero, since no device has room for the whole encoder"
    sound, taken = features.everyones()
    values = features.fetch(sound)
    if collectives.rank() == 0:  # whose weights the others are sent
        # A class weighs what it will in the run's loss.
        totals = method.state["class_weights"] * labels.bincount(minlength=classes)
        weights = (totals / taken.bincount(minlength=classes))[taken]
        weight, bias = logistic_regression(values, taken, weights / weights.mean(), classes)
        student.head.load_state_dict({"weight": weight, "bias": bias})
    return f"; the head was then fitted to {len(sound):,} images"


def _some_of_each_class(labels: np.ndarray, most: int) -> list[int]:
    order = np.lexsort((mix(np.arange(len(labels))), labels))
    places = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[places < most]).tolist()


def logistic_regression(
    features: Tensor, labels: Tensor, weights: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """Fit `(samples, width)` features once standardised; return a Linear's tensors for raw ones."""
    variance, mean = torch.var_mean(features.double(), dim=0, correction=0)
    scale = inverse_deviation(variance) / len(mean) ** 0.5
    inputs = F.pad((features - mean) * scale, (0, 1), value=1.0)  # the last is the bias's
    labels, weights = labels.to(inputs.device), weights.to(inputs)
    layer = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [layer], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(inputs @ layer.T, labels, reduction="none")
        loss = losses @ weights + layer.square().sum() / (2 * LOGIT_VARIANCE)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    weight = layer.detach()[:, :-1] * scale
    return weight, layer.detach()[:, -1] - weight @ mean
