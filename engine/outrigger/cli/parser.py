"""The argument parser that every command uses."""

import argparse
from typing import Any, NoReturn

from outrigger_data.errors import UserError


class Parser(argparse.ArgumentParser):
    """Never abbreviates a flag, and reports a mistake as a `UserError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")
