"""`outrigger.evaluate` and `outrigger.embed`, and the options of their commands."""

import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from outrigger.api import frozen_models
from outrigger.api.frozen_models import EXAMPLES
from outrigger.api.models import ModelOptions
from outrigger.api.python_functions import takes
from outrigger.api.ranks import on_ranks
from outrigger.settings.command_options import DeviceOption, JsonOption, RanksOption
from outrigger.settings.data import AccessSettings
from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import (
    AnyPath,
    Count,
    LowerCase,
    Names,
    OneOrMore,
    Workers,
    up_to,
)
from outrigger_data.limits import LARGEST_BATCH, MOST_EPOCHS

if TYPE_CHECKING:
    LearningRates = float | Sequence[float]
else:
    LearningRates = Annotated[list[Annotated[float, Field(gt=0, le=1e6)]], OneOrMore]
BatchSize = Annotated[Count, up_to(LARGEST_BATCH)]
InferencePrecision = Annotated[Literal["fp32", "bf16", "fp16", "auto"], LowerCase]
_BATCH = "images that a rank encodes at once"


class Encoding(PixelSettings, AccessSettings, DeviceOption, RanksOption, ModelOptions):
    """How a frozen encoder is run over data sets."""

    batch_size: BatchSize = setting(_BATCH, 256, also=("-b",))
    workers: Workers | None = setting(
        "data loader processes for each rank (default: its cores, up to 16; 1 without a GPU)",
        None,
        also=("-j",),
    )
    precision: InferencePrecision = setting(
        "of the encoder; auto is bf16 on a GPU that has it, fp16 on another, and fp32 on a CPU",
        "fp32",
    )


class CentreCrops(SettingsGroup):
    crop_pct: float = setting(
        "the centre crop's share of the short side", 0.875, gt=0, le=1, metavar="SHARE"
    )


class Evaluation(JsonOption, Encoding):
    train_data: Names = Field(description="labelled shards to learn from", kw_only=False)
    val_data: Names = Field(description="labelled shards to score", kw_only=False)


class Knn(CentreCrops, Evaluation):
    """kNN classification: each validation image's 20 nearest training images vote.

    outrigger eval knn runs/a --train-data shards/train --val-data shards/val
    """


class Linear(CentreCrops, Evaluation):
    """Linear probe: train a linear classifier on the frozen encoder's features.

    outrigger eval linear runs/a --train-data shards/train --val-data shards/val
    """

    protocol: Literal["grid", "seed"] = setting(
        "grid: several learning rates on cached features, chosen on held-out training images. "
        "seed: SEED's, on random crops; --batch-size is then a step's batch over all ranks",
        "grid",
    )
    epochs: Annotated[Count, up_to(MOST_EPOCHS)] | None = setting(
        "the linear probe's epochs (default: 30; for seed, 100)", None, also=("-e",)
    )
    lr: LearningRates | None = setting(
        "the linear probe's learning rates, for a batch of 256 "
        "(default: nine from 0.0001 to 1; for seed, 30)",
        None,
        several="LR",
    )

    @model_validator(mode="after")
    def _seed_has_one_learning_rate(self) -> Self:
        if self.protocol == "seed" and isinstance(self.lr, list) and len(self.lr) > 1:
            raise ValueError(
                f"--protocol seed takes one --lr, not {len(self.lr)}; run it once for each"
            )
        return self


class Dense(Evaluation):
    """Semantic segmentation from frozen patch features, scored by mIoU.

    outrigger eval dense runs/a --train-data shards/voc --val-data shards/voc-val
    """

    batch_size: BatchSize = setting(_BATCH, 32, also=("-b",))
    protocol: Literal["knn", "linear"] = setting(
        "knn: the 30 nearest training patches vote. linear: a linear probe", "knn"
    )
    preview: AnyPath | None = setting(
        f"draw {EXAMPLES} validation images beside their masks and predictions",
        None,
        metavar="FILE.png",
    )


class AnyEvaluation(Knn, Linear, Dense):
    """Score a frozen encoder on labelled shards.

    outrigger eval knn runs/a --train-data shards/train --val-data shards/val
    """

    kind: str = setting("'knn', 'linear' or 'dense'; each takes its command's options", "knn")
    batch_size: BatchSize = setting(f"{_BATCH}; for dense, 32 by default", 256)
    protocol: str | None = setting(  # type: ignore[assignment]
        "for linear, 'grid' (the default) or 'seed'; for dense, 'knn' (the default) or 'linear'",
        None,
    )


class EmbedOptions(CentreCrops, Encoding):
    data: Names = Field(description="shards, with or without labels", kw_only=False)
    output: AnyPath | None = Field(
        default=None, description="a .npz file to keep the arrays in", kw_only=False
    )
    overwrite: bool = setting("replace an existing file", False)


@takes(AnyEvaluation)
def evaluate(options: Evaluation) -> dict[str, Any]:
    """Score a frozen encoder, and return what `outrigger eval KIND --json` prints.

        outrigger.evaluate("runs/a", "shards/train", "shards/val")["top1"]

    `model` may be a module that `load` returned.
    """
    with options.on_disk() as stored:
        return score(stored)


@takes(EmbedOptions)
def embed(options: EmbedOptions) -> dict[str, Any]:
    """Return an encoder's features of a data set: the arrays of `outrigger embed`, by name.

        outrigger.embed("runs/a", "shards/val")["features"]

    `model` may be a module that `load` returned.
    """
    import numpy as np

    with options.on_disk() as stored, tempfile.TemporaryDirectory(prefix="outrigger-") as scratch:
        file = Path(options.output or f"{scratch}/features.npz")
        write_embeddings(stored, file)
        with np.load(file) as archive:
            arrays = {name: archive[name] for name in archive.files if name != "version"}
    return arrays | {"about": json.loads(str(arrays["about"]))}


def score(options: Evaluation) -> dict[str, Any]:
    work = frozen_models.segment if isinstance(options, Dense) else frozen_models.classify
    return _on_ranks(partial(work, options), options)


def write_embeddings(options: EmbedOptions, file: Path) -> dict[str, int]:
    """For features that may not fit in memory. Returns `samples`, `width` and `corrupt`."""
    return _on_ranks(partial(frozen_models.embed, options, file), options)


def _on_ranks(work: Callable[[], Any], options: Encoding) -> Any:
    guarded = partial(frozen_models.naming_the_batch_size, work)
    return on_ranks(guarded, options.ranks, options.device)
