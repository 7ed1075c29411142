"""Cross-entropy and soft Dice of masks, as sums, so that any part of a batch adds its share.

A mask is int64 `(rows, H, W)`, in which an ignored pixel is -1.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger_data.images.stored_masks import IGNORED


def class_areas(masks: Tensor, classes: int) -> Tensor:
    """Return each image's pixels of each class, int64 `(rows, classes)`."""
    return _sum_by_class(torch.ones_like(masks), masks, classes)


def class_weights(pixels: Tensor, balance: float) -> Tensor:
    """From each class's pixels to its frequency to the power `-balance`, with a mean of 1."""
    weights = pixels.clamp(min=1).float() ** -balance
    return weights * pixels.sum() / (weights * pixels).sum().clamp(min=1)


def cross_entropy_and_dice(logits: Tensor, masks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sum over valid pixels, and that of 1 - Dice over each image's classes.

    In the second, a class of ten pixels weighs as much as the background. A class that an image
    lacks has no Dice there. Nor does Dice lift a class whose probability has fallen near 0, as
    the weighted cross-entropy does.
    """
    classes, log_probabilities = logits.shape[1], logits.log_softmax(dim=1)
    surprise = F.nll_loss(log_probabilities, masks, ignore_index=IGNORED, reduction="none")
    overlap = _sum_by_class(torch.exp(-surprise), masks, classes)
    predicted = (log_probabilities.exp() * (masks != IGNORED)[:, None]).sum(dim=(2, 3))
    areas = class_areas(masks, classes)
    dice = 2 * overlap / (predicted + areas.clamp(min=1))
    weighted = _sum_by_class(surprise, masks, classes) * weights
    return weighted.sum(), ((1 - dice) * (areas > 0)).sum()


def _sum_by_class(values: Tensor, masks: Tensor, classes: int) -> Tensor:
    """Line by line first, which rounds less, and spares a GPU's threads a queue at one address."""
    lines = values.new_zeros(*masks.shape[:2], classes + 1)
    return lines.scatter_add(2, masks + 1, values).sum(dim=1)[:, 1:]
