"""The tables of `outrigger tune`, and the same facts for `--json`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from rich import box
from rich.table import Table

from outrigger.settings.definitions import crop_in_words
from outrigger.tuning.advice import PARTS, size, verdict
from outrigger.tuning.plan import Plan
from outrigger.tuning.search import Result
from outrigger.tuning.search_space import PLACEMENTS, Candidate


def heading(plan: Plan) -> str:
    settings, hardware = plan.settings, plan.hardware
    place = settings.teacher_placement
    text = (
        f"{settings.method} with {settings.arch} at {crop_in_words(settings)}: "
        f"{sum(plan.model.workload.trained) / 1e6:,.1f} M weights to train, "
        + f"the teacher's EMA {'sharded' if place == 'sharded' else 'on the host'}, "
        * (place != "device")
        + f"{plan.placement.precision}, effective batch {settings.effective_batch}, "
        f"on {hardware.ranks} {'GPU' if hardware.on_gpu else 'CPU'} "
        f"rank{'s' * (hardware.ranks > 1)}."
    )
    if plan.budget:
        text += f"\nThe budget is {size(plan.budget)} a rank."
        if 0 < plan.search.limit < plan.budget:
            text += f" With room to save, a trial may reach {size(plan.search.limit)}."
    return text


def _stages(plan: Plan) -> list[Candidate]:
    """Each stage at the user's own micro-batch; the user's own stage with its own buckets."""
    own = plan.search.own
    found = [own if p == (own.stage, own.offload) else own.placed(*p) for p in PLACEMENTS]
    return [candidate for candidate in found if candidate in plan.estimates]


def estimate_table(plan: Plan) -> Table:
    stages, own = _stages(plan), plan.search.own
    estimates = [plan.estimates[candidate] for candidate in stages]
    unit, scale = ("GB", 1e9) if max(e.peak for e in estimates) >= 1e10 else ("MB", 1e6)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(f"A rank's {unit} at\nmicro-batch {own.micro_batch}", no_wrap=True)
    for candidate in stages:
        table.add_column(f"zero{candidate.stage}" + "\noffl." * candidate.offload, justify="right")

    def add(title: str, counts: list[int], style: str | None = None) -> None:
        digits = 2 if unit == "GB" else 0
        table.add_row(title, *(f"{count / scale:,.{digits}f}" for count in counts), style=style)

    for name, title in PARTS.items():
        add(title, [getattr(estimate, name) for estimate in estimates])
    table.add_section()
    add("peak" if plan.hardware.on_gpu else "peak, resident", [e.peak for e in estimates], "bold")
    toggled = [replace(c, checkpointing=not own.checkpointing) for c in stages]
    if toggled[0].usual() in plan.estimates:
        title = f"  with{'out' * own.checkpointing} checkpointing"
        add(title, [plan.model.estimate(candidate).peak for candidate in toggled])
    add("offloaded to the host", [estimate.offloaded for estimate in estimates])
    add("sent a step", [estimate.sent for estimate in estimates])
    if plan.budget:
        table.add_section()
        for title, recomputes in (("micro-batch that fits", False), ("  with checkpointing", True)):
            table.add_row(title, *(str(_largest_fit(plan, c, recomputes) or "–") for c in stages))
    return table


def _largest_fit(plan: Plan, stage: Candidate, checkpointing: bool) -> int:
    kind = stage.stage, stage.offload, checkpointing
    fitting = [c for c, peak in plan.search.predicted.items() if peak <= plan.search.limit]
    return max((c.micro_batch for c in fitting if c.kind == kind), default=0)


def trial_table(plan: Plan, results: Sequence[Result]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("#", justify="right")
    table.add_column("config")
    for title in ("images/s", "measured", "predicted"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("verdict", overflow="fold")
    best, own = plan.search.best(results), plan.search.own
    for number, result in enumerate(plan.search.ranked(results), 1):
        digits = int(result.speed < 100)
        speed = f"{result.speed:,.{digits}f} ± {result.speed * result.spread:,.{digits}f}"
        table.add_row(
            str(number),
            f"{result.candidate}{' (untuned)' * (result.candidate == own)}",
            *(("–", "–") if result.failure else (speed, size(result.peak))),
            size(plan.estimates[result.candidate].peak),
            verdict(plan, result, best),
            style="bold" if result is best else None,
        )
    if plan.search.expected(own, results) > plan.search.limit and own not in (
        result.candidate for result in results
    ):
        predicted = size(plan.estimates[own].peak)
        table.add_row("", f"{own} (untuned)", "–", "–", predicted, "not tried: it would not fit")
    return table


def described(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    share = plan.settings.effective_batch // plan.hardware.ranks
    return asdict(candidate) | {
        "grad_accum": share // candidate.micro_batch,
        "predicted_memory": plan.estimates[candidate].peak,
    }


def estimates_as_json(plan: Plan) -> list[dict[str, Any]]:
    return [described(plan, c) | {"bytes": asdict(plan.estimates[c])} for c in _stages(plan)]


def trials_as_json(plan: Plan, results: Sequence[Result]) -> list[dict[str, Any]]:
    best = plan.search.best(results)
    return [
        described(plan, result.candidate)
        | {
            "status": result.failure or ("fits" if plan.search.fits(result) else "over budget"),
            "verdict": verdict(plan, result, best),
            "images_per_second": None if result.failure else result.speed,
            "spread": None if result.failure else result.speed * result.spread,
            "memory": result.peak or None,
        }
        for result in plan.search.ranked(results)
    ]
