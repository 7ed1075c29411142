"""The error that commands show as one line, with no traceback."""


class UserError(Exception):
    """A mistake in what the user typed or supplied. Says what is wrong and what to do."""
