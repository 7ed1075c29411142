"""Parsing a DeepSpeed file as DeepSpeed does, without its credentials."""

import os
import re
from typing import Any

import hjson

from outrigger.settings.shipped_files import DS_CONFIG_FOLDER
from outrigger.settings.value_types import DS_CONFIGS
from outrigger_data.errors import UserError
from outrigger_data.json_files import parse_json
from outrigger_data.paths import with_home
from outrigger_data.storage.redaction import with_urls_redacted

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
