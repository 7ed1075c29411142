"""One rank's part in scoring a frozen encoder, or in writing its features."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrigger.api.models import load_encoder
from outrigger_data.errors import UserError, some
from outrigger_data.shards.shard_sets import warn_of_mismatches
from outrigger_data.storage.access import Access
from outrigger_data.storage.redaction import without_secrets

if TYPE_CHECKING:  # the process that starts the ranks needs no torch
    from outrigger.evaluation.frozen_encoder import FrozenEncoder

log = logging.getLogger(__name__)

EXAMPLES = 8


@dataclass(frozen=True)
class Encoding:
    model: str
    options: Any
    """Those of `EncodingOptions` that were given."""

    @property
    def batch_size(self) -> int:
        return self.options.get("batch_size", 256)

    @property
    def crop_pct(self) -> float:
        return self.options.get("crop_pct", 0.875)

    @property
    def access(self) -> Access:
        return Access(*map(self.options.get, ("image_key", "cache_dir", "cache_size")))

    def load(self, batch_size: int, dense: bool = False) -> tuple["FrozenEncoder", dict[str, Any]]:
        """Return MODEL on this rank's device, and the facts that decide its features."""
        from outrigger.checkpoint.format import reading_together
        from outrigger.evaluation.frozen_encoder import FrozenEncoder
        from outrigger.models.network import Network
        from outrigger.runtime.distributed import collectives
        from outrigger.runtime.launch import job
        from outrigger.runtime.layers.mixed_precision import (
            DTYPES,
            inference_precision,
            prepare_for_inference,
        )

        with reading_together(collectives.all_gather_objects):
            encoder = load_encoder(self.model, self.options)
        network = Network(encoder).eval().requires_grad_(False)
        if dense:
            network.backbone.map_width(encoder.spec)
        precision = inference_precision(self.options.get("precision", "fp32"), collectives.device())
        prepare_for_inference(network, DTYPES[precision])
        if (workers := self.options.get("workers")) is None:
            workers = job.default_workers()
        about = {
            "model": without_secrets(self.model),
            "arch": encoder.spec.arch,
            "teacher": encoder.is_teacher,
            "output_stride": encoder.spec.output_stride,
            "cropsize": encoder.spec.cropsize,
            "mean": list(encoder.spec.mean),
            "std": list(encoder.spec.std),
            **({"best": True} if self.options.get("best") else {}),
            "crop_pct": self.crop_pct,
            "precision": precision,
        }
        return FrozenEncoder(network, self.crop_pct, batch_size, workers), about


def naming_the_batch_size(work: Callable[[], Any]) -> Any:
    """The job's own advice on memory is about training."""
    from outrigger.runtime.distributed import collectives
    from outrigger.runtime.launch import diagnosis

    try:
        return work()
    except Exception as error:
        if memory := diagnosis.exhausted_memory(error):
            who = collectives.name(collectives.rank())
            raise UserError(
                f"{who} ran out of {memory} memory; use a smaller --batch-size"
            ) from error
        raise


