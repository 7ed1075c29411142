"""`outrigger compare`: the settings in which runs differ, their scores, and their curves."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from outrigger.cli.flags import Command
from outrigger.settings.command_options import JsonOption
from outrigger.settings.fields import setting
from outrigger.settings.value_types import LocalPath
from outrigger.training.comparison import compare
from outrigger_data.errors import UserError
from outrigger_data.terminal import plain_console


class CompareOptions(JsonOption):
    """Show the settings, scores and curves of several runs side by side.

    outrigger compare runs/a runs/b
    """

    runs: list[LocalPath] = setting("run folders")
    output: LocalPath = setting("the plot of the curves", Path("compare.png"), metavar="FILE.png")


def main(argv: list[str]) -> None:
    options = Command("compare", CompareOptions, "runs").parse(argv)
    if options.output.suffix.lower() != ".png":
        raise UserError(f"--output {options.output} must end in .png")

    from outrigger.training.monitoring.curves import draw_comparison  # slow to import

    found = compare(options.runs)
    picture = str(options.output) if draw_comparison(options.runs, options.output) else None
    if options.as_json:
        print(json.dumps(asdict(found) | {"picture": picture}, default=str))
        return
    table = Table(box=None, pad_edge=False)
    for title in ("", *found.runs):
        table.add_column(title, overflow="fold")
    for name, values in found.settings.items():
        table.add_row(name, *("-" if value is None else str(value) for value in values))
    table.add_row(*[] if found.settings else ["(the same settings)"])
    for name, values in found.results.items():
        table.add_row(name.replace("_", " "), *map(_shown, values))
    plain_console().print(table, soft_wrap=False)
    plain_console().print(f"The curves are in {picture}." if picture else "No run has a step yet.")


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
