"""`outrigger doctor`: starts this machine's ranks or, under a launcher, is one of them."""

import sys
from contextlib import suppress

from outrigger.cli.flags import Command
from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import heartbeat, launcher
from outrigger.settings.command_options import DeviceOption, JsonOption, RanksOption
from outrigger.settings.fields import setting
from outrigger.settings.value_types import LocalPath, Seconds
from outrigger_data.errors import UserError

LOADING_SECONDS = 15.0
"""Loading PyTorch's libraries holds up every thread of a rank."""


class DoctorOptions(JsonOption, DeviceOption, RanksOption):
    """Check what would otherwise fail in the queue: on this machine, or on several hosts.

    outrigger doctor
    srun outrigger doctor
    deepspeed --hostfile HOSTS --module outrigger doctor
    """

    output_dir: LocalPath | None = setting(
        "where your runs will go; nothing is left there (default: the temporary folder on one "
        "host, the working folder on several)",
        None,
    )
    timeout: Seconds = setting(
        "for the rendezvous, and for each check; training has four times that",
        30,
        gt=0,
        le=3600,
        metavar="SECONDS",
    )


def main(argv: list[str]) -> int:
    options = Command("doctor", DoctorOptions).parse(argv)
    if environment.is_rank(options.ranks):
        heartbeat.start()
        from outrigger.doctor.runner import examine

        examine(options.device, options.output_dir, options.timeout, options.as_json)

    from outrigger.doctor.findings import FROZEN, Finding, Report
    from outrigger.runtime.distributed import devices

    ranks = options.ranks or 1
    with suppress(UserError):  # the ranks find it too, and report it as a check
        ranks = devices.count_local_ranks(options.device, options.ranks)
    stdout = None
    with suppress(OSError, ValueError):  # a Python caller's stream may be no file
        stdout = sys.stdout if sys.stdout.fileno() else None
    try:
        with heartbeat.listening(options.timeout + LOADING_SECONDS) as poll:
            return launcher.launch(["-m", "outrigger", "doctor", *argv], ranks, stdout, poll)
    except TimeoutError as error:
        (report := Report(options.as_json)).add("ranks", [Finding(False, str(error), FROZEN)])
        return report.close()
