"""The error that commands show as one line, with no traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """A mistake in what the user typed or supplied. Says what is wrong and what to do."""


def some(items: Sequence[str], separator: str = ", ", most: int = 10) -> str:
    """List the first few of `items`, for a message."""
    rest = len(items) - most
    return separator.join(items[:most]) + (f", and {rest:,} more" if rest > 0 else "")
