"""A search's folder: it runs the trials there, and keeps their results for the next start."""

import fcntl
import hashlib
import json
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from outrigger import plugin_loading
from outrigger.runtime.launch.launcher import free_port
from outrigger.settings.fields import former_values
from outrigger.tuning.plan import Plan
from outrigger.tuning.search import Result
from outrigger.tuning.search_space import Candidate, ds_config
from outrigger.tuning.trial_processes import DS_CONFIG, REQUEST, OutOfTime, supervise
from outrigger_data.durable_files import write_whole
from outrigger_data.errors import UserError
from outrigger_data.json_files import parse_json

FORMAT, VERSION = "outrigger-trials", 1
HOSTFILE = "hostfile"

# Neither the speed nor the memory of a step depends on these, or the candidate says it instead.
_BESIDE_THE_POINT = {
    *("output_dir", "resume", "epochs", "iters", "stop_after", "time_limit", "timeout"),
    *("save_every", "keep", "print_freq", "profile", "ds_config", "activation_checkpointing"),
    *("device", "scale_lr", "mean", "std", "report_to", "allow_change"),
    *("teacher_mean", "teacher_std", "range", "range_from", "nodata"),
}


class Session:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        flags: list[str],
        generated: bool,
        say: Callable[[str], None],
    ) -> None:
        """`flags` are those of `outrigger train`."""
        self.plan, self.folder, self.flags, self.generated = plan, folder, flags, generated
        self.say = say
        # Other flags or machines get a file of their own, so a changed flag loses no trial.
        self.mark = _identity(plan, generated)
        self.journal = folder / f"trials-{self.mark}.json"

    def run(self, most_trials: int, seconds: float) -> tuple[list[Result], str | None]:
        """Return the results, with earlier starts', and the flag that cut the search short."""
        deadline = time.monotonic() + seconds
        with self._claimed():
            earlier = read_results(self.journal)
            # What made a trial crash or hang may have been put right since.
            kept = [r for r in earlier if r.failure not in ("crashed", "timed out")]
            results = [r for r in kept if r.candidate in self.plan.estimates]
            if results:
                self.say(f"continuing from {len(results)} in {self.journal}")
            while candidate := self.plan.search.next(results):
                if len(results) >= most_trials:
                    return results, "--max-trials"
                self.say(f"trial {len(results) + 1}: {candidate}")
                try:
                    results.append(self._try(candidate, len(results) + 1, deadline))
                except OutOfTime:
                    return results, "--time-budget"
                write_results(self.journal, results)
                self.say(f"  {_outcome(results[-1])}")
        return results, None

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"another search is writing to {self.folder}") from None
            yield

    def _try(self, candidate: Candidate, number: int, deadline: float) -> Result:
        folder = self.folder.absolute() / f"trial-{number}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_json(folder / DS_CONFIG, ds_config(candidate, self.plan.model.base))
        request = {
            "flags": self.flags,
            "generated": self.generated,
            "checkpointing": candidate.checkpointing,
            "ranks": self.plan.hardware.ranks,
            "on_gpu": self.plan.hardware.on_gpu,
        }
        (folder / REQUEST).touch(0o600)  # a URL among the flags may hold a password
        try:
            (folder / REQUEST).write_text(json.dumps(request))
            patience = self.plan.settings.timeout
            return supervise(self._command(folder), folder, candidate, patience, deadline)
        finally:
            (folder / REQUEST).unlink()

    def _command(self, folder: Path) -> list[str]:
        hardware, trial = self.plan.hardware, ["outrigger.cli.trial", str(folder)]
        if not hardware.hosts:
            return [sys.executable, "-P", "-m", *trial]
        (folder / HOSTFILE).write_text(hardware.hostfile_text())
        flags = ["--master_port", str(free_port()), *hardware.deepspeed_flags(folder / HOSTFILE)]
        # This is the `deepspeed` command, of this very Python.
        return [sys.executable, "-P", "-m", "deepspeed.launcher.runner", *flags, *trial]


def _outcome(result: Result) -> str:
    if result.failure:
        return f"{result.failure}: {result.reason}"
    return f"{result.speed:,.1f} images/s, {result.peak / 1e9:.2f} GB"


def _identity(plan: Plan, generated: bool) -> str:
    settings = plan.settings
    # A new setting counts only once it is used, so that an earlier release's search goes on.
    unused = {
        name
        for name, former in former_values(type(settings)).items()
        if getattr(settings, name) == former
    } - {"sync_bn_scope"}  # which every search has had
    compiles = {"compile": plan.hardware.on_gpu if settings.compile is None else settings.compile}
    facts = [
        settings.model_dump(mode="json", exclude=_BESIDE_THE_POINT | unused) | compiles,
        plan.model.base,
        generated,
        asdict(plan.hardware),
        plan.hardware.is_this_machine and socket.gethostname(),
        [version(name) for name in ("outrigger-ssl", "torch", "deepspeed", "timm")],
        *map(_code_of, sorted(plugin_loading.load([]))),
        *plan.hardware.gpu_names(),
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:8]


def _code_of(plugin_flag: str) -> str:
    source = plugin_flag.partition("=")[2]
    file = Path(getattr(sys.modules.get(source), "__file__", None) or source)
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else source


def write_json(file: Path, values: Any) -> None:
    write_whole(file, f"{json.dumps(values, indent=2)}\n".encode())


def write_results(file: Path, results: list[Result]) -> None:
    write_json(file, {"format": FORMAT, "version": VERSION, "trials": list(map(asdict, results))})


def read_results(file: Path) -> list[Result]:
    if not file.exists():
        return []
    try:
        stored = parse_json(file.read_bytes(), file)
        if (stored["format"], stored["version"]) != (FORMAT, VERSION):
            raise UserError(
                f"{file} has version {stored['version']}, and this release reads {VERSION}; "
                "upgrade Outrigger, or delete the file"
            )
        return [Result(**t | {"candidate": Candidate(**t["candidate"])}) for t in stored["trials"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is damaged; delete it to search from the start") from None
