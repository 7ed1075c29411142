"""The picture of a run's curves, or of several runs'."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from outrigger.checkpoint.records import read_records
from outrigger.training.monitoring.log_files import dispensable
from outrigger.training.run_folder import KNN, METRICS
from outrigger_data.errors import UserError
from outrigger_data.escaping import escaped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVES = "curves.png"
MOST_POINTS = 1000
_MARK = "Outrigger comparison"

Series = dict[str, list[tuple[int, float]]]

PANELS = {
    "top1": "validation top-1 (%)",
    "miou": "validation mIoU (%)",
    "spread": "spread of the embeddings",
    "dimensions": "directions that the embeddings use",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "loss_scale": "loss scale",
    "images_per_second": "images/s",
}


def draw_curves(folder: Path, score_name: str, terms: Iterable[str]) -> None:
    """`score_name` and `terms`, the names of its losses, are the method's."""
    own = {f"loss_{name}": f"loss: {name}" for name in terms} | {score_name: score_name}
    panels = {"loss": "loss (dashed: chance)"} | own | PANELS
    with dispensable(folder / CURVES):
        series = _read_series(folder, panels)
        if any(series[name] for name in panels):
            _figure({"": series}, panels).savefig(folder / CURVES, dpi=100)


def draw_comparison(folders: list[Path], file: Path) -> bool:
    """Return whether there was anything to draw."""
    if file.exists() and _MARK.encode() not in file.read_bytes():
        raise UserError(f"{file} exists and is not a comparison; choose another --output")
    panels = {
        "loss": "loss (dashed: chance)",
        "accuracy": "accuracy",
        "agreement": "agreement",
    } | PANELS
    runs = {str(folder): _read_series(folder, panels) for folder in folders}
    if not any(series[name] for series in runs.values() for name in panels):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    _figure(runs, panels).savefig(file, dpi=100, metadata={"Software": _MARK})
    return True


def _figure(runs: dict[str, Series], panels: dict[str, str]) -> "Figure":
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.lines import Line2D

    for series in runs.values():
        if {scale for _, scale in series["loss_scale"]} == {1.0}:
            series["loss_scale"] = []
    names = [name for name in panels if any(series[name] for series in runs.values())]
    rows, legend = math.ceil(len(names) / 3), 0.25 * len(runs) * (len(runs) > 1)
    figure = Figure(figsize=(13, height := 3.2 * rows + legend))
    figure.subplots_adjust(0.06, 0.6 / height, 0.98, 1 - (0.4 + legend) / height, 0.25, 0.4)
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, number, title=panels[name], xlabel="step")
        axes.grid(alpha=0.3)
        for colour, series in enumerate(runs.values()):
            if series[name]:
                points = _thinned(series[name])
                axes.plot(*points.T, f"C{colour}", lw=1, marker="." if len(points) < 50 else None)
            if name == "loss" and series["chance_loss"]:
                axes.plot(*_thinned(series["chance_loss"]).T, "--", color="grey", lw=1)
    if legend:
        lines = [Line2D([], [], color=f"C{colour}") for colour in range(len(runs))]
        shown = [escaped(name).replace("$", r"\$") for name in runs]
        figure.legend(lines, shown, loc="upper center", frameon=False)
    return figure


def _read_series(folder: Path, panels: dict[str, str]) -> Series:
    series: Series = {name: [] for name in (*panels, "chance_loss")}
    for file in (METRICS, KNN):
        for values in read_records(folder / file):
            for name, points in series.items():
                if isinstance(values.get(name), int | float):
                    points.append((values["step"], values[name]))
    return series


def _thinned(points: list[tuple[int, float]]) -> np.ndarray:
    """Average neighbouring steps, so that a long run shows a curve instead of a band."""
    groups = np.array_split(np.array(points), min(len(points), MOST_POINTS))
    return np.array([group.mean(axis=0) for group in groups])
