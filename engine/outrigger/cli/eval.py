"""`outrigger eval`: score a frozen encoder on labelled shards."""

import json
import os
from typing import Any

from outrigger.api.evaluating import AnyEvaluation, Dense, Evaluation, score
from outrigger.cli.flags import parse_kind
from outrigger.runtime.distributed import environment
from outrigger_data.escaping import escaped

DENSE_TITLES = {"knn": "dense kNN", "linear": "dense linear probe"}


def main(argv: list[str]) -> None:
    print_once(run(parse(argv)))


def parse(argv: list[str]) -> Evaluation:
    return parse_kind("eval", AnyEvaluation, argv, "model")


def run(options: Evaluation) -> str:
    describe = _describe_dense if isinstance(options, Dense) else _describe
    result = score(options)
    return json.dumps(result) if options.as_json else describe(result)


def print_once(result: str) -> None:
    """Under a launcher, every rank has the result."""
    if not environment.is_launched() or os.environ["RANK"] == "0":
        print("\n".join(map(escaped, result.split("\n"))), flush=True)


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
