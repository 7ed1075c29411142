"""Respelling the flags in a message as Python keywords: `--batch-size 100` as `batch_size=100`."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from pydantic.fields import FieldInfo

from outrigger.settings.fields import choices, declared_by, flag, types_in
from outrigger.settings.value_types import KEYWORDS
from outrigger_data.escaping import escaped

_END = r"(?![\w/=-]|\.\w)"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?"
_PIECE = re.compile(
    r"`(?P<typed>[^`]*)`"
    r"""|(?<!\w)(?:'[^']*'|"[^"]*")(?!\w)"""  # quoted, and so the user's own text
    rf"|(?<![^\s(])(?P<flag>--[a-z][a-z0-9-]*|-[a-z]){_END}"
    rf"(?P<values>(?: {_NUMBER}{_END})+| \w+{_END})?"
)
_VERBS = (" is", " was", " belongs")

# No message holds a control character, so these can stand in for what marks a flag.
_MASK, _UNMASK = str.maketrans("-`", "\0\1"), str.maketrans("\0\1", "-`")


def python_spelling(
    message: str, fields: dict[str, FieldInfo], arguments: Iterable[object] = ()
) -> str:
    """Respell the flags of `fields`, and leave all else as it is.

    So the text of the caller's `arguments` stays, as do quotations, whole command lines, and the
    flags of other programs.
    """
    arguments, names = list(arguments), dict[str, str]()
    known_values = {*KEYWORDS, *(one for one in arguments if isinstance(one, str) and one)}
    for name, field in fields.items():
        names |= dict.fromkeys(declared_by(field).also, name) | {flag(name): name}
        if bool in types_in(field):
            names[flag(f"no_{name}")] = name

    def keyword(typed: str, values: list[str]) -> str:
        field = fields[name := names[typed]]
        if bool in types_in(field) and not values:
            return f"{name}={typed != flag(f'no_{name}')}"
        literals = [_literal(value) for value in values]
        if len(values) == 1 or not (values or declared_by(field).bare == ()):
            return "=".join([name, *literals])
        return f"{name}=[{', '.join(literals)}]"

    def in_prose(typed: str, rest: str) -> str:
        field, word = fields[names[typed]], rest.strip()
        if bool in types_in(field) and word not in choices(field):
            return (names[typed] if rest in _VERBS else keyword(typed, [])) + rest
        # A plain word may as well go on with the sentence.
        is_value = re.search(r"[\d_]|^ [A-Z]+$", rest) or word in (*known_values, *choices(field))
        return keyword(typed, word.split()) if is_value else names[typed] + rest

    def to_paste(text: str) -> str:
        calls: list[list[str]] = []
        for word in shlex.split(text):
            if word in names:
                calls.append([word])
            else:
                calls[-1].append(word.translate(_UNMASK))
        return ", ".join(keyword(typed, values) for typed, *values in calls)

    def respelled(piece: re.Match[str]) -> str:
        if piece["flag"] in names:
            return in_prose(piece["flag"], piece["values"] or "")
        if (piece["typed"] or "").partition(" ")[0] in names:
            try:
                return f"`{to_paste(piece['typed'])}`"
            except ValueError:  # an unpaired quote, so these are no words of ours
                pass
        return piece[0]

    for text in sorted(_texts(arguments), key=len, reverse=True):
        if re.search(r"(?<![^\s(])-|`", text):
            message = message.replace(text, text.translate(_MASK))
    return _PIECE.sub(respelled, message).translate(_UNMASK)


def _literal(word: str) -> str:
    """A word in capitals stands for a value of the user's choice."""
    return word if re.fullmatch(rf"{_NUMBER}|[A-Z]+", word) else repr(word)


def _texts(arguments: Iterable[object]) -> Iterator[str]:
    """Yield the strings among the arguments as a message shows them. A path may be made whole."""
    for value in arguments:
        if isinstance(value, list | tuple):
            yield from _texts(value)
        elif isinstance(value, str | os.PathLike):
            for text in (os.fsdecode(value), os.path.abspath(value)):  # noqa: PTH100
                yield from map(escaped, os.fsdecode(text).split("/"))
