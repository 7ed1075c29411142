"""`outrigger embed`: write an encoder's features of a data set."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from outrigger.api.evaluating import write_embeddings
from outrigger.cli.evaluation_options import add_encoding_arguments, print_once
from outrigger.cli.parser import Parser


def main(argv: list[str]) -> None:
    print_once(run(parse(argv)))


def parse(argv: list[str]) -> Namespace:
    parser = Parser(
        prog="outrigger embed",
        usage="outrigger embed MODEL --data DATA... --output FILE.npz [FLAGS]",
        description="Write each image's features, key, label and original path, for numpy.load.",
    )
    parser.add_argument("--data", nargs="+", required=True, help="shards, with or without labels")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    add_encoding_arguments(parser)
    return parser.parse_args(argv)


def run(args: Namespace) -> str:
    options: Any = vars(args)
    written = write_embeddings(args.model, args.data, args.output, args.overwrite, options)
    left_out = "; corrupt samples left out: {corrupt:,}" * bool(written["corrupt"])
    return f"wrote {args.output}: " + ("{samples:,} x {width:,} features" + left_out).format(
        **written
    )
