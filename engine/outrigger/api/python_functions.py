"""The API's boundary: a command's options model as a Python function's signature and help."""

import inspect
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outrigger.api.error_spelling import python_spelling
from outrigger.settings.checking import checked, suggestion
from outrigger.settings.fields import choices, kinds_of, own_fields_first
from outrigger_data.errors import UserError

Arguments = ParamSpec("Arguments")
Options = TypeVar("Options", bound=BaseModel)
Result = TypeVar("Result")
Fields = Callable[[], dict[str, FieldInfo]]

_PUBLISHED: list[Fields] = []


def takes(
    model: Callable[Arguments, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Arguments, Result]]:
    """Turn a function of checked options into one whose arguments are the model's fields.

    A type checker sees the model's constructor, so it knows each keyword and its type.
    """
    options: Any = model
    positional = {name: one for name, one in options.model_fields.items() if one.kw_only is False}
    ordered = positional | own_fields_first(options)
    fields = {name: one for name, one in ordered.items() if one.init is not False}
    signature = inspect.Signature([_parameter(name, field) for name, field in fields.items()])

    def decorate(function: Callable[[Any], Any]) -> Any:
        @wraps(function)
        def call(**given: Any) -> Any:
            return function(_checked(options, given))

        return _published(call, signature, lambda: fields)

    return decorate


def documented_by(
    fields: Fields,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """For a function that declares its own signature, as it must to take any further keyword."""

    def decorate(function: Callable[..., Any]) -> Any:
        declared = inspect.signature(function).parameters.values()
        plain = inspect.Signature([one.replace(annotation=one.empty) for one in declared])
        return _published(function, plain, fields)

    return decorate


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = inspect.Parameter.empty if field.is_required() else field.default
    return inspect.Parameter(name, kinds[field.kw_only is False], default=default)


def _checked(model: type[BaseModel], given: dict[str, Any]) -> BaseModel:
    if kinds := kinds_of(model):
        kind = given.pop("kind", model.model_fields["kind"].default)
        if str(kind) not in kinds:
            raise UserError(f"kind is {kind!r}, but it should be one of {', '.join(kinds)}")
        for name, value in list(given.items()):
            if value is None and model.model_fields[name].default is None:  # as good as left out
                del given[name]
            elif name not in kinds[kind].model_fields:
                owners = [repr(other) for other, one in kinds.items() if name in one.model_fields]
                raise UserError(f"{name} belongs to kind={' or '.join(owners)}, not {kind!r}")
        model = kinds[kind]
    return checked(model, given, str)


def _published(function: Callable[..., Any], signature: inspect.Signature, fields: Fields) -> Any:
    """Give `function` its signature and help, and raise each mistake as a `UserError`."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = next((name for name in kwargs if name not in fields()), "")
            problem = f"outrigger.{function.__name__}: {error}{suggestion(unknown, fields())}"
            raise UserError(problem) from None
        given = dict(zip(signature.parameters, bound.args, strict=False)) | bound.kwargs
        try:
            return function(**given)
        except UserError as error:
            error.args = (python_spelling(str(error), _with_the_others(fields()), given.values()),)
            raise

    _PUBLISHED.append(fields)
    returns = function.__annotations__["return"]
    vars(call)["__signature__"] = signature.replace(return_annotation=returns)
    known = fields()
    described = [name for name in signature.parameters if name in known and known[name].description]
    entries = "\n".join(_entry(name, known) for name in described)
    call.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{entries}"
    return call


def _with_the_others(own: dict[str, FieldInfo]) -> dict[str, FieldInfo]:
    """A message may advise on another function, as `load`'s does on `train`'s `val_data`."""
    from outrigger.api import evaluating, models, predicting, sharding, training  # noqa: F401

    others = {name: field for fields in _PUBLISHED for name, field in fields().items()}
    return {name: others[name] for name in sorted(others.keys() - own.keys())} | own


def _entry(name: str, fields: dict[str, FieldInfo]) -> str:
    allowed = f" ({', '.join(map(repr, found))})" if (found := choices(fields[name])) else ""
    entry = f"{name}{allowed}: {python_spelling(str(fields[name].description), fields)}"
    return textwrap.fill(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
