"""Linear classifiers that train on the same batches, each at its own learning rate."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.evaluation.accuracy import Accuracy, count_hits
from outrigger.runtime.distributed import collectives

MOMENTUM = 0.9
SCORED_TOGETHER = 4096


def inverse_deviation(variance: Tensor) -> Tensor:
    """The floor keeps a unit that hardly ever fires from drowning the others when it does."""
    return (variance + 1e-3 * variance.mean() + 1e-30).rsqrt()


class Probes:
    """The ranks divide the classifiers, not the batch.

    No sum is then split among ranks, so their number cannot change the rounding, which high rates
    would amplify. And a batch of features is less to send than a gradient for each classifier.
    """

    def __init__(self, count: int, weight: Tensor) -> None:
        """Start each classifier from `weight`, `(classes, width)`, and from a bias of zero."""
        self.count = count
        weight = weight.to(collectives.device())
        self.layers = {
            number: [start.clone().requires_grad_() for start in (weight, 0 * weight[:, 0])]
            for number in range(collectives.rank(), count, collectives.world_size())
        }
        self._optimizers = {
            number: torch.optim.SGD(layer, momentum=MOMENTUM)
            for number, layer in self.layers.items()
        }

    def step(self, values: Tensor, labels: Tensor, rates: Sequence[float]) -> None:
        """Learn from a whole batch, `(batch, width)`, at one learning rate for each classifier."""
        labels = labels.to(values.device)
        for number, optimizer in self._optimizers.items():
            optimizer.param_groups[0]["lr"] = rates[number]
            optimizer.zero_grad()
            F.cross_entropy(F.linear(values, *self.layers[number]), labels).backward()
            optimizer.step()

    @torch.no_grad()
    def score(
        self, fetch: Callable[[Tensor], Tensor], positions: Tensor, labels: Tensor
    ) -> list[Accuracy | None]:
        """Each classifier's accuracy on these samples, or None if it diverged. A collective."""
        hits = torch.zeros(self.count, 2, dtype=torch.int64)
        diverged = torch.zeros(self.count, dtype=torch.int64)
        chunks = positions.split(SCORED_TOGETHER), labels.split(SCORED_TOGETHER)
        for chunk, truth in zip(*chunks, strict=True):
            values = fetch(chunk)
            for number, layer in self.layers.items():
                scores = F.linear(values, *layer)
                hits[number] += count_hits(scores, truth.to(values.device))
                diverged[number] += int(not scores.isfinite().all())
        outcomes = zip(collectives.all_sum(hits), collectives.all_sum(diverged), strict=True)
        return [None if lost else Accuracy.of(row, len(positions)) for row, lost in outcomes]
