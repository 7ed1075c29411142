"""Progress bars, skipped inputs and tables, as the data commands show them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import filesize, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from outrigger_data.escaping import RESPELL, escaped
from outrigger_data.process_pool import Item
from outrigger_data.progress import Observer, Skip
from outrigger_data.shards.index import KINDS, Index
from outrigger_data.shards.shard_sets import ShardSet
from outrigger_data.shards.work_sharing import log


class PlainConsole(Console):
    """Prints a file named `[red]` or `:cat:` by its name, and in any encoding, on one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes through here, a table's cells too, before it is measured."""
        text = "\n".join(map(escaped, text.split("\n")))
        text = text.encode(self.encoding, RESPELL).decode(self.encoding)
        return super().render_str(text, **options)


def plain_console(stderr: bool = False) -> Console:
    return PlainConsole(stderr=stderr)


class TerminalObserver(Observer):
    """Shows progress and names each skipped input, on standard error, within a `with` block."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        self.is_visible = self._console.is_terminal
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )

    def __enter__(self) -> "TerminalObserver":
        if self._console.is_terminal:
            self._progress.start()
            self._console.show_cursor()  # or a signal that ends the process would leave it hidden
        return self

    def __exit__(self, *error: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def track(self, items: Iterable[Item], total: int | None, stage: str) -> Iterator[Item]:
        task = self._progress.add_task(stage, total=total)
        try:
            for item in items:
                yield item
                self._progress.advance(task)
        finally:
            self._progress.remove_task(task)
            self._progress.refresh()  # clears the line for what is logged next

    def skipped(self, skip: Skip) -> None:
        self._console.print(escaped(f"skipped {skip}"))


@contextmanager
def narrating(log: logging.Logger = log) -> Iterator[None]:
    """Show on standard error what is logged: by default, while data is opened."""
    handler, level = logging.StreamHandler(), log.level
    handler.setFormatter(_Labelled())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class _Labelled(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno >= logging.WARNING) + escaped(record.getMessage())


def print_dataset(index: Index | ShardSet, more: Iterable[tuple[str, str]] = ()) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(KINDS[index.kind].serves_as, f"{index.samples:,}")
    table.add_row("shards", f"{len(index.shards):,}")
    table.add_row("size", filesize.decimal(sum(shard.bytes for shard in index.shards)))
    if index.classes:
        names = ", ".join(index.classes[:10]) + (", ..." if len(index.classes) > 10 else "")
        table.add_row("classes", f"{len(index.classes):,}: {escaped(names)}")
    if index.scaling:
        table.add_row("scaling", str(index.scaling))
    if index.pixels:
        table.add_row("pixels", escaped(str(index.pixels)))
    for name, value in more:
        table.add_row(name, escaped(value))
    console = plain_console()
    console.print(escaped(str(index.folder) if isinstance(index, Index) else index.name))
    console.print(table)
