"""`pipe:` sources: a shell command's standard output as a file."""

import os
import re
import select
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

from outrigger_data.errors import UserError
from outrigger_data.storage.redaction import PIPE
from outrigger_data.storage.stores import CHUNK, Chunks, File, Stat, TransientError, Unseekable


class Pipe(File):
    __slots__ = ()

    @property
    def name(self) -> str:
        return next(iter(re.findall(r"[\w.-]+\.(?:tar|tgz)[\w.]*", str(self))[::-1]), "")

    def identity(self) -> str:
        return f"{Path.cwd()} {self.address}"

    def stat(self) -> Stat:
        return Stat(None, None, False)

    def pieces(self, start: int, end: int | None) -> Chunks:
        if start:
            raise Unseekable
        run = partial(subprocess.Popen, shell=True, stdout=subprocess.PIPE, stderr=DEVNULL)
        with (
            # The command has a group of its own, so that it outlasts a request to stop. The
            # group's leader ends it when this process goes, even by SIGKILL.
            run("read _; kill -9 0", stdin=subprocess.PIPE, process_group=0) as leader,
            run(self.address[len(PIPE) :], stdin=DEVNULL, process_group=leader.pid) as process,
        ):
            assert process.stdout
            output = select.poll()
            output.register(process.stdout, select.POLLIN)
            try:
                while output.poll(1000 * self.stall_seconds):
                    if not (piece := os.read(process.stdout.fileno(), CHUNK)):
                        with suppress(subprocess.TimeoutExpired):
                            process.wait(self.stall_seconds)
                        break
                    yield piece
            finally:
                status = process.poll()
                os.killpg(leader.pid, signal.SIGKILL)
        if status is None:
            raise TransientError(f"nothing came for {self.stall_seconds:g} s")
        if status in (126, 127):
            raise UserError(f"{self} names a program that cannot be run (status {status})")
        if status:
            raise TransientError(
                f"the command ended with status {status}; run it yourself to see why"
            )
