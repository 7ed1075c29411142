"""The flags of `train`, made from the methods' settings."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from outrigger.cli.parser import Parser
from outrigger.methods.catalogue import DEFAULT_METHOD, method_settings
from outrigger.methods.recipes import flag, read_recipe, resolve, suggestion
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import declared
from outrigger.settings.shipped_files import shipped_recipes
from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import without_secrets


def add_settings(parser: Parser, argv: Sequence[str] = ()) -> None:
    """Give `parser` a flag for every setting. Values stay text: the settings check them.

    Where several methods have a setting of one name, the flag is that of the method in `argv`.
    """
    parser.add_argument(
        "--config",
        type=Path,
        metavar="RECIPE",
        help=f"a YAML file, which flags override; or one of {', '.join(shipped_recipes())}",
    )
    # What launchers and DeepSpeed habits add to a command; the environment says the same.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)

    owners: dict[str, list[str]] = {}
    for method, definition in method_settings().items():
        for name in definition.model_fields:
            owners.setdefault(name, []).append(method)
    groups: dict[str, Any] = {}
    chosen = _chosen_method(argv)
    for name, methods in owners.items():
        title = "all methods" if len(methods) == len(method_settings()) else " and ".join(methods)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        owner = chosen if chosen in methods else methods[0]
        _add_setting(groups[title], method_settings()[owner], name, methods)


def _chosen_method(argv: Sequence[str]) -> str:
    parser = Parser(add_help=False, takes_plugins=False)
    parser.add_argument("--method", nargs="?")
    parser.add_argument("--config", type=Path, nargs="?")
    given = parser.parse_known_args(argv)[0]
    in_recipe = read_recipe(given.config).get("method") if given.config else None
    return str(given.method or in_recipe or DEFAULT_METHOD).lower()


def _add_setting(group: Any, settings: type[Settings], name: str, methods: list[str]) -> None:
    field = settings.model_fields[name]
    kinds = (field.annotation, *get_args(field.annotation))
    metavar = "N" if int in kinds else "X" if float in kinds else name.split("_")[-1].upper()
    options: dict[str, Any] = {"metavar": metavar}
    if field.annotation in (bool, bool | None):
        options = {"action": argparse.BooleanOptionalAction}
    elif get_origin(field.annotation) is list:
        options |= {"nargs": "+", "action": "extend"}
    elif name == "val_data":
        options["nargs"] = "+"  # given again, it replaces
    elif several := declared(settings, name).several:
        options = {"nargs": "+", "metavar": several}
    elif get_origin(field.annotation) is Literal:
        options["metavar"] = "|".join(get_args(field.annotation))
    elif name == "method":
        options["metavar"] = "|".join(method_settings())
    elif name in ("time_limit", "timeout"):
        options["metavar"] = "TIME"
    elif name == "pretrained":
        options |= {"nargs": "?", "const": "timm", "metavar": "SOURCE"}
    group.add_argument(
        flag(name),
        *declared(settings, name).also,
        dest=name,
        default=argparse.SUPPRESS,
        help=f"{field.description}{_defaults(name, methods)}".replace("%", "%%"),
        **options,
    )


def _defaults(name: str, methods: list[str]) -> str:
    if name == "method":
        return f" (default: {DEFAULT_METHOD})"
    values = {}
    for method in methods:
        settings = method_settings()[method]
        field = settings.model_fields[name]
        value = settings.defaults.get(name, None if field.is_required() else field.default)
        if value is not None:
            values[method] = ("off", "on")[value] if isinstance(value, bool) else str(value)
    if len(values) == len(methods) and len(set(values.values())) == 1:
        return f" (default: {values[methods[0]]})"
    return f" ({', '.join(f'{m}: {v}' for m, v in values.items())})" if values else ""


def parse_settings(parser: Parser, argv: list[str]) -> tuple[Settings, argparse.Namespace]:
    """Return the resolved settings, and the namespace for the command's own flags."""
    namespace, unknown = parser.parse_known_args([with_dashes(word) for word in argv])
    names = {name for method in method_settings().values() for name in method.model_fields}
    for word in unknown:
        typed = word.partition("=")[0]
        if typed.startswith("-"):
            raise UserError(f"unknown flag {typed}{suggestion(typed, map(flag, names))}")
    if unknown:
        raise UserError(
            f"{without_secrets(unknown[0])!r} follows no flag that takes a value. Data goes "
            "after --data, and a switch is turned off by its --no- form"
        )
    flags = {name: value for name, value in vars(namespace).items() if name in names}
    return resolve(flags, namespace.config), namespace


def with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
