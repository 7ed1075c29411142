"""Outrigger's own training loop, set up to be timed a few steps at a time. Runs inside a rank."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from timing import ENDLESS, say
from torch import nn

from outrigger.data.loader import Batch
from outrigger.methods.base import Method, student_encoder
from outrigger.methods.registry import METHODS
from outrigger.methods.schedules import Length, Rates
from outrigger.methods.seed.method import Seed
from outrigger.models.encoders import build_encoder
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.config.placement import place


@dataclass(frozen=True)
class Plan:
    """What the command line decides."""

    folder: Path
    photos: list[Path]
    rounds: int
    batch_size: int | None
    settings: dict[str, Any]

    @property
    def on_gpu(self) -> bool:
        return collectives.device().type == "cuda"

    @property
    def steps(self) -> int:
        """The steps in a turn."""
        return 20 if self.on_gpu else 1

    def method(self, name: str, arch: str, batch: tuple[int, int], **settings: Any) -> Method[Any]:
        """Random networks and constant rates. `batch` is the whole one on CPUs, and each GPU's."""
        size = batch[1] * collectives.world_size() if self.on_gpu else batch[0]
        folder = self.folder / "-".join([name, arch, *settings.values()])
        settings |= {"arch": arch, "batch_size": self.batch_size or size, "pretrained": "none"}
        settings |= {"data": folder / "shards", "output_dir": folder, **self.settings}
        folder.mkdir(exist_ok=True)
        torch.manual_seed(0)
        if name == "seed":
            return hold_rates(_seed_with_random_teacher(settings))
        return hold_rates(METHODS[name].build(METHODS[name].Settings(**settings)))


def _seed_with_random_teacher(values: dict[str, Any]) -> Seed:
    settings = Seed.Settings(**values, distill="none", dim=128)
    encoder = build_encoder("resnet50", settings.cropsize)
    head = nn.Sequential(nn.Linear(encoder.width, 2048), nn.ReLU(), nn.Linear(2048, settings.dim))
    return Seed.around(student_encoder(settings, style="seed"), Network(encoder, head), settings)


def hold_rates(method: Method[Any]) -> Method[Any]:
    rates = Rates(method.settings.scaled_lr, 0.9, getattr(method.settings, "moco_m", 1.0))
    method.rates = lambda step, length: rates
    return method


class Run(ExitStack):
    """The whole loop, with its records and reports, but no checkpoints."""

    def __init__(self, method: Method[Any]) -> None:
        super().__init__()
        self.method, self.done = method, 0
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
        return repeat(Batch(views, []))

    def train(self, batches: Iterator[Batch], steps: int) -> float:
        """Return the last loss, a mean over the ranks."""
        from outrigger.training.loop import run_steps

        these = range(self.done, self.done + steps)
        self.done += steps
        return run_steps(self.trainer, these, batches, self.reporter, self.saver).loss


def clock() -> float:
    """Wall time, once every rank and its device have come this far."""
    if collectives.device().type == "cuda":
        torch.cuda.synchronize()
    collectives.barrier()
    return time.perf_counter()


def say_once(text: str) -> None:
    if collectives.rank() == 0:
        say(text)
