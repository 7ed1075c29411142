"""The argument parser that every command uses."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from outrigger import plugin_loading
from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import PIPE, without_secrets


class Parser(argparse.ArgumentParser):
    """Never abbreviates a flag, and raises `UserError` for a mistake."""

    intermixed = False
    """Whether the flags are read first, and then the positional words."""

    def __init__(self, takes_plugins: bool = True, **kwargs: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **kwargs)
        self._groups: dict[str | None, Any] = {None: self}
        if takes_plugins:
            self.add_argument(
                plugin_loading.FLAG,
                action=_AlreadyImported,
                default=argparse.SUPPRESS,
                metavar="FILE.py",
                help="import a file or module that registers an encoder or a method of your own",
            )

    @property
    def flags(self) -> list[str]:
        """The main spelling of each."""
        return [action.option_strings[0] for action in self._actions if action.option_strings]

    def group(self, heading: str | None) -> Any:
        if heading not in self._groups:
            self._groups[heading] = self.add_argument_group(heading)
        return self._groups[heading]

    def error(self, message: str) -> NoReturn:
        # It quotes the words that it could not place. A command among them has no known end.
        words, pipe, command = message.partition(PIPE)
        message = " ".join(map(without_secrets, (words.split(" "))))
        message += without_secrets(pipe + command)
        raise UserError(f"{message}; see `{self.prog} --help`")


def choose(parser: Parser, what: str, summaries: dict[str, str], argv: Sequence[str]) -> str:
    """Return the first word of `argv`, which is one of `summaries`. The help lists them."""
    width = max(map(len, summaries)) + 2
    parser.usage = f"{parser.prog} {what.upper()} ..."
    parser.epilog = "\n".join([f"{what}s:", *(f"  {k:{width}}{v}" for k, v in summaries.items())])
    parser.add_argument(what, choices=summaries, metavar=what.upper(), help=argparse.SUPPRESS)
    return getattr(parser.parse_args(argv[:1]), what)


class _AlreadyImported(argparse.Action):
    """A plug-in adds flags, so `main` imports it before any command makes its parser."""

    def __call__(self, *_: Any, **__: Any) -> None:
        pass
