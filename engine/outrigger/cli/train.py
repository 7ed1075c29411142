"""`outrigger train`: starts this machine's ranks or, under a launcher, is one of them."""

from outrigger.cli.flags import add_settings, parse_settings
from outrigger.cli.parser import Parser
from outrigger.runtime import job, launcher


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

    def train_as_rank() -> None:
        settings, own = parse_settings(parser, argv)
        job.check_ranks(own.ranks)
        from outrigger.training.run import train  # imports DeepSpeed, so the logs come first

        train(settings)

    if job.is_launched() and not {"-h", "--help"} & set(argv):
        return job.run_rank(train_as_rank)
    _, own = parse_settings(parser, argv)
    return launcher.launch(["-m", "outrigger", "train", *argv], own.ranks)
