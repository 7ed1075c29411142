"""What `eval` and `embed` share: the flags that say how to encode, and printing the result."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable

from outrigger.cli.export import add_model_arguments
from outrigger.cli.parser import Parser
from outrigger.runtime.distributed import environment
from outrigger.settings.device_flag import DEVICE_HELP, DEVICES, device_name
from outrigger_data import flag_types
from outrigger_data.escaping import escaped


def positive(most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < float(text) <= most:
            raise ArgumentTypeError(f"{text} should be above 0 and at most {most:g}")
        return float(text)

    return number


def add_ranks_and_device(parser: Parser) -> None:
    parser.add_argument(
        "--ranks",
        type=flag_types.integer(1),
        metavar="N",
        help="default: every GPU, else one CPU rank",
    )
    parser.add_argument(
        "--device", choices=DEVICES, type=device_name, default="auto", help=DEVICE_HELP
    )


def add_encoding_arguments(parser: Parser, dense: bool = False) -> None:
    add_model_arguments(parser)
    if not dense:
        parser.add_argument(
            "--crop-pct",
            "--crop_pct",
            type=positive(1),
            default=0.875,
            metavar="SHARE",
            help="the centre crop's share of the short side (default: 0.875)",
        )
    parser.add_argument(
        "-b",
        "--batch-size",
        "--batch_size",
        type=flag_types.batch_size,
        default=32 if dense else 256,
        metavar="N",
        help="images that a rank encodes at once (default: %(default)s)",
    )
    parser.add_argument(
        "-j",
        "--workers",
        type=flag_types.workers,
        metavar="N",
        help="decoding processes for each rank (default: its cores, up to 16; 1 without a GPU)",
    )
    add_ranks_and_device(parser)
    parser.add_argument(
        "--precision",
        choices=("fp32", "bf16", "fp16", "auto"),
        type=str.lower,
        default="fp32",
        help="of the encoder; auto is bf16 on a GPU that has it, fp16 on another, and fp32 on a "
        "CPU (default: fp32)",
    )
    flag_types.add_access(parser)


def print_once(result: str) -> None:
    """Under a launcher, every rank has the result."""
    if not environment.is_launched() or os.environ["RANK"] == "0":
        print("\n".join(map(escaped, result.split("\n"))), flush=True)
