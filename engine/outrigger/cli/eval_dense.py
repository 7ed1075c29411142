"""`outrigger eval dense`: score a frozen encoder by segmentation."""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from outrigger.cli.evaluation_options import load_encoder
from outrigger.cli.parser import Parser
from outrigger_data.errors import some
from outrigger_data.flag_types import access
from outrigger_data.shards.shard_sets import warn_of_mismatches

log = logging.getLogger(__name__)

EXAMPLES = 8
TITLES = {"knn": "dense kNN", "linear": "dense linear probe"}


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--protocol",
        choices=TITLES,
        default="knn",
        help="knn (default): the 30 nearest training cells vote. linear: a linear probe",
    )
    parser.add_argument(
        "--preview",
        type=Path,
        metavar="FILE.png",
        help=f"draw {EXAMPLES} validation images beside their truth and prediction",
    )


def run(args: Namespace) -> str:
    """One rank's part. Returns what to print."""
    from outrigger.data import preview
    from outrigger.evaluation import dense
    from outrigger.evaluation.cell_features import CellEncoder
    from outrigger.evaluation.frozen_encoder import open_data
    from outrigger.evaluation.labels import match_mask_classes, warn_of_overlap
    from outrigger.runtime.distributed import collectives

    if args.preview:
        preview.check_file(args.preview)
    train = open_data(args.train_data, access(args), args.batch_size)
    val = open_data(args.val_data, access(args), args.batch_size)
    classes = match_mask_classes(train, val)
    warn_of_overlap(train, val)
    warn_of_mismatches([*train.sets, *val.sets])
    frozen, about = load_encoder(args, args.batch_size, dense=True)
    encoder = CellEncoder(frozen.network, classes, frozen.batch_size, frozen.workers)
    bank = encoder.bank(train, range(len(train)))
    classify = (dense.linear_probe if args.protocol == "linear" else dense.nearest_neighbours)(bank)
    scores = dense.score(encoder, classify, val, range(len(val)), EXAMPLES if args.preview else 0)

    in_bank = zip(classes, bank.shares.any(dim=0).tolist(), strict=True)
    if lost := [name for name, seen in in_bank if not seen and scores.class_iou[name] is not None]:
        log.warning("no training cell has these classes, so they score 0: %s", some(lost))
    if scores.examples and collectives.rank() == 0:
        width, height = (max(row[0].size[axis] for row in scores.examples) for axis in (0, 1))
        titles = "image", "truth", "prediction"
        preview.write_sheet(args.preview, titles, scores.examples, (width, height), classes)
    del about["crop_pct"]
    result = {
        "evaluation": "dense",
        "protocol": args.protocol,
        "miou": scores.miou,
        "pixel_accuracy": scores.pixel_accuracy,
        "class_iou": scores.class_iou,
        "classes": len(classes),
        "train_samples": len(train) - bank.corrupt,
        "val_samples": len(val) - scores.corrupt,
        "corrupt": bank.corrupt + scores.corrupt,
        "cells": len(bank.features),
        "sampled": bank.sampled,
        **about,
    }
    return json.dumps(result) if args.json else _describe(result)


def _describe(result: dict[str, Any]) -> str:
    text = (
        TITLES[result["protocol"]] + ": mIoU {miou:.2f}%, pixel accuracy {pixel_accuracy:.2f}%\n"
        "{arch} at {cropsize} px; {train_samples:,} training and {val_samples:,} validation images"
        + "; a sample of {cells:,} training cells" * result["sampled"]
        + "; corrupt samples left out: {corrupt:,}" * bool(result["corrupt"])
    )
    rows = [
        f"{'-' if iou is None else f'{iou:.2f}':>8}  {name}"
        for name, iou in result["class_iou"].items()
    ]
    return "\n".join([text.format(**result), f"{'IoU':>8}  class", *rows])
