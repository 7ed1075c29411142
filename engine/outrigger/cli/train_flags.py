"""The flags of `train`, made from the methods' settings."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from outrigger.cli.parser import Parser
from outrigger.methods.catalogue import DEFAULT_METHOD, method_settings
from outrigger.settings.definitions import TOPICS, Settings
from outrigger.settings.fields import declared
from outrigger.settings.shipped_files import shipped_recipes, summary
from outrigger.training.recipes import flag, read_recipe, resolve, suggestion
from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import without_secrets

USUAL = (
    *("data", "output_dir", "pretrained", "method", "arch", "val_data", "batch_size", "epochs"),
    *("iters", "cropsize", "lr", "ds_config", "resume"),
)
"""What most runs need. The help opens with these."""


def add_settings(parser: Parser, argv: Sequence[str] = ()) -> None:
    """Give `parser` a flag for every setting. Values stay text: the settings check them.

    Where several methods have a setting of one name, the flag is that of the method in `argv`.
    The help shows only that method's own flags.
    """
    usual = parser.add_argument_group("most runs need only these")
    methods, chosen = method_settings(), _chosen_method(argv)
    shown = {chosen: methods[chosen]} if chosen in methods else methods
    for name in USUAL:
        _add_setting(usual, name, shown)
    usual.add_argument(
        "--config",
        type=Path,
        metavar="RECIPE",
        help="a YAML file, which flags override; or the name of a recipe below",
    )
    # What launchers and DeepSpeed habits add to a command; the environment says the same.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)

    added = set(USUAL)
    topics = {f"{chosen}'s own": _own_fields(methods[chosen])} if chosen in methods else {}
    for title, names in (topics | {k: v.model_fields for k, v in TOPICS.items()}).items():
        group = parser.add_argument_group(title)
        for name in (name for name in names if name not in added):
            _add_setting(group, name, shown)
            added.add(name)
    for method, settings in methods.items():
        for name in settings.model_fields.keys() - added:
            _add_setting(parser, name, {method: settings}).help = argparse.SUPPRESS
            added.add(name)

    recipes = (f"  {name:26}{summary(file)}" for name, file in shipped_recipes().items())
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n".join(
        [
            "recipes:",
            *recipes,
            "",
            "`--method NAME --help` shows a method's own flags and defaults.",
        ]
    )


def _own_fields(settings: type[Settings]) -> Collection[str]:
    return [name for name in settings.model_fields if name not in Settings.model_fields]


def _chosen_method(argv: Sequence[str]) -> str:
    """The empty string if `argv` names none."""
    parser = Parser(add_help=False, takes_plugins=False)
    parser.add_argument("--method", nargs="?")
    parser.add_argument("--config", type=Path, nargs="?")
    given = parser.parse_known_args(argv)[0]
    in_recipe = read_recipe(given.config).get("method") if given.config else None
    return str(given.method or in_recipe or "").lower()


def _add_setting(group: Any, name: str, methods: dict[str, type[Settings]]) -> argparse.Action:
    """The flag is the first method's, and the help has the defaults of all of them."""
    settings = next(iter(methods.values()))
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
    return group.add_argument(
        flag(name),
        *declared(settings, name).also,
        dest=name,
        default=argparse.SUPPRESS,
        help=f"{field.description}{_defaults(name, methods)}".replace("%", "%%"),
        **options,
    )


def _defaults(name: str, methods: dict[str, type[Settings]]) -> str:
    if name == "method":
        return f" (default: {DEFAULT_METHOD})"
    values = {}
    for method, settings in methods.items():
        field = settings.model_fields[name]
        value = settings.defaults.get(name, None if field.is_required() else field.default)
        if value is not None:
            values[method] = ("off", "on")[value] if isinstance(value, bool) else str(value)
    if len(values) == len(methods) and len(set(values.values())) == 1:
        return f" (default: {values.popitem()[1]})"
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
