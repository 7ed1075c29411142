"""`outrigger train`: starts this machine's ranks or, under a launcher, is one of them."""

from functools import partial

from outrigger.cli.flags import add_settings, parse_settings
from outrigger.cli.parser import Parser
from outrigger.runtime import environment, job, launcher
from outrigger_data.errors import UserError


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="outrigger train",
        usage="outrigger train --data DATA... --output-dir DIR [FLAGS]",
        description="Pretrain an encoder. `deepspeed launch/train.py` takes the same flags.",
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="default: every GPU, else one CPU rank"
    )
    add_settings(parser)

    try:
        settings, own = parse_settings(parser, argv)
    except UserError as mistake:
        environment.adopt_slurm()
        if not environment.is_launched():
            raise
        return job.run_rank(partial(_raise, mistake))  # so that only one rank says it

    def train_as_rank() -> None:
        job.check_ranks(own.ranks)
        from outrigger.training.run import train  # imports DeepSpeed, so the logs come first

        train(settings)

    if own.ranks is None:  # with --ranks, each of srun's tasks is a job of its own
        environment.adopt_slurm()
    if environment.is_launched():
        return job.run_rank(train_as_rank, settings.timeout)
    return launcher.launch(["-m", "outrigger", "train", *argv], own.ranks)


def _raise(error: Exception) -> None:
    raise error
