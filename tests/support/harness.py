"""Drives the product's own loop on ready batches, with small models. Runs inside a rank."""

import json
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import nn

from outrigger.checkpoint.format import Checkpoint, find_checkpoint
from outrigger.data.batch import Batch
from outrigger.methods.schedules import Length, Rates
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import Encoder
from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.config.placement import place
from outrigger.runtime.zero.config.reading import read_config

STAGES = ["zero0", "zero1", "zero2", "zero3"]
CONFIGS = [*STAGES, "zero2_offload", "zero3_offload"]


def write_config(folder, name, **changes):
    """Write a named config under which even tiny tensors are partitioned, and return its path."""
    config = read_config(name)
    if name.startswith("zero3"):
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    path.write_text(json.dumps(config))
    return str(path)


class TinyConvNet(nn.Module):
    """Its odd sizes make tensors straddle ZeRO's partitions."""

    def __init__(self, first=7, second=15):
        super().__init__()
        self.conv1 = nn.Conv2d(3, first, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(first)
        self.conv2 = nn.Conv2d(first, second, 3, 2, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(second)

    def forward(self, x):
        x = self.bn1(self.conv1(x)).relu()
        return self.bn2(self.conv2(x)).relu().mean((2, 3))


def as_encoder(module, width, transformer=False):
    """Pixels enter as (x - 128) / 64."""
    spec = EncoderSpec("test", 8, mean=(128 / 255,) * 3, std=(64 / 255,) * 3)
    return Encoder(module, spec, width, transformer)


def hold_rates(method, lr, teacher_momentum=0.9):
    method.rates = lambda step, length: Rates(lr, 0.9, teacher_momentum)
    return method


@dataclass
class Result:
    metrics: list[dict]
    checkpoint: Checkpoint

    @classmethod
    def read(cls, folder):
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return cls([json.loads(line) for line in lines], find_checkpoint(folder))

    def column(self, name):
        return [line[name] for line in self.metrics]

    def tensors(self):
        parts = {entry["part"] for entry in self.checkpoint.manifest["files"].values()}
        return {
            f"{part}.{name}": tensor
            for part in sorted(parts)
            for name, tensor in self.checkpoint.tensors(part).items()
        }


def make_trainer(method, steps):
    from outrigger.training.trainer import Trainer

    placement = place(method.settings, collectives.world_size(), collectives.device())
    return Trainer(method, placement, Length(steps, steps))


def own_rows(trainer, views):
    rows = trainer.layout.rows(collectives.rank())
    own = [torch.cat([view[part] for part in rows]) for view in views]
    return Batch([view.to(collectives.device()) for view in own])


def run_loop(method, batches):
    """Train on `batches`: for each step, a list of whole-batch views, `(batch, H, W, 3)`."""
    from outrigger.training.checkpoint_saving import Saver
    from outrigger.training.loop import run_steps
    from outrigger.training.monitoring.reporting import Reporter

    trainer, steps = make_trainer(method, len(batches)), range(len(batches))
    method.settings.output_dir.mkdir(parents=True, exist_ok=True)
    own = (own_rows(trainer, views) for views in batches)
    reporter = Reporter(trainer, steps)
    with closing(trainer.engine), reporter:
        run_steps(trainer, steps, own, reporter, Saver(trainer, {}))
    return Result.read(method.settings.output_dir)


def change(after, before, names):
    return torch.cat([(after[name].double() - before[name].double()).flatten() for name in names])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
