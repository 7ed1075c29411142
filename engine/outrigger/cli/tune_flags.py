"""The flags of `outrigger tune`."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings, with_dashes
from outrigger.settings.definitions import Settings
from outrigger.settings.value_types import Seconds
from outrigger.training.recipes import read_recipe
from outrigger_data.errors import UserError
from outrigger_data.flag_types import byte_size, integer

STAND_INS = {"data": ["--data", "SHARDS"], "output_dir": ["--output-dir", "RUN"]}
"""Training needs these flags, and tuning does not."""


@dataclass(frozen=True)
class Request:
    options: argparse.Namespace
    settings: Settings
    flags: list[str]
    """Those that go on to `train`, without the ones that the tuner decides."""
    missing: list[str]
    """The keys of `STAND_INS` that `flags` has stand-ins for."""

    @property
    def folder(self) -> Path:
        return self.options.output.with_suffix(".tuning")


def parse(argv: list[str]) -> Request:
    # A parser of all flags gives the help. `--output` is no longer a spelling of `--output-dir`.
    whole = Parser(
        prog="outrigger tune",
        usage="outrigger tune FLAGS --output FILE.json [--memory 16GB] [--estimate-only] [--json]",
        description="Find the fastest DeepSpeed config that fits. FLAGS are those of "
        "`outrigger train`;\nwithout --data, the trials run on generated input.",
        conflict_handler="resolve",
    )
    own_flags = whole.add_argument_group("tuning")
    add_settings(whole, argv)
    _add_own_flags(own_flags)
    argv = [with_dashes(word) for word in argv]
    known = vars(whole.parse_known_args(argv)[0])
    given = known.keys() | (read_recipe(known["config"]) if known["config"] else {})
    missing = [name for name in STAND_INS if name not in given]
    argv += [word for name in missing for word in STAND_INS[name]]
    settings, options = parse_settings(whole, argv)

    _add_own_flags(own := Parser(prog=whole.prog, add_help=False, takes_plugins=False))
    own.add_argument("--ds-config", "--deepspeed-config")
    own.add_argument("--activation-checkpointing", action=argparse.BooleanOptionalAction)
    flags = own.parse_known_args(argv)[1]
    _check_output(options, settings)
    return Request(options, settings, flags, missing)


def _add_own_flags(parser: Any) -> None:
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE.json", help="the DeepSpeed file to write")
    add(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="a rank's budget: peak allocation on a GPU, peak resident size on a CPU "
        "(default: 90%% of what it has)",
    )
    add("--ranks", type=integer(1), metavar="N", help="default: every GPU, else one CPU rank")
    add("--hostfile", type=Path, metavar="HOSTS", help="tune across hosts, through `deepspeed`")
    add("--estimate-only", action="store_true", help="predict the memory, and run no trial")
    add("--max-trials", type=integer(1), default=20, metavar="N", help="in all (default: 20)")
    add(
        "--time-budget",
        type=_seconds,
        default=math.inf,
        metavar="TIME",
        help="end the search after so long: seconds, or as in 20m or 1.5h",
    )
    add("--json", action="store_true", help="print one JSON object, and the rest on stderr")


def _seconds(text: str) -> float:
    try:
        return TypeAdapter(Seconds).validate_python(text)
    except ValidationError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 90, 20m or 1.5h"
        ) from None


def _check_output(options: argparse.Namespace, settings: Settings) -> None:
    if (output := options.output) is None:
        if not options.estimate_only:
            raise UserError("--output is required: the DeepSpeed file to write, as in tuned.json")
    elif output.suffix.lower() != ".json" or output.is_dir():
        raise UserError(f"--output {output} should name a .json file, as in tuned.json")
    elif output.resolve() == Path(settings.ds_config).resolve():
        raise UserError(f"--output {output} would replace the --ds-config that it starts from")
