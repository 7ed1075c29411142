"""Each contender of the training benchmark as a job of its own, which trains when it is told to.

Within one process, the baseline would share the allocator's settings with Outrigger.
"""

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import repeat
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.support.images import loader_of, write_shards
from benchmarks.support.timing import ENDLESS, timed, wait_for_idle_workers
from benchmarks.throughput.baseline import Baseline, normalised
from benchmarks.throughput.baseline_loader import Photos
from benchmarks.throughput.runs import Run, random_method, remove_dropout
from outrigger.data.rendering import prepare_worker
from outrigger.runtime.distributed import collectives, logs
from outrigger.runtime.distributed.peak_memory import peak_memory
from outrigger.runtime.launch import job, launcher

GPU_STEPS = 20
"""In a turn. On a CPU, a turn is one step."""


@dataclass(frozen=True)
class Plan:
    method: str
    settings: dict[str, Any]
    photos: list[Path]
    ranks: int
    with_dropout: bool = True


def clock() -> float:
    """Wall time, once every rank and its device have come this far."""
    if collectives.device().type == "cuda":
        torch.cuda.synchronize()
    collectives.barrier()
    return time.perf_counter()


class Contender:
    """Outrigger. It lives in a rank."""

    def __init__(self, run: Run, photos: list[Path]) -> None:
        self.run, self.photos = run, photos
        self.on_gpu = collectives.device().type == "cuda"
        self.ready: Iterator[Any] = run.ready_batches()
        self.jpegs: Iterator[Any] = iter(())

    def start(self) -> None:
        run, settings, rank = self.run, self.run.method.settings, collectives.rank()
        if self.photos:
            prepare_worker()
            shards = Path(settings.data[0])
            if rank == 0:
                write_shards(self.photos, shards, run.sides, settings.batch_size)
            collectives.barrier()
            loader = loader_of(shards, run.method.views(settings), run.placement.layout, rank)
            batches = loader.batches(ENDLESS, job.default_workers(), collectives.device())
            self.jpegs = run.enter_context(batches)
        run.start()

    def train(self, batches: Iterator[Any], steps: int) -> float:
        return self.run.train(batches, steps)

    def first_losses(self, steps: int) -> list[float]:
        """The second also depends on the optimizer, and on the teacher's update or the queue."""
        return [self.train(self.ready, 1) for _ in range(steps)]

    def warm_up(self) -> dict[str, Any]:
        """Return the first losses, the precision and the peak memory. Compiling happens here."""
        self.start()
        losses = self.first_losses(2)
        if self.on_gpu:
            self.train(self.ready, GPU_STEPS)  # until the loss scale has settled
            torch.cuda.reset_peak_memory_stats()
            self.train(self.ready, 1)
            torch.cuda.empty_cache()
        return {"losses": losses, "precision": self.run.placement.precision, "peak": peak_memory()}

    def turn(self, from_jpegs: bool) -> float:
        """Return the seconds of a step."""
        batches, steps = self.jpegs if from_jpegs else self.ready, GPU_STEPS if self.on_gpu else 1
        if self.on_gpu:
            # A GPU can outrun a loader, so it first uses up what was queued between turns. A CPU
            # takes longer over a step than a worker over a batch, which is so made within the turn.
            self.train(batches, 2 + 2 * job.default_workers() * from_jpegs)
        seconds = timed(clock, self.train, batches, steps) / steps
        wait_for_idle_workers()  # so that no loader fills its queue at the cost of the next turn
        if self.on_gpu:
            torch.cuda.empty_cache()
        return seconds

    def check(self) -> None:
        if self.run.placement.compiles and not self.run.trainer.compiler.is_on:
            raise AssertionError("the compiled run fell back to eager mode")


class Plain(Contender):
    """The baseline."""

    def start(self) -> None:
        run, device = self.run, collectives.device()
        spec, views = run.method.student.spec, run.method.views(run.method.settings)
        if self.photos:
            photos = Photos(self.photos, run.sides, views)
            self.jpegs = photos.batches(
                run.placement.layout.per_rank, job.default_workers(), device
            )
        self.baseline = Baseline(run.method, run.placement.dtype, device, run.placement.compiles)
        self.ready = repeat(normalised(next(self.ready).views, spec))

    def train(self, batches: Iterator[Any], steps: int) -> float:
        return statistics.mean(collectives.all_gather_objects(self.baseline.train(batches, steps)))

    def check(self) -> None:
        pass


class Job(ExitStack):
    """The ranks of one contender, as the benchmark's own process sees them."""

    def __init__(self, kind: type[Contender], plan: Plan) -> None:
        super().__init__()
        context, port = multiprocessing.get_context("spawn"), launcher.free_port()
        self.connections = []
        for rank in range(plan.ranks):
            ours, theirs = context.Pipe()
            environment = launcher.rank_environment(rank, plan.ranks, port)
            process = context.Process(target=serve, args=(theirs, environment, kind, plan))
            process.start()
            theirs.close()
            self.callback(process.join)
            self.connections.append(self.enter_context(ours))

    def send(self, *call: object) -> None:
        for connection in self.connections:
            connection.send(call)

    def answer(self) -> Any:
        first, *_ = (connection.recv() for connection in self.connections)
        return first

    def ask(self, *call: object) -> Any:
        self.send(*call)
        return self.answer()


def serve(
    connection: Connection, environment: dict[str, str], kind: type[Contender], plan: Plan
) -> None:
    def work() -> None:
        logs.console.quiet = True
        method = random_method(plan.method, **plan.settings)
        if not plan.with_dropout:
            remove_dropout(method)
        with Run(method) as run, suppress(EOFError):
            contender = kind(run, plan.photos)
            while True:
                name, *arguments = connection.recv()
                connection.send(getattr(contender, name)(*arguments))

    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # a DataLoader's usual way
    job.run_rank(work)
