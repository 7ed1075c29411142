"""SemCL (Quan, Hirano and Yamakawa, ICCV 2023): a region is contrasted with its surroundings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.views import View
from outrigger.methods.mocov3.method import MomentumContrast
from outrigger.methods.schedules import Length, Rates, one_cycle
from outrigger.methods.semcl.settings import SemCLSettings
from outrigger.runtime.compiler import compiled

POSITIVES = (1, 2, 0, 4, 5, 3)
"""For each view, the next one of its own side."""


@compiled
def paired_loss(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """Each view must pick its positive over the other side's three. Both are `(rows, 6, dim)`."""
    terms = []
    for view, positive in enumerate(POSITIVES):
        negatives = keys[:, 3:] if view < 3 else keys[:, :3]
        candidates = torch.cat([keys[:, positive, None], negatives], dim=1)
        logits = (queries[:, view, None] * candidates).sum(dim=2) / temperature
        terms.append(-F.log_softmax(logits, dim=1)[:, 0].mean())
    return torch.stack(terms).sum()


class SemCL(MomentumContrast[SemCLSettings]):
    Settings = SemCLSettings
    data_kind = "pairs"

    @classmethod
    def build(cls, settings: SemCLSettings) -> Self:
        source = settings.pretrained or settings.starting_weights
        return super().build(settings.model_copy(update={"pretrained": source}))

    @staticmethod
    def views(settings: SemCLSettings) -> tuple[View, ...]:
        views = View(settings.cropsize, crop_area=None), *MomentumContrast.views(settings)
        return tuple(replace(view, _object_share=settings.crop_object) for view in views)

    def view_metrics(self, views: Sequence[Tensor]) -> dict[str, Tensor]:
        """An anchor's view is black if its crop misses the object."""
        brightest = torch.stack([view.flatten(1).amax(dim=1) for view in views[:3]])
        return {"black_anchors": (brightest == 0).float().mean()}

    def rates(self, step: int, length: Length) -> Rates:
        lr, momentum = one_cycle(
            step, length.steps, self.settings.scaled_lr, self.settings.warmup_ratio
        )
        return Rates(lr, momentum, self.teacher_momentum(step, length))

    def loss(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        """The six views are the anchor's three, then the non-anchor's three."""
        if self.settings.loss_mode == "paired":
            return paired_loss(queries, keys[rows], self.settings.moco_t)
        terms = [self.contrast(queries[:, i], keys[:, j], rows) for i, j in enumerate(POSITIVES)]
        return torch.stack(terms).sum()

    def chance_loss(self) -> float:
        return 6 * (math.log(4) if self.settings.loss_mode == "paired" else self.chance_contrast())

    def score(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        if self.settings.loss_mode != "paired":
            return super().score(queries, keys, rows)
        similarities = torch.einsum("rd,rcd->rc", queries[:, 0], keys[rows])
        return (similarities[:, 1] > similarities[:, 3:].amax(dim=1)).float().mean()
