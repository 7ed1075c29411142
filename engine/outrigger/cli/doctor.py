"""`outrigger doctor`: starts this machine's ranks or, under a launcher, is one of them."""

import sys
from contextlib import suppress
from pathlib import Path

from outrigger.cli.evaluation_options import add_ranks_and_device, positive
from outrigger.cli.parser import Parser
from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import heartbeat, launcher
from outrigger_data.errors import UserError

LOADING_SECONDS = 15.0
"""Loading PyTorch's libraries holds up every thread of a rank."""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outrigger doctor",
        description="Check what would otherwise fail in the queue. For several hosts, run "
        "`srun outrigger doctor` or `deepspeed --hostfile HOSTS --module outrigger doctor`.",
    )
    add = parser.add_argument
    add_ranks_and_device(parser)
    add(
        "--output-dir",
        "--output_dir",
        type=Path,
        metavar="DIR",
        help="where your runs will go; nothing is left there (default: the temporary folder on one "
        "host, the working folder on several)",
    )
    add(
        "--timeout",
        type=positive(3600),
        default=30,
        metavar="SECONDS",
        help="for the ranks to meet, and for a check; training has four times that (default: 30)",
    )
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)

    if environment.is_rank(args.ranks):
        heartbeat.start()
        from outrigger.doctor.runner import examine

        examine(args.device, args.output_dir, args.timeout, args.json)

    from outrigger.doctor.findings import FROZEN, Finding, Report
    from outrigger.runtime.distributed import devices

    ranks = args.ranks or 1
    with suppress(UserError):  # the ranks find it too, and report it as a check
        ranks = devices.count_local_ranks(args.device, args.ranks)
    stdout = None
    with suppress(OSError, ValueError):  # a Python caller's stream may be no file
        stdout = sys.stdout if sys.stdout.fileno() else None
    try:
        with heartbeat.listening(args.timeout + LOADING_SECONDS) as poll:
            return launcher.launch(["-m", "outrigger", "doctor", *argv], ranks, stdout, poll)
    except TimeoutError as error:
        (report := Report(args.json)).add("ranks", [Finding(False, str(error), FROZEN)])
        return report.close()
