"""The flags of `outrigger tune`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrigger.api.training import TrainOptions
from outrigger.cli.flags import add_flag, opening, part_of, with_dashes
from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings
from outrigger.settings.checking import checked
from outrigger.settings.command_options import JsonOption
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import flag, setting
from outrigger.settings.value_types import Count, LocalPath, Seconds, Size
from outrigger.training.recipes import read_recipe
from outrigger_data.errors import UserError
from outrigger_data.paths import with_home

STAND_INS = {"data": ["--data", "SHARDS"], "output_dir": ["--output-dir", "RUN"]}
"""Training needs these flags, and tuning does not."""

TUNED = ("ds_config", "activation_checkpointing")


class TuneOptions(JsonOption, TrainOptions):
    """Find the fastest DeepSpeed config that fits a memory budget.

    outrigger tune -a vit_base_patch16_224 -b 1024 --memory 16GB --output tuned.json

    It takes the flags of `outrigger train`. Without --data, the trials run on generated input.
    """

    output: LocalPath | None = setting("the DeepSpeed file to write", None, metavar="FILE.json")
    memory: Size | None = setting(
        "a rank's budget: peak allocation on a GPU, peak resident size on a CPU "
        "(default: 90% of what it has)",
        None,
        metavar="SIZE",
    )
    hostfile: LocalPath | None = setting(
        "tune across hosts, through `deepspeed`", None, metavar="HOSTS"
    )
    estimate_only: bool = setting("predict the memory, and run no trial", False)
    max_trials: Count = setting("the most trials in all", 20)
    time_budget: Seconds = setting(
        "end the search after so long: seconds, or as in 20m or 1.5h (default: no limit)",
        math.inf,
        metavar="TIME",
    )


@dataclass(frozen=True)
class Request:
    options: TuneOptions
    settings: Settings
    flags: list[str]
    """Those that go on to `train`, without the ones that the tuner decides."""
    missing: list[str]
    """The keys of `STAND_INS` that `flags` has stand-ins for."""

    @property
    def output(self) -> Path:
        assert self.options.output  # only an estimate may have none
        return self.options.output

    @property
    def folder(self) -> Path:
        return self.output.with_suffix(".tuning")


def parse(argv: list[str]) -> Request:
    # A parser of all flags gives the help. Here `--output` is no spelling of `--output-dir`.
    whole = Parser(
        prog="outrigger tune",
        usage="outrigger tune FLAGS --output FILE.json [--memory 16GB] [--estimate-only] [--json]",
        description=opening(TuneOptions),
        conflict_handler="resolve",
    )
    own_flags = whole.group("tuning")
    add_settings(whole, argv)
    _add_own_flags(own_flags)
    argv = with_dashes(argv)
    known = vars(whole.parse_known_args(argv)[0])
    given = known.keys() | (read_recipe(with_home(known["config"])) if "config" in known else {})
    missing = [name for name in STAND_INS if name not in given]
    argv += [word for name in missing for word in STAND_INS[name]]
    settings, values = parse_settings(whole, argv)
    options = checked(TuneOptions, part_of(values, TuneOptions), flag)
    _check_output(options, settings)

    _add_own_flags(own := Parser(prog=whole.prog, add_help=False, takes_plugins=False))
    for name in TUNED:
        add_flag(own, name, Settings.model_fields[name])
    return Request(options, settings, own.parse_known_args(argv)[1], missing)


def _add_own_flags(group: Any) -> None:
    for name, field in TuneOptions.model_fields.items():
        if name not in ("config", "plugin"):  # these go on to `train`
            add_flag(group, name, field, field.default)


def _check_output(options: TuneOptions, settings: Settings) -> None:
    if (output := options.output) is None:
        if not options.estimate_only:
            raise UserError("--output is required: the DeepSpeed file to write, as in tuned.json")
    elif output.suffix.lower() != ".json" or output.is_dir():
        raise UserError(f"--output {output} should name a .json file, as in tuned.json")
    elif output.resolve() == Path(settings.ds_config).resolve():
        raise UserError(f"--output {output} would replace the --ds-config that it starts from")
