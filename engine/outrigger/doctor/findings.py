"""A check's result on one rank, and the report over all of them."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outrigger.runtime.distributed import collectives


@dataclass(frozen=True)
class Finding:
    ok: bool | None
    """None if the check could not be made."""
    detail: str
    advice: str | None = None
    """What to do. Beside `ok`, it is a warning."""


FROZEN = "see whether that process or its host has frozen or died; if only slow, raise --timeout"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Finding]
    needs: tuple[str, ...] = ()
    """The checks that must have passed."""
    if_stuck: str = "raise --timeout if this machine is only slow"
    patience: float = 1
    """As a multiple of `--timeout`."""


def failure(message: str) -> Finding:
    """Our messages say what is wrong, and then after a semicolon what to do."""
    depth = 0
    for place, character in enumerate(message):
        depth += (character == "(") - (character == ")")  # a library's words are in brackets
        if character == ";" and depth == 0:
            return Finding(False, message[:place], message[place + 1 :].strip())
    return Finding(False, message, "mend this, and run `outrigger doctor` again")


def silence(ranks: list[int]) -> Finding:
    return Finding(False, f"{collectives.names(ranks)}: no answer came", FROZEN)


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json, self.speaks, self.stdout = as_json, True, sys.stdout
        self.checks: dict[str, dict[str, Any]] = {}

    def add(self, name: str, findings: list[Finding]) -> None:
        """`findings` has one for each rank, or one for all."""
        self.checks[name] = check = _merged(name, findings)
        if self.speaks and not self.as_json:
            print(_as_text(check), file=self.stdout, flush=True)

    def close(self) -> int:
        ok = all(check["ok"] for check in self.checks.values())
        if self.speaks:
            whole = json.dumps({"ok": ok, "checks": list(self.checks.values())})
            verdict = "\nReady to train." if ok else "\nNot ready to train."
            print(whole if self.as_json else verdict, file=self.stdout, flush=True)
        return int(not ok)


def _merged(name: str, findings: list[Finding]) -> dict[str, Any]:
    """Return the worst of the ranks' findings, which names its ranks unless it is everyone's."""
    worst = min(findings, key=lambda f: (f.ok is not False, f.ok is True, f.advice is None))
    ranks = [n for n, f in enumerate(findings) if (f.ok, f.advice) == (worst.ok, worst.advice)]
    who = f"{collectives.names(ranks)}: " if len(ranks) < len(findings) else ""
    return {"name": name, "ok": worst.ok, "detail": who + worst.detail, "advice": worst.advice}


def _as_text(check: dict[str, Any]) -> str:
    mark = {True: "warning" if check["advice"] else "ok", False: "FAILED", None: "skipped"}
    line = f"{mark[check['ok']]:9}{check['name']:15}{check['detail']}"
    return f"{line}\n{'':24}-> {check['advice']}" if check["advice"] else line
