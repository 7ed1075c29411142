"""`outrigger.load` and `outrigger.export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Unpack

from pydantic import Field
from typing_extensions import TypedDict

from outrigger.api.arguments import AnyPath, Name, checked
from outrigger.checkpoint.best import best_checkpoint
from outrigger.settings.value_types import Deviation, Mean
from outrigger_data.limits import LARGEST_CROP

if TYPE_CHECKING:
    from torch.nn import Module

    from outrigger.models.encoders import Encoder
else:
    Module = object  # pydantic reads the annotations, and torch is imported only when it is needed

Format = Literal["timm", "torchvision", "transformers", "onnx"]


class ModelOptions(TypedDict, total=False):
    """What a model's own files may not say, or what to change about it."""

    best: bool
    teacher: bool | None
    arch: str | None
    output_stride: Literal[8, 16, 32] | None
    cropsize: Annotated[int, Field(ge=1, le=LARGEST_CROP)] | None
    mean: Mean | None
    std: Deviation | None


@checked
def load(model: Name, **options: Unpack[ModelOptions]) -> Module:
    """Return the encoder in eval mode: from normalised `(batch, 3, H, W)` to pooled features.

    Its `pretrained_cfg` has the `mean`, `std` and `input_size`, as in timm.
    """
    from outrigger.export.writer import input_config

    encoder = load_encoder(str(model), options, any_size=True)
    known = vars(encoder.module).get("pretrained_cfg", {})
    vars(encoder.module)["pretrained_cfg"] = known | input_config(encoder.spec)
    return encoder.module


@checked
def export(
    model: Name,
    out: AnyPath,
    *,
    format: Format | None = None,
    feature_maps: bool = False,
    overwrite: bool = False,
    **options: Unpack[ModelOptions],
) -> Path:
    """Do as `outrigger export`, and return `out`. Without `format`, its suffix chooses."""
    from outrigger.export.writer import export as write

    source = best_checkpoint(str(model)) if options.pop("best", False) else str(model)
    how = {"format": format, "feature_maps": feature_maps, "overwrite": overwrite}
    return write(source, Path(out), **how, **options)  # type: ignore[arg-type, misc]


def load_encoder(model: str, options: ModelOptions, any_size: bool = False) -> "Encoder":
    from outrigger.models.pretrained.loading import load_model

    return load_model(
        best_checkpoint(model) if options.get("best") else model,
        arch=options.get("arch"),
        output_stride=options.get("output_stride"),
        cropsize=options.get("cropsize"),
        teacher=options.get("teacher"),
        mean=options.get("mean"),
        std=options.get("std"),
        any_size=any_size,
    )
