"""Running `outrigger` as a user does."""

import subprocess
import sys


def run_outrigger(*words: object) -> str:
    """Return the command's standard output. If it fails, so does the benchmark."""
    command = [sys.executable, "-m", "outrigger", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
