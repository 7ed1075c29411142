"""Running a call on ranks: this process's own, under a launcher, or new ones on this machine.

Run as a module, it is one of those new ranks.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from outrigger import plugin_loading
from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import launcher
from outrigger.runtime.launch.imports import importing
from outrigger_data.errors import UserError

Result = TypeVar("Result")

_CALL, _RESULT, _FAILURE = "call", "result", "failure"


def on_ranks(
    work: Callable[[], Result], ranks: int | None, device: str, timeout: float | None = None
) -> Result:
    """Return rank 0's result. Training gives a `timeout`, and never runs in the caller's process.

    It takes over signals and the standard streams, and a failure in it ends its process.
    """
    collectives = sys.modules.get("outrigger.runtime.distributed.collectives")
    if collectives and collectives.is_connected():  # as when a plug-in calls this
        return work()
    if environment.is_rank(ranks):
        return _as_rank(work, ranks, device, timeout)
    count = launcher.count_ranks(device, ranks)
    if count == 1 and timeout is None:
        from outrigger.runtime.launch import job

        results: list[Result] = []
        job.run_alone(lambda: results.append(work()), device)  # which saves importing all again
        return results[0]
    with tempfile.TemporaryDirectory(prefix="outrigger-") as name:  # only this user can read it
        folder = Path(name)
        (folder / _CALL).write_bytes(pickle.dumps((work, count, device, timeout)))
        code = launcher.launch(["-m", __name__, name, *plugin_loading.load([])], count)
        if not code:
            return pickle.loads((folder / _RESULT).read_bytes())
        said = (
            (folder / _FAILURE).read_text("utf-8").strip() if (folder / _FAILURE).exists() else ""
        )
    if code == 130:
        raise KeyboardInterrupt
    if said and not said.startswith("error: "):
        raise RuntimeError(said)  # a rank's traceback
    raise UserError(
        " ".join(said.removeprefix("error: ").split("\n")) or f"a rank ended with code {code}"
    )


def _as_rank(
    work: Callable[[], Result], ranks: int | None, device: str, timeout: float | None
) -> Result:
    from outrigger.runtime.distributed import logs
    from outrigger.runtime.launch import job

    results, stdout = list[Result](), sys.stdout
    if timeout is None:  # standard output is for the result
        logs.console.file = sys.stderr

    def checked_work() -> None:
        job.check_ranks(ranks)
        results.append(work())

    job.run_rank(checked_work, device, timeout or job.COLLECTIVE_SECONDS)
    sys.stdout = stdout
    return results[0]


def _main(folder: Path, plugins: list[str]) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with importing():
        from outrigger.runtime.distributed import failure

    failure.say_it_in(folder / _FAILURE)
    plugin_loading.load(plugins)
    result: Any = _as_rank(*pickle.loads((folder / _CALL).read_bytes()))
    if os.environ["RANK"] == "0":
        (folder / _RESULT).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
