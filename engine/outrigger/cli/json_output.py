"""Keeping standard output for the one object of `--json`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress


@contextmanager
def reserving_stdout() -> Iterator[None]:
    """Send to standard error what C libraries, such as NCCL, and child processes print.

    `sys.stdout` alone still leads to standard output.
    """
    if sys.stdout is not sys.__stdout__ or sys.stdout is None:  # a Python caller has taken it
        yield
        return
    sys.stdout.flush()
    # It is left open, since a library's logger may have kept it.
    reserved = open(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors, closefd=False)  # noqa: SIM115
    os.dup2(2, 1)
    try:
        with redirect_stdout(reserved):
            yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os.dup2(reserved.fileno(), 1)
