"""Reading a DeepSpeed file, and the defaults that it gives the settings."""

import os
import re
from typing import Any

import hjson

from outrigger.settings.definitions import Settings
from outrigger.settings.fields import flag
from outrigger.settings.shipped_files import DS_CONFIG_FOLDER
from outrigger.settings.value_types import DS_CONFIGS
from outrigger_data.errors import UserError
from outrigger_data.json_files import parse_json
from outrigger_data.paths import with_home
from outrigger_data.storage.redaction import with_urls_redacted

OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "fusedadam": "adamw", "sgd": "sgd", "lars": "lars"}
"""DeepSpeed's Adam decouples its weight decay by default, which makes it AdamW."""
FIXED = {"beta2": 0.999, "eps": 1e-8}
_CREDENTIAL = re.compile(r"((api|access|secret|private)[_-]?key|secret|token|passw(or)?d)$", re.I)


class ConfigRefused(UserError):
    """Another DeepSpeed file might do."""


def read_config(name_or_file: str) -> dict[str, Any]:
    """Return the file without its credentials, so that no copy, log or message can hold them.

    The only one that DeepSpeed uses is Comet's, which Comet also takes from the environment.
    """
    config = _parse(name_or_file)
    if (key := at(config, "comet.api_key")) and at(config, "comet.enabled"):
        os.environ["COMET_API_KEY"] = str(key)
    return _without_credentials(config)


def _without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _without_credentials(v) for k, v in value.items() if not _CREDENTIAL.search(k)}
    if isinstance(value, list):
        return list(map(_without_credentials, value))
    return with_urls_redacted(value) if isinstance(value, str) else value


def has_credentials(name_or_file: str) -> bool:
    return (config := _parse(name_or_file)) != _without_credentials(config)


def _parse(name_or_file: str) -> dict[str, Any]:
    path = (
        DS_CONFIG_FOLDER / f"{name_or_file}.json"
        if name_or_file in DS_CONFIGS
        else with_home(name_or_file)
    )
    if not path.is_file():
        raise ConfigRefused(
            f"--ds-config {name_or_file} is neither a file nor one of {', '.join(DS_CONFIGS)}"
        )

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ConfigRefused(f"{path} has the key {repeated[0]!r} twice")
        return dict(pairs)

    try:  # with hjson, as DeepSpeed reads it: comments and trailing commas are allowed
        text = path.read_text("utf-8-sig")
        config = parse_json(text, path, lambda s: hjson.loads(s, object_pairs_hook=without_repeats))
    except (ValueError, IndexError, OverflowError) as error:  # an open comment; 1e400
        raise ConfigRefused(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(config, dict) or not text.strip():
        raise ConfigRefused(f"{path} is not a DeepSpeed config: it should hold one JSON object")
    return config


def without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Leave out each "auto": we or DeepSpeed's default then supply the value."""
    kept = {k: v for k, v in section.items() if v is not None and str(v).strip().lower() != "auto"}
    return {k: without_auto(v) if isinstance(v, dict) else v for k, v in kept.items()}


def at(config: dict[str, Any], dotted: str) -> Any:
    value: Any = config
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def stated_optimizer(config: dict[str, Any]) -> dict[str, Any]:
    """Return what the file's optimizer section says, under our names where we have any."""
    section = without_auto(config).get("optimizer")
    if not isinstance(section, dict):
        return {}
    stated = dict(section["params"]) if isinstance(section.get("params"), dict) else {}
    if isinstance(betas := stated.get("betas"), list) and len(betas) == 2:
        stated["momentum"], stated["beta2"] = stated.pop("betas")
    if "type" not in section:
        return stated
    kind = str(section["type"]).lower()
    return {"optimizer": OPTIMIZERS.get(kind, kind), **stated}


def defaults_from(config: dict[str, Any], plain: Settings) -> dict[str, Any]:
    """Return what the file changes in `plain`: whatever no flag or recipe gave."""
    stated, values = stated_optimizer(config), dict[str, Any]()
    if at(config, "wandb.enabled") is True:
        values["report_to"] = [*(plain.report_to or ()), "wandb"]
    kind = stated.get("optimizer", plain.optimizer)
    if kind != plain.optimizer:
        if plain.was_given("optimizer") or kind not in OPTIMIZERS.values():
            return values  # its numbers were chosen for an optimizer that is not used
        values["optimizer"] = kind
    for name in {"lr", "weight_decay", "momentum"} & stated.keys() & vars(plain).keys():
        own = plain.scaled_lr if name == "lr" else getattr(plain, name)
        if not plain.was_given(name) and ("optimizer" in values or stated[name] != own):
            values[name] = stated[name]
    if "lr" in values and not plain.was_given("scale_lr"):
        values["scale_lr"] = False  # a file gives the peak itself
    return values


def notes_on(config: dict[str, Any], settings: Settings) -> list[str]:
    """Say what the run takes from the file besides the placement, and what it does not."""
    ours = FIXED | vars(settings) | {"lr": settings.scaled_lr}
    taken, overridden = [], []
    for name, value in stated_optimizer(config).items():
        if name in ours and value == ours[name]:
            taken.append(f"{name} {value}")
        elif name in vars(settings):
            overridden.append(f"{name} {value} (by {flag(name)}: {ours[name]})")
        else:
            overridden.append(f"{name} {value}" + f" (always {FIXED.get(name)})" * (name in FIXED))
    if "scheduler" in config:
        overridden.append(f"scheduler {at(config, 'scheduler.type')} (by the method's schedule)")
    if at(config, "wandb.enabled") is True:
        taken.append("wandb, as --report-to wandb")
    own_logs = [
        n for n in ("tensorboard", "csv_monitor", "comet") if at(config, f"{n}.enabled") is True
    ]
    groups = {
        "taken": taken,
        "overridden": overridden,
        "left to DeepSpeed, which logs rank 0's loss alone": own_logs,
    }
    return [f"{title}: {', '.join(items)}" for title, items in groups.items() if items]
