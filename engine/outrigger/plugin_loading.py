"""Importing the user's `--plugin` files, in every process that needs what they register."""

import argparse
import importlib
import importlib.util
import os
import site
import sys
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.paths import with_home

FLAG = "--plugin"

_known: list[str] = []
"""The files and modules that have run in this process, as another process would name them."""

_importing: list[str] = []


def note_origin(module_name: str) -> None:
    """Record a module that has registered something, so that the ranks import it too."""
    module = sys.modules.get(module_name)
    if not (file := getattr(module, "__file__", None)):  # a notebook has none
        return
    source = str(Path(file).resolve())
    if depth := module_name.count(".") + hasattr(module, "__path__"):
        # It is part of a package, which perhaps only this process has on its path.
        source, root = module_name, str(Path(file).absolute().parents[depth])
        path = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
        if root not in [*path, *site.getsitepackages()]:
            os.environ["PYTHONPATH"] = os.pathsep.join([*path, root])
    if source not in _known:
        _known.append(source)


def load(argv: list[str]) -> list[str]:
    """Import each plug-in that `argv` names. Return `argv` with any that only Python has named."""
    if _importing:
        raise UserError(
            f"{_importing[0]} runs a command when it is imported; put that call under "
            '`if __name__ == "__main__":`'
        )
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(FLAG, action="append", nargs="?", default=[])
    named = [_source(word) for word in parser.parse_known_args(argv)[0].plugin if word]
    unnamed = [f"{FLAG}={source}" for source in _known if source not in named]
    for source in named:
        if source not in _known:
            _importing.append(source)
            try:
                _import(source)
            finally:
                _importing.clear()
    return [*argv, *unnamed]


def _source(word: str) -> str:
    if all(part.isidentifier() for part in word.split(".")) and not word.endswith(".py"):
        return word
    return str(with_home(word).resolve())


def _import(source: str) -> None:
    """A fault inside the file keeps its traceback: it is the user's own code."""
    if not (file := Path(source)).is_absolute():
        try:
            importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"{FLAG} {source} is no installed module; a file's name ends in .py"
            ) from None
        return
    name = f"outrigger_plugin_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file():
        raise UserError(f"{FLAG} {file} is not a Python file")
    if spec is None or spec.loader is None:
        raise UserError(f"{FLAG} {file} cannot be imported: its name has to end in .py")
    sys.path.append(str(file.parent))  # for the modules beside it
    usual = file.stem.isidentifier() and importlib.util.find_spec(file.stem)
    if usual and usual.origin == source:
        importlib.import_module(file.stem)  # so that it runs once, even if another file imports it
    else:  # its name is taken, as by timm for a timm.py
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
