"""A command's flags and help, generated from its options model."""

import argparse
import inspect
import textwrap
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Generic, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outrigger import plugin_loading
from outrigger.cli.parser import Parser, choose
from outrigger.settings.checking import Model, checked, suggestion
from outrigger.settings.fields import (
    choices,
    declared_by,
    flag,
    heading_of,
    kinds_of,
    own_fields_first,
    types_in,
)
from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import PIPE, without_secrets


class Command(Parser, Generic[Model]):
    """The parser of an options model, whose docstring opens the help: a summary, then examples.

    The `positional` fields are given by their place, and any other with a description is a flag.
    `defaults` replace the model's. Values stay text, for the model to check.
    """

    def __init__(self, name: str, model: type[Model], *positional: str, **defaults: Any) -> None:
        super().__init__(prog=f"outrigger {name}", description=opening(model))
        self.model, self.positional = model, positional
        self.set_defaults(**defaults)
        usage = [self._add_positional(name, model.model_fields[name]) for name in positional]
        for name, field in own_fields_first(model).items():
            if field.description and name not in positional:
                group = self.group(heading_of(model, name))
                action = add_flag(group, name, field, defaults.get(name, field.default))
                if field.is_required():
                    usage.append(f"{flag(name)} {action.metavar}" + "..." * bool(action.nargs))
        self.usage = " ".join([self.prog, *usage, "[FLAGS]"])

    def _add_positional(self, name: str, field: FieldInfo) -> str:
        """Return its part of the usage line."""
        word, text = name.upper(), field.description
        if type(None) in types_in(field):
            self.add_argument(name, metavar=word, help=text, nargs="?")
            self.intermixed = True  # or a flag after it would make argparse pass it over
            return f"[{word}]"
        nargs = "+" if get_origin(field.annotation) is list else None
        action = self.add_argument(name, metavar=word, help=text, nargs=nargs)
        # The model says that it is missing, beside what is wrong with a flag that swallowed it.
        action.required, action.default = False, argparse.SUPPRESS
        return word + "..." * bool(nargs)

    def parse(self, argv: Sequence[str]) -> Model:
        return checked(self.model, given_in(self, _with_bands_last(argv)), self.spelled)

    def spelled(self, name: str) -> str:
        return name.upper() if name in self.positional else flag(name)


def _with_bands_last(argv: Sequence[str]) -> Sequence[str]:
    """`--bands` takes any count of numbers, so argparse would give it the paths after them too."""
    if "--bands" not in argv or "--" in argv:
        return argv
    start = argv.index("--bands")
    end = start + 1 + len([*takewhile(str.isdecimal, argv[start + 1 :])])
    return [*argv[:start], *argv[end:], *argv[start:end]] if end > start + 1 else argv


def parse_kind(
    name: str, model: type[BaseModel], argv: Sequence[str], *positional: str, **defaults: Any
) -> Any:
    """Parse a command whose first word chooses among the `kinds_of` a model."""
    kinds = kinds_of(model)
    while argv and argv[0].partition("=")[0] == plugin_loading.FLAG:  # `main` has imported it
        argv = argv[1 if "=" in argv[0] else 2 :]
    summaries = {kind: opening(one).partition("\n")[0] for kind, one in kinds.items()}
    kind = choose(
        Parser(prog=f"outrigger {name}", description=opening(model)), "kind", summaries, argv
    )
    return Command(f"{name} {kind}", kinds[kind], *positional, **defaults).parse(argv[1:])


def opening(model: type[BaseModel]) -> str:
    """Return the model's docstring, with the command lines in it indented."""
    return textwrap.indent(inspect.getdoc(model) or "", "  ", lambda line: line[0].islower())


def add_flag(group: Any, name: str, field: FieldInfo, default: Any = None) -> argparse.Action:
    """The help shows `default`, unless the description has a word on that."""
    name, declared, types = field.alias or name, declared_by(field), types_in(field)
    numbers = "N" if int in types else "X" if float in types else None
    metavar = declared.metavar or "|".join(map(str, choices(field))) or numbers
    options: dict[str, Any] = {"metavar": metavar or name.split("_")[-1].upper()}
    if field.annotation in (bool, bool | None):
        options = {"action": argparse.BooleanOptionalAction}
    elif declared.several:
        options = {"nargs": "+" if declared.bare is None else "*", "metavar": declared.several}
    elif get_origin(field.annotation) is list:
        options |= {"nargs": "+", "action": "extend"}
    elif declared.bare:
        options |= {"nargs": "?", "const": declared.bare}
    elif len(words := (declared.metavar or "").split()) > 1:
        options = {"metavar": tuple(words), "nargs": len(words)}
    text = field.description or ""
    if not (default is None or default is False or field.is_required() or "(default" in text):
        text += f" (default: {'on' if default is True else default})"
    options |= {"dest": name, "default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    return group.add_argument(flag(name), *declared.also, **options)


def given_in(parser: Parser, argv: Sequence[str]) -> dict[str, Any]:
    """Return the values in `argv` by name, or refuse a word that the parser cannot place."""
    parse = parser.parse_known_intermixed_args if parser.intermixed else parser.parse_known_args
    namespace, unknown = parse(with_dashes(argv))
    # An unquoted command has no known end, and any of its words may be a credential.
    for word in takewhile(lambda word: not word.startswith(PIPE), unknown):
        if (typed := word.partition("=")[0]).startswith("-"):
            hint = suggestion(typed, parser.flags) or f"; see `{parser.prog} --help`"
            raise UserError(f"unknown flag {typed}{hint}")
    if unknown:
        raise UserError(
            f"{without_secrets(unknown[0])!r} follows no flag that takes a value. "
            + _advice_on_stray(unknown[0], parser)
        )
    return vars(namespace)


def _advice_on_stray(word: str, parser: Parser) -> str:
    if word.lower() in ("true", "false", "yes", "no", "on", "off", "1", "0"):
        return "A switch is turned off by its --no- form"
    return f"The usage is: {parser.usage}"


def part_of(given: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Return the values that belong to one of several models that share a parser."""
    names = {field.alias or name for name, field in model.model_fields.items()}
    return {name: value for name, value in given.items() if name in names}


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Every flag may be typed with underscores. What follows `--` is no flag."""
    words = list(argv)
    for place, word in enumerate(argv):
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            words[place] = name.replace("_", "-") + equals + value
    return words
