"""`python -m outrigger.cli.trial FOLDER`: starts a trial's ranks or is one of them."""

import json
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from outrigger import plugin_loading
from outrigger.runtime.distributed import collectives, devices, environment
from outrigger.runtime.launch import diagnosis, job, launcher
from outrigger.tuning.trial_processes import ANSWER, DS_CONFIG, LOG, REQUEST
from outrigger_data.durable_files import write_whole
from outrigger_data.errors import UserError


def main(folder: Path) -> int:
    if not (folder / REQUEST).exists():
        sys.exit(f"error: {environment.host()[0]} cannot see {folder}; --output must be shared")
    request = json.loads((folder / REQUEST).read_bytes())
    if not environment.is_launched():
        return launcher.launch(["-m", "outrigger.cli.trial", str(folder)], request["ranks"])
    with suppress(OSError):  # if the machine runs out of memory, the trial is what should go
        Path("/proc/self/oom_score_adj").write_text("1000")
    environment.restore_visible_devices()
    device = "cuda" if request["on_gpu"] else "cpu"
    try:
        devices.count_gpus(device)
    except UserError as error:  # no other candidate would do better
        _answer(folder, failure="mistake", reason=f"{environment.host()[0]}: {error}")
    return job.run_rank(lambda: as_rank(folder, request), device)


def _answer(folder: Path, **fields: Any) -> None:
    write_whole(folder / ANSWER, json.dumps(fields).encode())


def as_rank(folder: Path, request: dict[str, Any]) -> None:
    answer = partial(_answer, folder)
    # All that a run imports, since a CPU rank's memory includes it. The logs must come first.
    import outrigger.training.run  # noqa: F401
    from outrigger.cli.parser import Parser
    from outrigger.cli.train_flags import add_settings, parse_settings
    from outrigger.models.encoders import first_line
    from outrigger.runtime.zero.config.reading import ConfigRefused
    from outrigger.tuning.trial_steps import measure

    try:
        plugin_loading.load(request["flags"])
        add_settings(parser := Parser(prog="outrigger tune"), request["flags"])
        own = {
            "output_dir": folder,
            "report_to": None,
            "activation_checkpointing": request["checkpointing"],
            "time_limit": None,
            "profile": False,
        }
        flags = [*request["flags"], f"--ds-config={folder / DS_CONFIG}"]  # and its optimizer
        settings = parse_settings(parser, flags)[0]
        settings = settings.model_copy(update=own)
        measured = measure(settings, request["generated"])
    except Exception as error:
        if diagnosis.exhausted_memory(error):
            answer(failure="out of memory", reason=f"on rank {collectives.rank()}")
        elif isinstance(error, ConfigRefused):  # the candidate's fault
            answer(failure="crashed", reason=str(error))
        elif isinstance(error, UserError):  # that of the flags
            answer(failure="mistake", reason=str(error))
        elif not diagnosis.is_lost_contact(error):  # which follows from another rank's end
            line = job.explain(error) or f"{type(error).__name__}: {first_line(error)}"
            answer(failure="crashed", reason=f"{line[:200]} (see {folder / LOG})")
        raise
    if collectives.rank() == 0:
        answer(**measured)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
