"""Checking values against a settings model, with each mistake in words that say what to do."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from outrigger_data.errors import UserError, shortened, some
from outrigger_data.storage.redaction import without_secrets

Model = TypeVar("Model", bound=BaseModel)


def checked(model: type[Model], values: dict[str, Any], spell: Callable[[str], str]) -> Model:
    """`spell` gives a setting's name as the user wrote it."""
    try:
        return model(**values)
    except ValidationError as error:
        problems = [in_words(problem, model, spell) for problem in error.errors()]
        raise UserError(some(problems, "; ")) from None


def in_words(problem: Any, model: type[BaseModel], spell: Callable[[str], str]) -> str:
    """Describe one of pydantic's errors."""
    reason = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    name = str(problem["loc"][0])
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        return f"{spell(name)} is required ({model.model_fields[name].description})"
    reason = reason.replace("Input should", "it should").replace("Field required", "it needs more")
    return f"{spell(name)} is {_shown(problem['input'])}, but {reason}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The dashes that every flag starts with are no likeness."""
    names = {name.lstrip("-"): name for name in known}
    close = difflib.get_close_matches(word.lstrip("-"), list(names), n=1, cutoff=0.8)
    return f"; did you mean {names[close[0]]}?" if close else ""


def _shown(value: Any) -> str:
    """A command with `: ` in it, left unquoted, reaches us as a mapping."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return shortened(f"[{', '.join(map(_shown, value))}]")
    return shortened(repr(without_secrets(value) if isinstance(value, str) else value))
