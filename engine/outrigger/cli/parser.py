"""The argument parser that every command uses."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from outrigger import plugin_loading
from outrigger_data.errors import UserError
from outrigger_data.paths import with_home
from outrigger_data.storage.redaction import PIPE, without_secrets


class Parser(argparse.ArgumentParser):
    """Never abbreviates a flag, takes no URL for a `Path`, and raises `UserError` for a mistake."""

    def __init__(self, *args: Any, takes_plugins: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})
        self.register("type", Path, with_home)
        if takes_plugins:
            self.add_argument(
                plugin_loading.FLAG,
                action=_AlreadyImported,
                default=argparse.SUPPRESS,
                metavar="FILE.py",
                help="import a file or module that registers an encoder or a method of your own",
            )

    def error(self, message: str) -> NoReturn:
        # It quotes the words that it could not place. A command among them has no known end.
        words, pipe, command = message.partition(PIPE)
        message = " ".join(map(without_secrets, (words.split(" "))))
        message += without_secrets(pipe + command)
        raise UserError(f"{message}; see `{self.prog} --help`")


class _AlreadyImported(argparse.Action):
    """A plug-in adds flags, so `main` imports it before any command makes its parser."""

    def __call__(self, *_: Any, **__: Any) -> None:
        pass
