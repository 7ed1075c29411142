"""Fine-tuning as a classifier: class-weighted cross-entropy on a linear head."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.views import View
from outrigger.methods.base import Losses
from outrigger.methods.classification.settings import ClassificationSettings
from outrigger.methods.finetuning import FinetuneMethod
from outrigger.methods.step import MicroBatch
from outrigger.models.network import Network


class Classification(FinetuneMethod[ClassificationSettings]):
    Settings = ClassificationSettings
    supervision = "labels"
    task_kind = "classification"

    def __init__(self, settings: ClassificationSettings, student: Network) -> None:
        super().__init__(settings, student)
        counts = torch.tensor(settings._class_counts, dtype=torch.float32)
        weights = counts.clamp(min=1) ** -settings.class_balance
        # Their mean over the data is 1, so the loss needs no sum over the ranks.
        self.state["class_weights"] = weights * counts.sum() / (weights * counts).sum()

    @staticmethod
    def views(settings: ClassificationSettings) -> tuple[View, ...]:
        """No colour is changed by default, since a class may depend on it."""
        return (View(settings.cropsize, (settings.crop_min or 1, 1)),)

    def student_losses(self, output: Tensor, targets: Any, micro: MicroBatch) -> Losses:
        """`output` is `(rows, classes)`. The run draws only samples that have a label."""
        labels = micro.labels
        assert labels is not None
        losses = F.cross_entropy(
            output, labels, reduction="none", label_smoothing=self.settings.label_smoothing
        )
        loss = (losses * self.state["class_weights"][labels]).mean()
        return Losses(loss, score=(output.argmax(1) == labels).float().mean())
