"""The flags of `train`, made from the methods' settings."""

import argparse
from collections.abc import Sequence
from typing import Any

from outrigger.api.training import USUAL, TrainOptions
from outrigger.cli.flags import add_flag, given_in
from outrigger.cli.parser import Parser
from outrigger.methods.catalogue import DEFAULT_METHOD, FINETUNING, method_settings
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import heading_of
from outrigger.settings.shipped_files import shipped_recipes, summary
from outrigger.training.recipes import read_recipe, resolve
from outrigger_data.errors import UserError
from outrigger_data.paths import with_home

FITTED = (
    *("arch", "cropsize", "crop_min", "batch_size", "iters", "val_share"),
    *("lr", "head_lr_scale", "layer_decay", "freeze_bn"),
)
"""A fine-tuning run chooses these when it starts."""


def add_settings(parser: Parser, argv: Sequence[str] = (), among: Sequence[str] = ()) -> None:
    """Give `parser` a flag for every setting, and `--config`.

    Where several methods have a setting of one name, the flag is that of the method in `argv`.
    The help shows only that method's own flags, or else those of the methods `among`.
    """
    methods, chosen = method_settings(), _chosen_method(argv)
    named = [chosen] if chosen in methods else among
    shown = {k: v for k, v in methods.items() if (k in named if named else k not in FINETUNING)}
    headings = dict.fromkeys(USUAL, "most runs need only these")
    for method in named:
        for name in methods[method].model_fields:
            if name not in Settings.model_fields:
                headings[name] = "fine-tuning's own" if name in headings else f"{method}'s own"
    for name in Settings.model_fields:
        headings.setdefault(name, str(heading_of(Settings, name)))

    field_of = {k: v for one in reversed(shown.values()) for k, v in one.model_fields.items()}
    for name, heading in headings.items():
        action = add_flag(parser.group(heading), name, field_of[name])
        action.help = f"{action.help}{_defaults(name, shown).replace('%', '%%')}"
        if name == "method":
            action.metavar = "|".join(methods)
        if among and name in ("method", "pretrained"):  # the data and MODEL say these
            action.help = argparse.SUPPRESS
    add_flag(parser.group(headings["method"]), "config", TrainOptions.model_fields["config"])
    others = {k: v for one in reversed(methods.values()) for k, v in one.model_fields.items()}
    for name in others.keys() - headings:
        add_flag(parser, name, others[name]).help = argparse.SUPPRESS
    # What launchers and DeepSpeed habits add to a command; the environment says the same.
    parser.add_argument("--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)

    if among:
        return
    recipes = (f"  {name:26}{summary(file)}" for name, file in shipped_recipes().items())
    closing = "`--method NAME --help` shows a method's own flags and defaults."
    parser.epilog = "\n".join(["recipes:", *recipes, "", closing])


def _chosen_method(argv: Sequence[str]) -> str:
    """The empty string if `argv` names none."""
    parser = Parser(add_help=False, takes_plugins=False)
    parser.add_argument("--method", nargs="?")
    parser.add_argument("--config", nargs="?")
    given = parser.parse_known_args(argv)[0]
    in_recipe = read_recipe(with_home(given.config)).get("method") if given.config else None
    return str(given.method or in_recipe or "").lower()


def _defaults(name: str, methods: dict[str, type[Settings]]) -> str:
    if name == "method":
        return f" (default: {DEFAULT_METHOD})"
    values, methods = {}, {k: v for k, v in methods.items() if name in v.model_fields}
    if name in FITTED and methods.keys() <= set(FINETUNING):
        return " (default: chosen for the model and the data)" * (name != "val_share")
    for method, settings in methods.items():
        field = settings.model_fields[name]
        value = settings.defaults.get(name, None if field.is_required() else field.default)
        if value is not None:
            values[method] = ("off", "on")[value] if isinstance(value, bool) else str(value)
    if len(values) == len(methods) and len(set(values.values())) == 1:
        return f" (default: {values.popitem()[1]})"
    return f" ({', '.join(f'{m}: {v}' for m, v in values.items())})" if values else ""


def parse_settings(
    parser: Parser, argv: list[str], among: Sequence[str] = ()
) -> tuple[Settings, dict[str, Any]]:
    """Return the resolved settings, and all that `argv` gives, the command's own flags included."""
    given = given_in(parser, argv)
    if (model := given.pop("model", None)) is not None and given.setdefault(
        "pretrained", model
    ) != model:
        raise UserError("MODEL names the starting weights; leave --pretrained out")
    names = {name for method in method_settings().values() for name in method.model_fields}
    flags = {name: value for name, value in given.items() if name in names}
    return resolve(flags, with_home(given["config"]) if "config" in given else None, among), given
