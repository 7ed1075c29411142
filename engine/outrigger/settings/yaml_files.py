"""YAML files. In one that came from the user, a few lines can stand for a billion values."""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from outrigger_data.errors import TooDeep, UserError
from outrigger_data.limits import MOST_ALIASED_VALUES, MOST_DIGITS, MOST_NESTING

CHARACTERS_A_VALUE = 100
"""A long text counts as several values."""

_NUMBER = re.compile(r"[-+_\s]*\d[-+\da-fA-Fxo_:\s]*")


@dataclass
class _Node:
    """The size of a value once its aliases are spelt out."""

    values: int = 1
    levels: int = 0
    is_open: bool = False


def parse_yaml(text: bytes, name: object) -> Any:
    """`name` is for the messages, which quote no value, since one may hold credentials."""
    try:
        _check_limits(YAML(typ="safe", pure=True).parse(text), name)
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        reason = getattr(error, "problem", None) or " ".join(str(error).split())
        reason = reason.partition(" with value ")[0]
        raise UserError(f"{name}{where} is not valid YAML in UTF-8: {reason}") from None
    except (ValueError, TypeError, LookupError, AssertionError, AttributeError, OverflowError):
        raise UserError(  # the library lets these through from its conversions
            f"{name} is not valid YAML: it has an impossible date, number, key, !!tag or %version; "
            "put text in quotes"
        ) from None


def _check_limits(stream: Iterable[events.Event], name: object) -> None:
    """The parser's events come without recursion, and an alias is only one of them."""
    parents, anchors, aliased = [_Node()], dict[str, _Node](), 0
    for event in stream:
        if isinstance(event, events.CollectionStartEvent):
            if len(parents) > MOST_NESTING:
                raise TooDeep.of(name)
            parents.append(_Node(levels=1, is_open=True))
            anchors[event.anchor] = parents[-1]
            continue
        if isinstance(event, events.CollectionEndEvent):
            node = parents.pop()
            node.is_open = False
        elif isinstance(event, events.ScalarEvent):
            if len(event.value) > MOST_DIGITS and _NUMBER.fullmatch(event.value):
                raise UserError(f"{name} has a number over the limit of {MOST_DIGITS:,} digits")
            node = anchors[event.anchor] = _Node(1 + len(event.value) // CHARACTERS_A_VALUE)
        elif isinstance(event, events.AliasEvent):
            node = anchors.get(event.anchor, _Node())  # loading reports one that is not defined
            aliased += node.values
            if node.is_open or aliased > MOST_ALIASED_VALUES:  # the first holds itself
                raise UserError(
                    f"the aliases in {name} repeat more than the limit of "
                    f"{MOST_ALIASED_VALUES:,} values; write out those that are meant"
                )
        else:
            continue
        parents[-1].values += node.values
        parents[-1].levels = max(parents[-1].levels, node.levels + 1)
        if node.levels > MOST_NESTING:
            raise TooDeep.of(name)


def as_yaml(values: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096  # a long path stays on its line
    yaml.dump(values, text)
    return text.getvalue()
