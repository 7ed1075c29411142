"""An encoder with the head of a task: from pixels to class logits."""

from collections.abc import Sequence

from torch import Tensor, nn

from outrigger.models.encoders import Encoder
from outrigger.models.network import Network
from outrigger.models.segmentation_head import SegmentationHead
from outrigger.models.task_spec import TaskSpec


class TaskNetwork(Network):
    """Its tensors are named `encoder.*` and `head.*`."""

    task: TaskSpec
    head: nn.Module

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        return self.logits(self.normalised(views[0]))

    def logits(self, pixels: Tensor) -> Tensor:
        """From normalised `(rows, C, H, W)` to fp32 `(rows, classes)`, or that for each pixel."""
        raise NotImplementedError


class Classifier(TaskNetwork):
    """A linear layer on the pooled features, as timm's classifiers have. It starts at zero."""

    head: nn.Linear

    def __init__(self, encoder: Encoder, task: TaskSpec) -> None:
        super().__init__(encoder)
        self.task, self.head = task, nn.Linear(encoder.width, len(task.classes))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def logits(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone.pooled([pixels])).float()


class Segmenter(TaskNetwork):
    """A light head on the encoder's feature maps at several depths."""

    def __init__(self, encoder: Encoder, task: TaskSpec) -> None:
        super().__init__(encoder)
        self.task, self.taps = task, self.backbone.taps(self.spec)
        widths = [*(tap.width for tap in self.taps), self.backbone.map_width(self.spec)]
        channels, classes = self.spec.channels, len(task.classes)
        self.head = SegmentationHead(channels, widths, classes, task.head["width"])

    def logits(self, pixels: Tensor) -> Tensor:
        return self.head(pixels, self.backbone.feature_maps(pixels, self.taps))


def task_network(encoder: Encoder, task: TaskSpec) -> TaskNetwork:
    """Return the encoder with a new head."""
    if task.kind == "classification":
        return Classifier(encoder, task)
    return Segmenter(encoder, task)
