"""Running the checks on every rank. The report comes even if one hangs.

The ranks compare findings through the job's store, since the collectives are among the suspects.
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from outrigger.doctor import cluster, software
from outrigger.doctor.findings import Check, Finding, as_text, failure, merged
from outrigger.models.encoders import first_line
from outrigger.runtime.distributed import collectives, job, logs
from outrigger.runtime.distributed.failure import exit_now
from outrigger_data.errors import UserError

GRACE_SECONDS = 5.0
"""Once a rank has failed a check, the others have so long to finish it."""

SILENT = Finding(False, "no answer came", "see whether that process or its host has died")
IF_COLLECTIVES_HANG = (
    "name the network that joins the hosts in NCCL_SOCKET_IFNAME, or for CPUs GLOO_SOCKET_IFNAME; "
    "on one host, try NCCL_P2P_DISABLE=1"
)


def examine(asked_device: str, folder: Path | None, seconds: float, as_json: bool) -> NoReturn:
    """Be one rank of `outrigger doctor`, and exit with 0 if no check has failed."""
    report = _Report(as_json)
    try:
        job.rendezvous(asked_device, seconds)
    except UserError as error:  # no rank knows who else is there, so each speaks
        report.add({"name": "rendezvous", **asdict(failure(str(error)))})
        exit_now(report.close())
    report.speaks = collectives.rank() == 0
    logs.start(collectives.rank())
    logs.console.quiet = True

    is_spread = len(collectives.ranks_by_host()) > 1
    runs = cluster.TrialRuns(folder or Path("." if is_spread else tempfile.gettempdir()), seconds)
    ready = ("versions", "collectives", "shared folder")
    checks = [
        Check("versions", partial(software.versions, seconds), patience=2),
        Check("driver", partial(software.driver, asked_device)),
        Check("devices", cluster.device, ("driver",)),
        Check("collectives", cluster.collective_operations, ("devices",), IF_COLLECTIVES_HANG),
        Check("shared memory", software.shared_memory),
        Check("shared folder", runs.shared_folder),
        Check("compiler", software.compiler),
        Check("training", partial(runs.train, "zero1"), ready, patience=4),
        Check("offload", partial(runs.train, "zero2_offload"), ("training",), patience=2),
    ]
    _Examination(checks, report, seconds, runs).run()


class _Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json, self.speaks, self.stdout = as_json, True, sys.stdout
        self.checks: dict[str, dict[str, Any]] = {}

    def add(self, check: dict[str, Any]) -> None:
        self.checks[check["name"]] = check
        if self.speaks and not self.as_json:
            print(as_text(check), file=self.stdout, flush=True)

    def close(self) -> int:
        ok = all(check["ok"] for check in self.checks.values())
        if self.speaks:
            whole = json.dumps({"ok": ok, "checks": list(self.checks.values())})
            verdict = "\nReady to train." if ok else "\nNot ready to train."
            print(whole if self.as_json else verdict, file=self.stdout, flush=True)
        return int(not ok)


class _Examination:
    def __init__(
        self, checks: list[Check], report: _Report, seconds: float, runs: cluster.TrialRuns
    ) -> None:
        self.checks, self.report, self.seconds, self.runs = checks, report, seconds, runs

    def run(self) -> NoReturn:
        try:
            for check in self.checks:
                if unmet := [name for name in check.needs if not self.report.checks[name]["ok"]]:
                    self._skip(check, unmet[0])
                    continue
                # Whichever thread takes this speaks for the rank.
                turn = threading.Lock()
                threading.Thread(target=self._watch, args=(check, turn), daemon=True).start()
                finding = _attempt(check)
                if not turn.acquire(blocking=False):
                    threading.Event().wait()  # the watcher has given up on it, and will exit
                if not self._share(check, finding):
                    self._finish(check)
            self._finish(self.checks[-1])
        except KeyboardInterrupt:
            self.runs.remove()
            exit_now(130)

    def _watch(self, check: Check, turn: threading.Lock) -> None:
        limit = check.patience * self.seconds
        finding = Finding(False, f"it has not finished in {limit:g} s", check.if_stuck)
        deadline, store = time.monotonic() + limit, collectives.store()
        with suppress(collectives.LostContact):
            while time.monotonic() < deadline and not turn.locked():
                if store.check([f"doctor/failed/{check.name}"]):
                    finding = Finding(None, "it waits for a rank that has failed")
                    time.sleep(GRACE_SECONDS)
                    break
                time.sleep(0.1)
        if turn.acquire(blocking=False):
            self._share(check, finding, is_stuck=True)
            self._finish(check)

    def _share(self, check: Check, own: Finding, is_stuck: bool = False) -> bool:
        """Add the check to the report, and return whether every rank can go on."""
        seconds = check.patience * self.seconds + GRACE_SECONDS
        try:
            if own.ok is False:
                collectives.store().set(f"doctor/failed/{check.name}", "")
            answers = collectives.exchange(f"doctor/{check.name}", (asdict(own), is_stuck), seconds)
        except collectives.LostContact:
            self.report.speaks = True
            answers = [None] + [(asdict(own), True)] * (collectives.world_size() - 1)
        self.report.add(merged(check.name, [Finding(**a[0]) if a else SILENT for a in answers]))
        return all(answer and not answer[1] for answer in answers)

    def _skip(self, check: Check, cause: str) -> None:
        self.report.add({"name": check.name, **asdict(Finding(None, f"{cause} did not pass"))})

    def _finish(self, last: Check) -> NoReturn:
        for check in self.checks[self.checks.index(last) + 1 :]:
            self._skip(check, last.name)
        code = self.report.close()
        self.runs.remove()
        with suppress(collectives.LostContact):  # a launcher ends the job when one rank has failed
            collectives.exchange("doctor/reported", True, GRACE_SECONDS)
        exit_now(code)


def _attempt(check: Check) -> Finding:
    try:
        return check.run()
    except Exception as error:
        if line := job.explain(error):
            return failure(line)
        advice = "`outrigger demo` gives the whole traceback"
        return Finding(False, f"{type(error).__name__}: {first_line(error)}", advice)
