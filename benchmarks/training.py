"""Each method beside the plain PyTorch baseline, eager and compiled: on ready batches and JPEGs."""

import statistics
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from contenders import Contender, Job, Plain
from runs import Plan
from timing import ratio, say, table, take_turns

CASES = {  # a title, the method, the encoder, and the batch on CPUs and on each GPU
    "vit": ("MoCo v3, ViT-S/16", "mocov3", "vit_small", (16, 128)),
    "swin": ("SemCL, Swin-T", "semcl", "swin_tiny", (4, 16)),
    "resnet": ("MoCo v3, ResNet-18", "mocov3", "resnet18", (32, 256)),
    "seed": ("SEED, ResNet-50 to MobileNetV3", "seed", "mobilenetv3_large", (32, 256)),
    "dinov2": ("DINOv2, ViT-S/14", "dinov2", "vit_small_patch14_dinov2", (16, 64)),
}
CONTENDERS = {  # and whether it is compiled
    "baseline": (Plain, False),
    "compiled-baseline": (Plain, True),
    "eager": (Contender, False),
    "compiled": (Contender, True),
}
HEADER = ["Run", "Contender", "Samples/s from JPEGs", "Relative", "On ready batches", "Relative"]
HEADER += ["Share of a matrix product's FLOP/s", "Peak, GB"]


def check_losses(facts: dict[str, dict[str, Any]], has_dropout: bool) -> None:
    """tests/test_benchmarks.py compares more closely. With dropout, each draws differently."""
    first, *others = facts.values()
    tolerance = 0.1 if has_dropout else 1e-3 if first["precision"] == "fp32" else 0.05
    for theirs in others:
        pairs = zip(theirs["losses"], first["losses"], strict=True)
        if not all(abs(own / expected - 1) < tolerance for own, expected in pairs):
            raise AssertionError(f"the contenders' first losses differ: {facts}")


def compare(plan: Plan, case: str, names: list[str], ranks: int) -> list[list[object]]:
    title, *arguments = CASES[case]
    with ExitStack() as stack:
        jobs = {}
        for name in names:
            kind, compiles = CONTENDERS[name]
            (folder := plan.folder / f"{case}-{name}").mkdir()
            own = replace(plan, folder=folder, settings=plan.settings | {"compile": compiles})
            jobs[name] = stack.enter_context(Job(kind, own, tuple(arguments), ranks))
            jobs[name].send("warm_up")
        facts = {name: job.answer() for name, job in jobs.items()}
        check_losses(facts, has_dropout=case in ("swin", "seed"))
        turns = {
            (name, from_jpegs): partial(job.ask, "turn", from_jpegs)
            for from_jpegs in (False, True)
            for name, job in jobs.items()
        }
        first = names[0]
        seconds = take_turns(turns | {"product": partial(jobs[first].ask, "product")}, plan.rounds)
        flops = jobs["baseline"].ask("flops") if "baseline" in jobs else 0
        for job in jobs.values():
            job.ask("check")

    def row(name: str) -> list[object]:
        batch, cells = facts[name]["batch"], []
        for from_jpegs in (True, False):
            own = seconds[name, from_jpegs]
            cells += [
                f"{batch / statistics.median(own):,.4g}",
                ratio(seconds[first, from_jpegs], own),
            ]
        ideal = [flops * each for each in seconds["product"]]
        cells += [ratio(ideal, seconds[name, False], ".0%") if flops else ""]
        cells += [f"{facts[name]['peak'] / 1e9:.1f}"]
        return [f"{title}, batch {batch}, {facts[name]['precision']}", name, *cells]

    return [row(name) for name in names]


def measure_training(plan: Plan, cases: list[str], names: list[str], ranks: int) -> None:
    """Each case is printed as it ends."""
    method = (
        f"Ranks: {ranks}. Throughput is relative to the first contender. FLOPs are the baseline's."
    )
    for number, case in enumerate(cases):
        own = [name for name in names if case != "dinov2" or "baseline" not in name]
        text = table("Training", method, HEADER, rows := compare(plan, case, own, ranks))
        say("\n".join(text.splitlines()[-len(rows) :]) if number else text, end="\n")
    say("", end="\n")
