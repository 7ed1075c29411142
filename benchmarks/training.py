"""Each method beside the plain PyTorch baseline: on ready batches, and from JPEGs."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from baseline import Baseline, Photos
from photos import loader_of, write_shards
from runs import Plan, Run, clock, say_once
from timing import ENDLESS, ratio, table, take_turns, timed, wait_for_idle_workers
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from outrigger.data.loader import Batch
from outrigger.runtime.distributed import collectives, job

CASES = {  # the method, the encoder, and the batch on CPUs and on each GPU
    "MoCo v3, ResNet-18": ("mocov3", "resnet18", (32, 256)),
    "SemCL, Swin-T": ("semcl", "swin_tiny", (4, 32)),
    "SEED, ResNet-50 to MobileNetV3": ("seed", "mobilenetv3_large", (32, 256)),
    "MoCo v3, ViT-S/16": ("mocov3", "vit_small", (16, 256)),
}

Train = Callable[[Iterator[Any], int], float]


def normalised(run: Run, batch: Batch) -> list[Tensor]:
    """The batch as the baseline's loader would give it."""
    spec, device = run.method.student.spec, collectives.device()
    mean, std = (torch.tensor(values, device=device) for values in (spec.mean, spec.std))
    return [((view / 255 - mean) / std).permute(0, 3, 1, 2).contiguous() for view in batch.views]


@contextmanager
def without_dropout(*networks: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in (module for network in networks for module in network.modules()):
            for name in ("p", "drop_prob", "drop_rate"):  # PyTorch's, then timm's
                if isinstance(getattr(module, name, None), float):
                    stack.enter_context(patch.object(module, name, 0.0))
        yield


def loss_gap(run: Run, baseline: Baseline, steps: int) -> float:
    """Train both on the same pixels, and return the largest relative gap between their losses."""
    batches, gaps = run.ready_batches(), []
    floats = repeat(normalised(run, next(batches)))
    with without_dropout(run.method.student, run.method.teacher, baseline.model):
        for _ in range(steps):
            theirs = statistics.mean(collectives.all_gather_objects(baseline.train(floats, 1)))
            gaps.append(abs(run.train(batches, 1) / theirs - 1))
    return torch.tensor(gaps).max().item()  # unlike Python's, this keeps a NaN


def flops_of_a_step(baseline: Baseline, views: list[Tensor]) -> int:
    """A rank's products and convolutions, with a backward pass counted as two forward ones."""
    total = 0
    for passes, network in ((3, baseline.model.student), (1, baseline.model.teacher)):
        training = network.training
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            network.eval()(views[0][:1])
        network.train(training)
        total += passes * counter.get_total_flops() * len(views) * len(views[0])
    return total


def matrix_product(plan: Plan, dtype: torch.dtype) -> Callable[[], float]:
    """A turn that reports the seconds for each FLOP of the best of five large products."""
    side = 8192 if plan.on_gpu else 2048
    matrix = torch.randn(side, side).to(collectives.device(), dtype)
    return lambda: min(timed(clock, torch.mm, matrix, matrix) for _ in range(5)) / (2 * side**3)


def our_loader(plan: Plan, run: Run, workers: int) -> Iterator[Batch]:
    settings, rank = run.method.settings, collectives.rank()
    shards = Path(settings.data[0])
    if rank == 0:
        write_shards(plan.photos, shards, run.sides, settings.batch_size)
    collectives.barrier()
    loader = loader_of(shards, run.method.views(settings), run.placement.layout, rank)
    return run.enter_context(loader.batches(ENDLESS, workers, collectives.device()))


def turn(train: Train, batches: Iterator[Any], steps: int, untimed: int = 0) -> float:
    wait_for_idle_workers()  # so that no loader fills its queue at the cost of this turn
    if untimed:
        train(batches, untimed)
    return timed(clock, train, batches, steps) / steps


def compare(plan: Plan, run: Run) -> list[object]:
    device, settings = collectives.device(), run.method.settings
    rows, workers = run.placement.layout.per_rank, job.default_workers()
    photos = Photos(plan.photos, run.sides, run.method.views(settings))
    their_jpegs, our_jpegs = photos.batches(rows, workers, device), our_loader(plan, run, workers)
    baseline = Baseline(run.method, run.placement.dtype, device)
    run.start()

    # The second loss also depends on the optimizer, and on the teacher's update or the queue.
    gap = loss_gap(run, baseline, steps=2)
    if not gap < (1e-3 if run.placement.precision == "fp32" else 0.05):
        raise AssertionError(f"the baseline's loss is {gap:.1e} off Outrigger's")

    ready = run.ready_batches()
    floats = normalised(run, next(ready))
    # A GPU can outrun a loader, so it first uses up what was queued between turns. A CPU takes
    # longer over a step than a worker over a batch, which is so made within the same turn.
    queued = 3 * workers if plan.on_gpu else 0
    turns = {
        "their step": partial(turn, baseline.train, repeat(floats), plan.steps),
        "our step": partial(turn, run.train, ready, plan.steps),
        "product": matrix_product(plan, run.placement.dtype),
        "theirs in all": partial(turn, baseline.train, their_jpegs, plan.steps, queued),
        "ours in all": partial(turn, run.train, our_jpegs, plan.steps, queued),
    }
    if plan.on_gpu or settings.compile:
        take_turns(turns, 1)
    seconds = take_turns(turns, plan.rounds)
    flops = flops_of_a_step(baseline, floats)
    return [
        f"{settings.batch_size}, {run.placement.precision}",
        f"{settings.batch_size / statistics.median(seconds['ours in all']):.2f}",
        ratio(seconds["their step"], seconds["our step"]),
        ratio(seconds["theirs in all"], seconds["ours in all"]),
        f"{flops / statistics.median(seconds['our step']) / 1e9:.0f}",
        ratio([flops * each for each in seconds["product"]], seconds["our step"], ".0%"),
        f"{gap:.0e}",
    ]


def measure_training(plan: Plan, only: str | None = None) -> None:
    rows = []
    for case, arguments in CASES.items():
        if only not in (None, arguments[0]):
            continue
        with Run(plan.method(*arguments)) as run:
            rows.append([case, *compare(plan, run)])
    method = (
        f"Ranks: {collectives.world_size()}; loader workers for each: {job.default_workers()}; "
        f"views of {run.method.settings.cropsize} px. Speeds are relative to the baseline. FLOP/s "
        "are a rank's on ready batches. The gap is the larger in the first two steps' losses."
    )
    header = [
        "Method",
        "Batch",
        "Samples/s from JPEGs",
        "Speed on ready batches",
        "Speed from JPEGs",
        "GFLOP/s",
        "Share of a matrix product's",
        "Gap in the loss",
    ]
    say_once(table("Training", method, header, rows))
