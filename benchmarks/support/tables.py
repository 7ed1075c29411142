"""Markdown tables, printed a row at a time, so that an interrupted benchmark leaves its results."""

import sys


def print_row(*cells: object) -> None:
    # A rank's `sys.stdout` is its log.
    print(f"| {' | '.join(map(str, cells))} |", file=sys.__stdout__, flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))
