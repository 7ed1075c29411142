"""Running the checks on every rank. The report comes even if one hangs.

The ranks compare findings through the job's store, since the collectives are among the suspects.
"""

import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

from outrigger.doctor import cluster, software
from outrigger.doctor.findings import Check, Finding, Report, failure, silence
from outrigger.models.encoders import first_line
from outrigger.runtime.distributed import collectives, logs
from outrigger.runtime.distributed.failure import exit_now, spokesman
from outrigger.runtime.launch import job
from outrigger_data.errors import UserError

GRACE_SECONDS = 5.0
"""Once a rank has failed a check, the others have so long to finish it."""

IF_COLLECTIVES_HANG = (
    "name the network that joins the hosts in NCCL_SOCKET_IFNAME, or for CPUs GLOO_SOCKET_IFNAME; "
    "on one host, try NCCL_P2P_DISABLE=1"
)


def examine(asked_device: str, folder: Path | None, seconds: float, as_json: bool) -> NoReturn:
    """Be one rank of `outrigger doctor`, and exit with 0 if no check has failed."""
    report = Report(as_json)
    try:
        job.rendezvous(asked_device, seconds)
    except UserError as error:  # no rank knows who else is there, so each speaks
        report.add("rendezvous", [failure(str(error))])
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


class _Examination:
    def __init__(
        self, checks: list[Check], report: Report, seconds: float, runs: cluster.TrialRuns
    ) -> None:
        self.checks, self.report, self.seconds, self.runs = checks, report, seconds, runs
        self._reporting = threading.RLock()
        """The thread that ends the report keeps it."""

    def run(self) -> NoReturn:
        threading.Thread(target=self._watch_first_rank, daemon=True).start()
        try:
            for check in self.checks:
                if unmet := [name for name in check.needs if not self.report.checks[name]["ok"]]:
                    self._skip(check, unmet[0])
                    continue
                # Whichever thread takes this speaks for the rank.
                turn, deadline = threading.Lock(), time.monotonic() + check.patience * self.seconds
                watching = check, turn, deadline
                threading.Thread(target=self._watch, args=watching, daemon=True).start()
                finding = _attempt(check)
                if not turn.acquire(blocking=False):
                    threading.Event().wait()  # the watcher has given up on it, and will exit
                self._share(check, finding, deadline)
            self._finish()
        except KeyboardInterrupt:
            if self.report.speaks:
                self.runs.remove()
            exit_now(130)

    def _watch(self, check: Check, turn: threading.Lock, deadline: float) -> None:
        limit = check.patience * self.seconds
        finding = Finding(False, f"it has not finished in {limit:g} s", check.if_stuck)
        with suppress(collectives.LostContact):
            while time.monotonic() < deadline and not turn.locked():
                if collectives.store().check([f"doctor/failed/{check.name}"]):
                    finding = Finding(None, "it waits for a rank that has failed")
                    time.sleep(GRACE_SECONDS)
                    break
                time.sleep(0.1)
        if turn.acquire(blocking=False):
            self._share(check, finding, deadline, is_stuck=True)

    def _watch_first_rank(self) -> None:
        """The store lives in its process. If that freezes, so does each thread that asks it."""
        seconds, ping = self.seconds + GRACE_SECONDS, partial(collectives.store().check, ["doctor"])
        with suppress(collectives.LostContact):
            while collectives.rank():
                collectives.answered_in(seconds, ping)
                time.sleep(0.25)
            return
        self._finish_without_first_rank()

    def _share(self, check: Check, own: Finding, deadline: float, is_stuck: bool = False) -> None:
        """Add the check to the report, and end that unless every rank can go on."""
        seconds = max(deadline - time.monotonic(), 0) + 2 * GRACE_SECONDS
        try:
            if own.ok is False:
                collectives.store().set(f"doctor/failed/{check.name}", "")
            answers = collectives.exchange(f"doctor/{check.name}", (asdict(own), is_stuck), seconds)
        except collectives.LostContact:
            self._finish_without_first_rank()
        with self._reporting:
            # Beside a silent rank, what the others find only follows from waiting for it.
            silent = [rank for rank, answer in enumerate(answers) if not answer]
            findings = [silence(silent)] if silent else [Finding(**a[0]) for a in answers]
            self.report.add(check.name, findings)
            if silent or any(stuck for _, stuck in answers):
                self._finish()

    def _skip(self, check: Check, cause: str) -> None:
        with self._reporting:
            self.report.add(check.name, [Finding(None, f"{cause} did not pass")])

    def _finish_without_first_rank(self) -> NoReturn:
        self._reporting.acquire()
        self.report.speaks = collectives.rank() == spokesman()
        names = (check.name for check in self.checks if check.name not in self.report.checks)
        self.report.add(next(names, self.checks[-1].name), [silence([0])])
        code = self._close()
        time.sleep(0 if self.report.speaks else GRACE_SECONDS)
        exit_now(code)

    def _finish(self) -> NoReturn:
        self._reporting.acquire()
        code = self._close()
        with suppress(collectives.LostContact):  # a launcher ends the job when one rank has failed
            collectives.exchange("doctor/reported", True, GRACE_SECONDS)
        exit_now(code)

    def _close(self) -> int:
        *_, last = self.report.checks
        for check in self.checks[len(self.report.checks) :]:
            self._skip(check, last)
        code = self.report.close()
        if self.report.speaks:
            self.runs.remove()
        return code


def _attempt(check: Check) -> Finding:
    try:
        return check.run()
    except Exception as error:
        if line := job.explain(error):
            return failure(line)
        advice = "`outrigger demo` gives the whole traceback"
        return Finding(False, f"{type(error).__name__}: {first_line(error)}", advice)
