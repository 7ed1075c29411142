"""Jobs whose ranks are real processes running `outrigger train`, and can really die.

They are forked from `preloaded.py`, which saves ten seconds each. No launcher stands by to clear
them away, so they have to end by themselves.
"""

import multiprocessing
import os
import re
import sys
import time
from unittest import mock

from outrigger.runtime.launch.launcher import free_port
from outrigger.tuning.trial_processes import session_members
from support.paths import TESTS

TINY = "-a test_resnet --cropsize 32 -b 12 --moco-dim 8 --moco-mlp-dim 16 --precision fp32"


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_steps(run, steps):
    metrics = run / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and len(metrics.read_bytes().splitlines()) >= steps)


def on_hosts(*slots):
    """Return each rank's environment as DeepSpeed's launcher sets it."""
    shared = {"WORLD_SIZE": sum(slots), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    hosts = [host for host, count in enumerate(slots) for _ in range(count)]
    return [
        shared
        | {"RANK": rank, "LOCAL_RANK": rank % slots[host]}
        | {"LOCAL_SIZE": slots[host], "CROSS_RANK": host}
        for rank, host in enumerate(hosts)
    ]


def lose_dns_once_the_ranks_have_met():
    """A new connection to the store then hangs, as PyTorch's reverse lookup for it does."""
    from torch.distributed import Store

    from outrigger.runtime.distributed import collectives

    def clone(store, real=Store.clone):
        time.sleep(1000 * collectives.is_connected())
        return real(store)

    Store.clone = clone


def be_process(folder, environment, work, *arguments):
    os.setsid()
    os.chdir(folder)
    os.environ.update({name: str(value) for name, value in environment.items()})
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.modules["outrigger.training.run"].draw_curves = lambda *_: None  # slower than the run
    work(*arguments)


def fork(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    process = context.Process(target=target, args=arguments)
    path = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=path.rstrip(os.pathsep)):
        process.start()
    return process


def start_process(folder, environment, work, *arguments):
    return fork(be_process, folder, environment, work, *arguments)


def in_fresh_process(folder, environments, work, *arguments, seconds=200):
    """Call `work` in one new process for each environment. All have to succeed."""
    (folder / "output").write_text("")
    processes = [start_process(folder, theirs, work, *arguments) for theirs in environments]
    for process in processes:
        process.join(seconds)
        process.kill()
    assert {process.exitcode for process in processes} == {0}, (folder / "output").read_text()


def train(arguments, prepare):
    import outrigger

    if prepare:
        prepare()
    sys.exit(outrigger.main(["train", *map(str, arguments)]))


class Job:
    """`arguments` are for all ranks, `own` are further ones by rank; `prepare` runs in each."""

    def __init__(self, folder, environments, *arguments, own=None, prepare=None):
        self.folder, self.run = folder, folder / "run"
        (folder / "output").write_text("")
        shared = [*TINY.split(), "--output-dir", "run", *arguments]
        self.ranks = [
            start_process(folder, theirs, train, [*shared, *(own or {}).get(n, [])], prepare)
            for n, theirs in enumerate(environments)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for leftover in self.processes():
            leftover.kill()

    def processes(self):
        return [process for rank in self.ranks for process in session_members(rank.pid)]

    def finish(self, seconds=120):
        """Return the ranks' exit codes and all that they printed, once no process is left."""
        wait_until(lambda: None not in [rank.exitcode for rank in self.ranks], seconds)
        wait_until(lambda: not self.processes(), 3)
        return [rank.exitcode for rank in self.ranks], (self.folder / "output").read_text()

    def log(self):
        return (self.run / "train.log").read_text()


def errors(output):
    assert "Traceback" not in output
    assert "frame #" not in output
    return re.findall(r"^error: (.*)", output, re.MULTILINE)
