"""SEED (Fang et al., ICLR 2021): a student matches a frozen teacher's similarities to a queue."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from outrigger.data.views import View
from outrigger.methods.base import student_encoder
from outrigger.methods.contrastive import ContrastiveMethod, share_nearest_own
from outrigger.methods.losses.queue_cross_entropy import queue_cross_entropy
from outrigger.methods.schedules import Length, Rates, half_cosine
from outrigger.methods.seed.settings import SeedSettings
from outrigger.models.encoders import Encoder
from outrigger.models.network import Network
from outrigger.models.pretrained.teachers import teacher_for
from outrigger_data.errors import UserError
from outrigger_data.limits import MOST_QUEUE_VALUES

PATCHES = 6
PATCH_SIZE = 96


class Student(Network):
    def forward(self, views: Sequence[Tensor]) -> Tensor:
        """The small patches go through in one pass, and so share BatchNorm statistics."""
        whole, *patches = views
        crops = [whole, torch.cat(patches)] if patches else [whole]
        features = self.backbone.pooled([self.normalised(pixels) for pixels in crops])
        return self.through_heads(features).unflatten(0, (len(views), -1)).transpose(0, 1)


class Seed(ContrastiveMethod[SeedSettings]):
    Settings = SeedSettings
    teacher_moves = False
    score_name = "agreement"

    @classmethod
    def build(cls, settings: SeedSettings) -> Self:
        patch_sizes = [PATCH_SIZE] if settings.small_patches else []
        teacher, identity = teacher_for(
            settings,
            family=settings.teacher_ssl,
            dim=settings.dim,
            sizes=[settings.cropsize, *filter(None, [settings.cropwidth]), *patch_sizes],
        )
        found = {"teacher_arch": teacher.arch, "teacher_ssl": teacher.family, "dim": teacher.dim}
        encoder = student_encoder(settings, style="seed", extra_sizes=patch_sizes)
        method = cls.around(encoder, teacher.network, settings.model_copy(update=found))
        method.identity |= identity
        return method

    @classmethod
    def around(cls, encoder: Encoder, teacher: Network, settings: SeedSettings) -> Self:
        assert settings.dim is not None
        if settings.queue * settings.dim > MOST_QUEUE_VALUES:
            raise UserError(
                f"--queue {settings.queue} × the teacher's width of {settings.dim} is over the "
                f"limit of {MOST_QUEUE_VALUES:,} values; use {MOST_QUEUE_VALUES // settings.dim} "
                "or less"
            )
        width = encoder.width
        hidden = [nn.Linear(width, width), nn.ReLU(True)] if settings.student_mlp else []
        head = nn.Sequential(*hidden, nn.Linear(width, settings.dim))
        method = cls(settings, Student(encoder, head), teacher)
        for name in method.queues:
            method.state[name] = F.normalize(torch.randn(settings.queue, settings.dim), dim=1)
        method.state["oldest"] = torch.tensor(0)
        return method

    @property
    def queues(self) -> list[str]:
        return ["queue", "small_queue"] if self.settings.small_patches else ["queue"]

    @staticmethod
    def views(settings: SeedSettings) -> tuple[View, ...]:
        family = settings.teacher_ssl
        area = (settings.crop_min or (0.14 if family == "swav" else 0.2), 1.0)
        blur_p = 0.5 if settings.blur else 0.0
        v2 = View(settings.cropsize, area, (0.4, 0.4, 0.4, 0.1), 0.8, grey_p=0.2, blur_p=blur_p)
        v1 = View(settings.cropsize, area, (0.4, 0.4, 0.4, 0.4), 1.0, grey_p=0.2, grey_first=True)
        whole = v1 if family == "simclr" or (family == "moco" and not settings.student_mlp) else v2
        patch = replace(v2, size=PATCH_SIZE, crop_area=(0.05, 0.14))
        return (whole, *[patch] * PATCHES) if settings.small_patches else (whole,)

    def rates(self, step: int, length: Length) -> Rates:
        settings = self.settings
        epoch: float = step // length.steps_per_epoch
        first, progress = settings.lr, epoch / math.ceil(length.epochs)
        if settings.smooth_lr:
            first, progress, epoch = 0.0, step / length.steps, step / length.steps_per_epoch
        if epoch < settings.warmup_epochs:
            lr = first + (settings.scaled_lr - first) * epoch / settings.warmup_epochs
        elif settings.cos:
            lr = half_cosine(settings.scaled_lr, 0.0, progress)
        else:
            lr = settings.scaled_lr * 0.1 ** sum(epoch >= drop for drop in settings.schedule)
        return Rates(lr, settings.momentum)

    def loss(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        """View 0 meets the queue; any further views are small patches and meet their own."""
        terms = [
            queue_cross_entropy(
                queries[:, views].flatten(0, 1),
                keys[rows, views].flatten(0, 1),
                self.state[name],
                self.settings.temp,
                self.settings.distill_t,
            )
            for name, views in zip(self.queues, (slice(0, 1), slice(1, None)), strict=False)
        ]
        return torch.stack(terms).sum()

    def chance_loss(self) -> float:
        return len(self.queues) * math.log(self.settings.queue + 1)

    def score(self, queries: Tensor, keys: Tensor, rows: slice) -> Tensor:
        """Return the share of the student's embeddings that are nearest to their own teacher's.

        Their mean cosine would mislead: it falls as the student drops what all images share.
        """
        return share_nearest_own(queries[:, 0], keys[:, 0], rows)

    def remember(self, keys: Tensor) -> None:
        """Replace the oldest entries. Of the small patches, only each image's first is kept."""
        oldest, size = self.state["oldest"], self.settings.queue
        slots = (oldest + torch.arange(len(keys), device=keys.device)) % size
        for view, name in enumerate(self.queues):
            self.state[name][slots] = keys[:, view]
        oldest.add_(len(keys)).remainder_(size)
