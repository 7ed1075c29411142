"""The plot of a search: each trial's throughput against its memory."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from outrigger.tuning.plan import Plan
from outrigger.tuning.search import Result

PLOT = "speed_and_memory.png"


def draw_trials(plan: Plan, results: Sequence[Result], file: Path) -> None:
    """Points are numbered as in the table, and coloured by stage."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = figure.add_subplot(
        title=f"{plan.settings.method} with {plan.settings.arch}, ranks: {plan.hardware.ranks}",
        xlabel=f"the worst rank's peak, GB {'allocated' if plan.hardware.on_gpu else 'resident'}",
        ylabel="images/s, with one standard deviation",
    )
    best = plan.search.best(results)
    for number, result in enumerate(plan.search.ranked(results), 1):
        if result.failure:
            continue
        point, colour = (result.peak / 1e9, result.speed), f"C{result.candidate.stage}"
        axes.errorbar(*point, yerr=result.speed * result.spread, color=colour, alpha=0.4)
        axes.plot(
            *point,
            "*" if result is best else "s" if result.candidate.checkpointing else "o",
            color=colour,
            markersize=16 if result is best else 7,
            markerfacecolor=colour if plan.search.fits(result) else "white",
            label=f"{number}  {result.candidate}",
        )
        axes.annotate(str(number), point, xytext=(7, 4), textcoords="offset points")
    limit = plan.search.limit
    if limit < 1.5 * max(result.peak for result in results):  # or it would squeeze the points
        axes.axvline(limit / 1e9, color="grey", linestyle="--", label="the most that fits")
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    figure.savefig(file, dpi=100)
