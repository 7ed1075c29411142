"""`outrigger.evaluate` and `outrigger.embed`."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from pydantic import BeforeValidator, ByteSize, Field

from outrigger.api import frozen_models
from outrigger.api.arguments import AnyPath, Count, Name, Workers, checked
from outrigger.api.frozen_models import Encoding
from outrigger.api.models import ModelOptions
from outrigger.api.ranks import on_ranks
from outrigger.settings.device_flag import device_name
from outrigger_data.errors import UserError
from outrigger_data.limits import LARGEST_BATCH, MOST_EPOCHS

Kind = Literal["knn", "linear", "dense"]
PROTOCOLS = {"knn": (), "linear": ("grid", "seed"), "dense": ("knn", "linear")}

Data = Name | Annotated[Sequence[Name], Field(min_length=1)]
LearningRate = Annotated[float, Field(gt=0, le=1e6)]


class EncodingOptions(ModelOptions, total=False):
    """The flags that `outrigger eval` and `outrigger embed` share."""

    crop_pct: Annotated[float, Field(gt=0, le=1)]
    batch_size: Annotated[int, Field(ge=1, le=LARGEST_BATCH)]
    workers: Workers | None
    ranks: Count | None
    device: Annotated[Literal["auto", "cuda", "cpu"], BeforeValidator(device_name)]
    precision: Literal["fp32", "bf16", "fp16", "auto"]
    image_key: str | None
    cache_dir: AnyPath | None
    cache_size: int | ByteSize | None


@checked
def evaluate(
    model: Name,
    train_data: Data,
    val_data: Data,
    *,
    kind: Kind = "knn",
    protocol: str | None = None,
    epochs: Annotated[int, Field(ge=1, le=MOST_EPOCHS)] | None = None,
    lr: LearningRate | Sequence[LearningRate] | None = None,
    preview: AnyPath | None = None,
    **options: Unpack[EncodingOptions],
) -> dict[str, Any]:
    """Do as `outrigger eval KIND`, and return what its `--json` prints."""
    rates = [] if lr is None else list(lr) if isinstance(lr, Sequence) else [lr]
    if protocol not in (None, *PROTOCOLS[kind]):
        raise UserError(
            f"{protocol!r} is no protocol of {kind}, which has {PROTOCOLS[kind] or 'none'}"
        )
    if (kind != "linear" and (epochs or rates)) or (kind != "dense" and preview):
        raise UserError("epochs and lr belong to kind='linear', and preview to kind='dense'")
    if protocol == "seed" and len(rates) > 1:
        raise UserError(f"--protocol seed takes one --lr, not {len(rates)}; run it once for each")
    protocol = protocol or next(iter(PROTOCOLS[kind]), None)
    data = _listed(train_data), _listed(val_data)
    if kind == "dense":
        encoding = Encoding(str(model), {"batch_size": 32, **options, "crop_pct": 1.0})
        return _on_ranks(
            partial(
                frozen_models.segment, encoding, *data, protocol, Path(preview) if preview else None
            ),
            options,
        )
    work = partial(
        frozen_models.classify, Encoding(str(model), {**options}), *data, protocol, epochs, rates
    )
    return _on_ranks(work, options)


@checked
def embed(
    model: Name,
    data: Data,
    output: AnyPath | None = None,
    *,
    overwrite: bool = False,
    **options: Unpack[EncodingOptions],
) -> dict[str, Any]:
    """Do as `outrigger embed`, and return its arrays by name. `output` keeps the file."""
    import numpy as np

    with tempfile.TemporaryDirectory(prefix="outrigger-") as scratch:
        file = Path(output or f"{scratch}/features.npz")
        write_embeddings(str(model), _listed(data), file, overwrite, options)
        with np.load(file) as stored:
            about = json.loads(str(stored["about"]))
            return {name: stored[name] for name in stored.files if name != "version"} | {
                "about": about
            }


def write_embeddings(
    model: str, data: list[str], file: Path, overwrite: bool, options: EncodingOptions
) -> dict[str, int]:
    """For features that may not fit in memory. Returns `samples`, `width` and `corrupt`."""
    work = partial(frozen_models.embed, Encoding(model, {**options}), data, file, overwrite)
    return _on_ranks(work, options)


def _on_ranks(work: Any, options: EncodingOptions) -> Any:
    guarded = partial(frozen_models.naming_the_batch_size, work)
    return on_ranks(guarded, options.get("ranks"), options.get("device", "auto"))


def _listed(data: Any) -> list[str]:
    return [data] if isinstance(data, str) else list(data)
