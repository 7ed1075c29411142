"""Several runs side by side: the settings that differ, their scores and their curves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrigger.checkpoint.best import read_best
from outrigger.checkpoint.records import read_records
from outrigger.settings.yaml_files import parse_yaml
from outrigger.training.run_folder import CONFIG, KNN, METRICS
from outrigger_data.errors import UserError

LAST_STEPS = 20
"""The loss and the throughput are means over so many."""


@dataclass(frozen=True)
class Comparison:
    runs: list[str]
    settings: dict[str, list[Any]]
    """Those that differ, with a value for each run."""
    results: dict[str, list[float | None]]


def compare(folders: list[Path]) -> Comparison:
    settings = [_settings(folder) for folder in folders]
    results = [_results(folder) for folder in folders]
    differing = {
        name: values
        for name, values in _by_name(settings).items()
        if name != "output_dir" and any(value != values[0] for value in values)
    }
    return Comparison([str(folder) for folder in folders], differing, _by_name(results))


def _by_name(runs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: [run.get(name) for run in runs] for name in names}


def _settings(folder: Path) -> dict[str, Any]:
    """The file is not checked as a recipe, since a plug-in may have written it."""
    file = folder / CONFIG
    stored = parse_yaml(file.read_bytes(), file) if file.is_file() else None
    if not isinstance(stored, dict):
        raise UserError(f"{folder} is not a run folder: it has no {CONFIG} with settings")
    return stored


def _results(folder: Path) -> dict[str, float]:
    lines = [
        {name: line.get(name) for name in ("step", "loss", "images_per_second")}
        for line in read_records(folder / METRICS)
    ]
    results: dict[str, Any] = {"steps": lines[-1]["step"] if lines else 0}
    for name in ("loss", "images_per_second"):
        if values := [value for line in lines[-LAST_STEPS:] if (value := line[name]) is not None]:
            results[name] = sum(values) / len(values)
    for line in read_records(folder / KNN):
        for metric in line.keys() - {"step"}:
            results[f"{metric}_at_start" if line["step"] == 0 else metric] = line[metric]
    if best := read_best(folder):
        results |= {f"best_{best.metric}": best.score, "best_step": best.step}
    return results
