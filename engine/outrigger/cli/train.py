"""`outrigger train`: starts this machine's ranks or, under a launcher, is one of them."""

from collections.abc import Sequence

from outrigger.api.training import TrainOptions, check_before_start, train_as_rank
from outrigger.cli.flags import add_flag, part_of
from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings
from outrigger.runtime.distributed import environment
from outrigger.runtime.launch import launcher
from outrigger.runtime.launch.imports import importing
from outrigger.settings.checking import checked
from outrigger.settings.fields import flag
from outrigger.training.run_folder import check_not_moved
from outrigger_data.errors import UserError

DESCRIPTION = """\
Self-supervised training of an image encoder. To adapt DINOv2 to your own images:

  outrigger shard folder images/ shards/
  outrigger train --pretrained facebook/dinov2-small --data shards/ --output-dir runs/a

The defaults below are for random weights. Pretrained ones get gentler defaults, which the
run's opening table lists. `deepspeed launch/train.py` takes the same flags."""


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outrigger train",
        usage="outrigger train --data DATA... --output-dir DIR [FLAGS]",
        description=DESCRIPTION,
    )
    return run_command("train", parser, argv)


def run_command(name: str, parser: Parser, argv: list[str], among: Sequence[str] = ()) -> int:
    """`among` are the methods that the command is for, if not all."""
    add_flag(parser, "ranks", TrainOptions.model_fields["ranks"])
    try:
        add_settings(parser, argv, among)
        settings, given = parse_settings(parser, argv, among)
        own = checked(TrainOptions, part_of(given, TrainOptions), flag)
        if own.config and "output_dir" not in given:
            check_not_moved(own.config, settings.output_dir)
        ranks = check_before_start(settings, own.ranks)
    except UserError as mistake:
        if not environment.is_rank(None):
            raise
        from outrigger.runtime.launch import job

        return job.run_rank(lambda: None, mistake=str(mistake))
    if not environment.is_rank(own.ranks):  # this process never imports torch, if it has no GPU
        return launcher.launch(["-m", "outrigger", name, *argv], ranks)
    with importing():
        from outrigger.runtime.launch import job

    def work() -> None:
        job.check_ranks(own.ranks)
        train_as_rank(settings)

    return job.run_rank(work, settings.device, settings.timeout)
