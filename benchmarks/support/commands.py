"""Running `outrigger` as a user does."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def run_outrigger(*words: object) -> str:
    """Return the command's standard output. If it fails, so does the benchmark."""
    command = [sys.executable, "-m", "outrigger", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def peak_memory(*words: object, forks: bool = False) -> str:
    """Return the peak resident size of a command with its workers, and its time.

    If it `forks` them, the pages that they share count once. That is slower to read.
    """
    command = [sys.executable, "-m", "outrigger", *map(str, words)]
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = process, *process.children(True)
            sizes = (p.memory_full_info().pss if forks else p.memory_info().rss for p in family)
            peak = max(peak, sum(sizes))
        time.sleep(0.2 if forks else 0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return f"{peak / 1e6:.0f} MB, {time.perf_counter() - started:.0f} s"
