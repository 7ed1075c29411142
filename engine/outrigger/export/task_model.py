"""A fine-tuned model as other programs take it: from normalised images to logits."""

from torch import Tensor, nn

from outrigger.models.pretrained.sources import TASK_HEAD
from outrigger.models.task_networks import TaskNetwork


class TaskModel(nn.Module):
    """From `(batch, C, H, W)` to `(batch, classes)`, or a segmenter's `(batch, classes, H, W)`."""

    def __init__(self, network: TaskNetwork) -> None:
        super().__init__()
        self.network = network
        self.classes = list(network.task.classes)
        """The name of each logit."""
        self.mask_values = network.task.mask_values
        """A segmenter's: each class's value or colour in the training masks, if known."""
        self.train(network.training)

    @property
    def encoder(self) -> nn.Module:
        return self.network.encoder

    @property
    def head(self) -> nn.Module:
        return self.network.head

    def forward(self, pixels: Tensor) -> Tensor:
        if self.network.task.kind == "classification":  # ONNX loses track of a packed batch's size
            return self.head(self.encoder(pixels)).float()
        return self.network.logits(pixels)

    def head_tensors(self) -> dict[str, Tensor]:
        """Return them by the names that they have in an export."""
        return self.head.state_dict(prefix=TASK_HEAD)
