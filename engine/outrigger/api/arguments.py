"""Checking a Python caller's arguments by their annotations, as a parser checks flags."""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    validate_call,
)

from outrigger_data.errors import UserError, shortened, some
from outrigger_data.limits import MOST_PROCESSES
from outrigger_data.paths import with_home

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_AS_TEXT = BeforeValidator(lambda x: os.fsdecode(x) if isinstance(x, os.PathLike) else x)
if TYPE_CHECKING:
    AnyPath = str | os.PathLike[str]
    Name = AnyPath
else:
    AnyPath = Annotated[str, _AS_TEXT, AfterValidator(with_home)]
    Name = Annotated[str, _AS_TEXT]
    """A path, or a name or URL that `Path` would garble."""
Count = Annotated[int, Field(ge=1)]
Workers = Annotated[int, Field(ge=0, le=MOST_PROCESSES)]


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Convert and check the arguments, and raise `UserError` for a wrong one."""
    name = function.__name__

    @cache
    def converter() -> Callable[..., Any]:
        @wraps(function)
        def converted(*args: Any, **kwargs: Any) -> Any:
            return args, kwargs

        return validate_call(config=ConfigDict(extra="forbid", allow_inf_nan=False))(converted)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            positional, named = converter()(*args, **kwargs)
        except ValidationError as error:
            problems = {str(one["loc"][0]): _in_words(one) for one in reversed(error.errors())}
            raise UserError(f"outrigger.{name}: {some([*problems.values()], '; ')}") from None
        return function(*positional, **named)

    return call


def _in_words(problem: Any) -> str:
    place = problem["loc"][0]
    name = place if isinstance(place, str) else f"argument {place + 1}"
    if problem["type"] == "unexpected_positional_argument":
        return f"{name} must be given by its name"
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{name} is not one of its arguments"
    if problem["type"].startswith("missing") and len(problem["loc"]) == 1:
        return f"{name} is required"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{name} is {shortened(repr(problem['input']), 100)}, but {reason}"
