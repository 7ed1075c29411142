"""`outrigger eval`: score a frozen encoder on labelled shards."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from outrigger.api.evaluating import evaluate
from outrigger.api.frozen_models import EXAMPLES
from outrigger.cli.evaluation_options import add_encoding_arguments, positive, print_once
from outrigger.cli.parser import Parser
from outrigger_data import flag_types

DENSE_TITLES = {"knn": "dense kNN", "linear": "dense linear probe"}
EVALUATIONS = {
    "knn": "Let each validation image's 20 nearest training images vote on its class.",
    "linear": "Train a linear classifier on the frozen encoder's features.",
    "dense": "Segment the validation images by the nearest cells of the training images' features.",
}


def main(argv: list[str]) -> None:
    print_once(run(parse(argv)))


def run(args: Namespace) -> str:
    options = {name: value for name, value in vars(args).items() if name != "json"}
    result = evaluate(**options)
    describe = _describe_dense if args.kind == "dense" else _describe
    return json.dumps(result) if args.json else describe(result)


def parse(argv: list[str]) -> Namespace:
    parser = Parser(prog="outrigger eval", description="Score a frozen encoder on labelled shards.")
    evaluations = parser.add_subparsers(dest="kind", required=True)
    for name, text in EVALUATIONS.items():
        usage = "%(prog)s MODEL --train-data DATA... --val-data DATA... [FLAGS]"
        one = evaluations.add_parser(name, usage=usage, help=text, description=text)
        for part, use in (("train", "to learn from"), ("val", "to score")):
            flags = f"--{part}-data", f"--{part}_data"
            one.add_argument(*flags, nargs="+", required=True, metavar="DATA", help=f"shards {use}")
        add_encoding_arguments(one, dense=name == "dense")
        one.add_argument("--json", action="store_true", help="print one JSON object")
    dense = evaluations.choices["dense"]
    dense.add_argument(
        "--protocol",
        choices=DENSE_TITLES,
        default="knn",
        help="knn (default): the 30 nearest training cells vote. linear: a linear probe",
    )
    dense.add_argument(
        "--preview",
        type=Path,
        metavar="FILE.png",
        help=f"draw {EXAMPLES} validation images beside their truth and prediction",
    )
    linear = evaluations.choices["linear"]
    linear.add_argument(
        "--protocol",
        choices=("grid", "seed"),
        default="grid",
        help="grid (default): several learning rates on cached features, chosen on held-out "
        "training images. seed: SEED's, on random crops; -b is then a step's batch over all ranks",
    )
    linear.add_argument("-e", "--epochs", type=flag_types.epochs, help="default: 30; for seed, 100")
    linear.add_argument(
        "--lr",
        type=positive(1e6),
        nargs="+",
        help="learning rates for a batch of 256 (default: nine from 0.0001 to 1; for seed, 30)",
    )
    return parser.parse_args(argv)


def _describe(result: dict[str, Any]) -> str:
    title = "kNN"
    if result["evaluation"] == "linear":
        title = "linear probe ({protocol}, {epochs} epochs, learning rate {lr:g})"
    text = (
        title + ": top-1 {top1:.2f}%, top-5 {top5:.2f}%\n"
        "{arch} at {cropsize} px; {train_samples:,} training and {val_samples:,} validation "
        "images in {classes:,} classes"
    )
    return (text + "; corrupt samples left out: {corrupt:,}" * bool(result["corrupt"])).format(
        **result
    )


def _describe_dense(result: dict[str, Any]) -> str:
    text = (
        DENSE_TITLES[result["protocol"]]
        + ": mIoU {miou:.2f}%, pixel accuracy {pixel_accuracy:.2f}%\n"
        "{arch} at {cropsize} px; {train_samples:,} training and {val_samples:,} validation images"
        + "; a sample of {cells:,} training cells" * result["sampled"]
        + "; corrupt samples left out: {corrupt:,}" * bool(result["corrupt"])
    )
    rows = [
        f"{'-' if iou is None else f'{iou:.2f}':>8}  {name}"
        for name, iou in result["class_iou"].items()
    ]
    return "\n".join([text.format(**result), f"{'IoU':>8}  class", *rows])
