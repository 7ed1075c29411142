"""`outrigger compare`: the settings in which runs differ, their scores, and their curves."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from outrigger.cli.parser import Parser
from outrigger.training.comparison import compare
from outrigger_data.errors import UserError
from outrigger_data.terminal import plain_console


def main(argv: list[str]) -> None:
    parser = Parser(prog="outrigger compare", description="Show runs side by side.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("compare.png"),
        metavar="FILE.png",
        help="the curves (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    if args.output.suffix.lower() != ".png":
        raise UserError(f"--output {args.output} must end in .png")

    from outrigger.training.monitoring.curves import draw_comparison  # slow to import

    found = compare(args.runs)
    picture = str(args.output) if draw_comparison(args.runs, args.output) else None
    if args.json:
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
