"""SemCL (Quan, Hirano and Yamakawa, ICCV 2023): a region is contrasted with its surroundings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from outrigger.data.views import View
from outrigger.methods.mocov3 import MomentumContrast
from outrigger.methods.schedules import Length, Rates, one_cycle
from outrigger.settings.methods.semcl import SemCLSettings

PRETRAINED = {
    "resnet50": "https://dl.fbaipublicfiles.com/moco-v3/r-50-1000ep/r-50-1000ep.pth.tar",
    "resnet101": "resnet101.a1h_in1k",
    **{
        f"swin_{size}": f"swin_{size}_patch4_window7_224.ms_in22k"
        for size in ("tiny", "small", "base", "large")
    },
}


def default_pretrained(arch: str) -> str | None:
    """Return the weights that SemCL starts `arch` from, if it has any."""
    return PRETRAINED.get(arch.removeprefix("torchvision:").removesuffix("_patch4_window7_224"))


class SemCL(MomentumContrast[SemCLSettings]):
    Settings = SemCLSettings
    data_kind = "pairs"

    @classmethod
    def build(cls, settings: SemCLSettings) -> Self:
        source = settings.pretrained or default_pretrained(settings.arch)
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
        (qa, qn), (ka, kn) = queries.chunk(2, dim=1), keys.chunk(2, dim=1)
        terms = []
        for i in range(3):
            j = (i + 1) % 3
            for q, same, other in ((qa, ka, kn), (qn, kn, ka)):
                if self.settings.loss_mode == "paired":
                    terms.append(self.against_other_side(q[:, i], same[rows, j], other[rows]))
                else:
                    terms.append(self.contrast(q[:, i], same[:, j], rows))
        return torch.stack(terms).sum()

    def against_other_side(self, queries: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Each query must pick its positive, `(rows, dim)`, over its own `(rows, 3, dim)`."""
        candidates = torch.cat([positives[:, None], negatives], dim=1)
        logits = torch.einsum("rd,rcd->rc", queries, candidates) / self.settings.moco_t
        return -F.log_softmax(logits, dim=1)[:, 0].mean()

    def chance_loss(self) -> float:
        return 6 * (math.log(4) if self.settings.loss_mode == "paired" else self.chance_contrast())

    def score(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        if self.settings.loss_mode != "paired":
            return super().score(queries, keys, rows)
        similarities = torch.einsum("rd,rcd->rc", queries[:, 0], keys[rows])
        return (similarities[:, 1] > similarities[:, 3:].amax(dim=1)).float().mean()
