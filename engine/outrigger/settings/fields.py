"""Declaring a setting: one field is a flag, a recipe key, a help text and a check."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import PydanticUndefined


class SettingsGroup(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Declared(NamedTuple):
    also: tuple[str, ...] = ()
    """Other spellings of its flag."""
    several: str | None = None
    """If its flag takes several values, what the help calls one."""
    may_change: bool = False
    """It is no part of the mathematics, so a resumed run may give it another value."""
    allow_change: bool = False
    """`--allow-change` takes it: it alters neither the sample order nor a tensor's meaning."""
    former: Any = PydanticUndefined
    """The value in effect in runs whose checkpoints predate it."""


def setting(help: str, default: Any = PydanticUndefined, **options: Any) -> Any:
    """Declare a setting. `options` are the fields of `Declared`, and pydantic's limits."""
    ours = {name: options.pop(name) for name in Declared._fields if name in options}
    return Field(default, description=help, json_schema_extra=ours, **options)


def declared(settings: type[BaseModel], name: str) -> Declared:
    extra: Any = settings.model_fields[name].json_schema_extra
    return Declared(**extra or {})


def former_values(settings: type[BaseModel]) -> dict[str, Any]:
    values = {name: declared(settings, name).former for name in settings.model_fields}
    return {name: value for name, value in values.items() if value is not PydanticUndefined}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
