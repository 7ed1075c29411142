"""Outrigger's own training loop, set up to be timed a few steps at a time. Runs inside a rank."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import repeat
from typing import Any

import torch
from torch import nn

from benchmarks.support.timing import ENDLESS
from outrigger.data.batch import Batch
from outrigger.methods.base import Method, networks, student_encoder
from outrigger.methods.registry import METHODS
from outrigger.methods.schedules import Length, Rates
from outrigger.methods.seed.method import Seed
from outrigger.models.encoders import build_encoder
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.config.placement import place


def random_method(name: str, seed: int = 0, **values: Any) -> Method[Any]:
    """Build a method with random networks. SEED's teacher is a ResNet-50 with MoCo v2's head."""
    torch.manual_seed(seed)
    if name != "seed":
        return METHODS[name].build(METHODS[name].Settings(**values))
    settings = Seed.Settings(**values, distill="none", dim=128)
    encoder = build_encoder("resnet50", settings.cropsize)
    head = nn.Sequential(nn.Linear(encoder.width, 2048), nn.ReLU(), nn.Linear(2048, settings.dim))
    return Seed.around(student_encoder(settings, style="seed"), Network(encoder, head), settings)


def remove_dropout(method: Method[Any]) -> None:
    """Drop-path too. Outrigger and the baseline draw their masks differently."""
    for module in (module for one in networks(method).values() for module in one.modules()):
        for name in ("p", "drop_prob", "drop_rate"):  # PyTorch's, then timm's
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


class Run(ExitStack):
    """The whole loop, with its metrics, at constant schedules and with no checkpoints."""

    def __init__(self, method: Method[Any]) -> None:
        super().__init__()
        self.method, self.done = method, 0
        rates = Rates(method.settings.scaled_lr, 0.9, getattr(method.settings, "moco_m", 1.0))
        method.rates = lambda step, length: rates
        self.placement = place(method.settings, collectives.world_size(), collectives.device())

    def start(self) -> None:
        """Hand the networks to DeepSpeed, which changes them."""
        # These import DeepSpeed, which must wait until the rank has joined.
        from outrigger.training.checkpoint_saving import Saver
        from outrigger.training.monitoring.reporting import Reporter
        from outrigger.training.trainer import Trainer

        self.trainer = Trainer(self.method, self.placement, Length(len(ENDLESS), len(ENDLESS)))
        self.enter_context(closing(self.trainer.engine))
        self.reporter = self.enter_context(Reporter(self.trainer, ENDLESS))
        self.saver = Saver(self.trainer, {})
        self.saver.save = lambda step: None  # the loop saves whenever it ends, so after every turn

    @property
    def sides(self) -> int:
        return 2 if self.method.data_kind == "pairs" else 1

    def ready_batches(self) -> Iterator[Batch]:
        """One batch of random pixels, on the device, again and again."""
        generator = torch.Generator().manual_seed(collectives.rank())
        rows, views = self.placement.layout.per_rank, []
        for view in self.method.views(self.method.settings) * self.sides:
            # Samples of plain noise look all alike, and BatchNorm would magnify their rounding.
            tint = torch.randint(128, (rows, 1, 1, 3), generator=generator)
            noise = torch.randint(128, (rows, view.size, view.size, 3), generator=generator)
            views.append((tint + noise).to(collectives.device(), torch.uint8))
        return repeat(Batch(views))

    def train(self, batches: Iterator[Batch], steps: int) -> float:
        """Return the last loss, a mean over the ranks."""
        from outrigger.training.loop import run_steps

        these = range(self.done, self.done + steps)
        self.done += steps
        return run_steps(self.trainer, these, batches, self.reporter, self.saver).loss
