"""What the flags say of the pixels, or take from other shards, a model or embeddings."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Scale
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.scaling import Scaling
from outrigger_data.json_files import parse_json
from outrigger_data.shards.index import INDEX

MODEL_FILES = ("checkpoint.json", "config.json")
"""Of a checkpoint, and of an export."""


def given_choices(
    bands: tuple[int, ...] | None,
    rgb: tuple[int, int, int] | None,
    scale: Scale | None,
    range: tuple[float, float] | None,
    range_from: Path | None,
    nodata: float | None,
) -> PixelChoices:
    if range and range_from:
        raise UserError("--range contradicts --range-from; give one of them")
    if range and scale == "image":
        raise UserError("--range is one range for all images; leave out it or --scale image")
    if range and not range[0] < range[1]:
        raise UserError(f"--range {range[0]:g} {range[1]:g} should be two numbers, the lower first")
    taken = _stored_in(range_from, bands) if range_from else PixelChoices(range=range and (range,))
    if range_from and scale and scale != taken.scale:
        raise UserError(f"--scale {scale} contradicts --range-from; give one of them")
    given: dict[str, Any] = {"bands": bands, "rgb": rgb, "scale": scale, "nodata": nodata}
    return replace(taken, **{name: value for name, value in given.items() if value is not None})


def _stored_in(path: Path, bands: tuple[int, ...] | None) -> PixelChoices:
    """With `bands`, take the ranges of those alone."""
    try:
        stored = _description(path)
        if not stored.get("pixels") and stored.get("scaling"):
            scaling = Scaling.from_dict(stored["scaling"])
            return PixelChoices(scaling.bands, None, "set", scaling.range, scaling.nodata)
        format = PixelFormat.from_dict(stored["pixels"]) if stored.get("pixels") else None
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"--range-from {path} is damaged, or is none of Outrigger's shards, runs, exports and "
            f"embeddings: {error!r}"
        ) from error
    if format is None:
        raise UserError(
            f"--range-from {path} records no range, as its images had 8 bits or were sharded "
            "by a release that scaled each by itself; leave the flag out, or shard those again"
        )
    if bands and not set(bands) <= set(format.bands):
        raise UserError(f"--range-from {path} has {format.describe_bands()}; name those in --bands")
    format = format.keeping(bands) if bands else format
    has_all = format.bands == tuple(range(1, format.measured + 1))
    rgb = None if bands and len(bands) == 3 else format.rgb
    return PixelChoices(
        None if has_all else format.bands,
        rgb,
        format.scale,
        format.range,
        format.nodata,
        format.measured,
    )


def _description(path: Path) -> dict[str, Any]:
    """Return the JSON object that holds `pixels`, or an earlier release's `scaling`."""
    if path.is_file() and path.suffix == ".npz":
        with np.load(path) as archive:
            return parse_json(str(archive["about"]), path)
    folder = path.parent if path.is_file() else path
    if (file := folder / INDEX).is_file():
        return parse_json(file.read_bytes(), file)
    steps = sorted(folder.glob("checkpoints/step-*/checkpoint.json"))  # all have the run's format
    for file in (*(folder / name for name in MODEL_FILES), *steps[-1:]):
        if file.is_file():
            stored = parse_json(file.read_bytes(), file)
            return stored.get("outrigger", stored)["encoder"]
    raise UserError(
        f"--range-from {path} is not a finished data set, a run with a checkpoint, an export or a "
        ".npz file of embeddings; name one of those"
    )