def classify(
    encoding: Encoding,
    train_data: list[str],
    val_data: list[str],
    protocol: str | None,
    epochs: int | None,
    rates: list[float],
) -> dict[str, Any]:
    """By a linear probe's `protocol`, or without one by kNN."""
    from outrigger.evaluation import augmented_probe, knn, linear_probe
    from outrigger.evaluation.frozen_encoder import open_data
    from outrigger.evaluation.labels import match_classes, warn_of_overlap
    from outrigger.runtime.distributed import collectives

    train = open_data(train_data, encoding.access, encoding.batch_size, shuffled=protocol == "seed")
    val = open_data(val_data, encoding.access, encoding.batch_size)
    classes = match_classes(train, val)
    warn_of_overlap(train, val)
    sharers = collectives.world_size() if protocol == "seed" else 1
    encoder, about = encoding.load(math.ceil(encoding.batch_size / sharers))
    queries = encoder.embed(val)

    details: dict[str, Any] = {}
    if protocol == "seed":
        lr, epochs = (
            rates[0] if rates else augmented_probe.RATE,
            epochs or augmented_probe.EPOCHS,
        )
        accuracy, corrupt = augmented_probe.seed_probe(
            encoder, train, queries, lr, epochs, encoding.batch_size
        )
        details = {
            "protocol": protocol,
            "epochs": epochs,
            "lr": lr,
            "batch_size": encoding.batch_size,
        }
    else:
        bank = encoder.embed(train)
        corrupt = bank.corrupt
        if protocol == "grid":
            epochs = epochs or linear_probe.EPOCHS
            grid = linear_probe.grid_probe(bank, queries, rates, epochs)
            accuracy = grid.accuracy
            trials = [{"lr": lr, "held_out_top1": top1} for lr, top1 in grid.held_out_top1.items()]
            details = {"protocol": protocol, "epochs": epochs, "lr": grid.lr, "grid": trials}
        else:
            accuracy = knn.knn_accuracy(bank, queries, len(classes))

    return {
        "evaluation": "linear" if protocol else "knn",
        "top1": accuracy.top1,
        "top5": accuracy.top5,
        "classes": len(classes),
        "train_samples": len(train) - corrupt,
        "val_samples": accuracy.samples,
        "corrupt": corrupt + queries.corrupt,
        **about,
        **details,
    }


def segment(
    encoding: Encoding,
    train_data: list[str],
    val_data: list[str],
    protocol: str | None,
    sheet: Path | None,
) -> dict[str, Any]:
    from outrigger.data import preview
    from outrigger.evaluation import dense
    from outrigger.evaluation.frozen_encoder import open_data
    from outrigger.evaluation.labels import match_mask_classes, warn_of_overlap
    from outrigger.evaluation.patch_features import PatchEncoder
    from outrigger.runtime.distributed import collectives

    if sheet:
        preview.check_file(sheet)
    train = open_data(train_data, encoding.access, encoding.batch_size)
    val = open_data(val_data, encoding.access, encoding.batch_size)
    classes = match_mask_classes(train, val)
    warn_of_overlap(train, val)
    warn_of_mismatches([*train.sets, *val.sets])
    frozen, about = encoding.load(encoding.batch_size, dense=True)
    encoder = PatchEncoder(frozen.network, classes, frozen.batch_size, frozen.workers)
    bank = encoder.bank(train, range(len(train)))
    classify = (dense.linear_probe if protocol == "linear" else dense.nearest_neighbours)(bank)
    scores = dense.score(encoder, classify, val, range(len(val)), EXAMPLES if sheet else 0)

    in_bank = zip(classes, bank.shares.any(dim=0).tolist(), strict=True)
    if lost := [name for name, seen in in_bank if not seen and scores.class_iou[name] is not None]:
        log.warning("no training cell has these classes, so they score 0: %s", some(lost))
    if sheet and scores.examples and collectives.rank() == 0:
        width, height = (max(row[0].size[axis] for row in scores.examples) for axis in (0, 1))
        titles = "image", "truth", "prediction"
        preview.write_sheet(sheet, titles, scores.examples, (width, height), classes)
    del about["crop_pct"]
    return {
        "evaluation": "dense",
        "protocol": protocol,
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


def embed(encoding: Encoding, sources: list[str], file: Path, overwrite: bool) -> dict[str, int]:
    from outrigger.evaluation.embeddings import check_output, write_embeddings
    from outrigger.evaluation.frozen_encoder import open_data
    from outrigger.evaluation.labels import check_single_images

    check_output(file, overwrite)
    data = open_data(sources, encoding.access, encoding.batch_size)
    check_single_images(data, "--data")
    encoder, about = encoding.load(encoding.batch_size)
    about["data"] = [without_secrets(source) for source in sources]
    features = write_embeddings(encoder, data, file, overwrite, about)
    samples, width = len(data) - features.corrupt, features.values.shape[1]
    return {"samples": samples, "width": width, "corrupt": features.corrupt}
