"""The error that commands show as one line, with no traceback."""

from collections.abc import Sequence

from outrigger_data.escaping import escaped
from outrigger_data.limits import MOST_NESTING
from outrigger_data.storage.redaction import with_urls_redacted


class UserError(Exception):
    """A mistake in what the user typed or supplied. Says what is wrong and what to do."""

    def __str__(self) -> str:
        """It quotes names from files and folders, and URLs, and is bound for a terminal."""
        return escaped(with_urls_redacted(super().__str__()))


class TooDeep(UserError):
    """JSON, YAML or a pattern has more levels than its parser may recurse through."""

    @classmethod
    def of(cls, name: object) -> "TooDeep":
        return cls(f"{name} is nested deeper than the limit of {MOST_NESTING} levels; flatten it")


def shortened(text: str, most: int = 400) -> str:
    """Cut the middle out of a long text, for a message."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def some(items: Sequence[str], separator: str = ", ", most: int = 10) -> str:
    """List the first few of `items`, for a message."""
    rest = len(items) - most
    return separator.join(items[:most]) + (f", and {rest:,} more" if rest > 0 else "")
