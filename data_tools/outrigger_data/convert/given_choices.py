"""What the flags say of the pixels, or take from other shards, a model or embeddings."""

from dataclasses import replace
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.images.measurements import Scale
from outrigger_data.images.pixel_format import PixelChoices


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
    taken = _stored_in(range_from) if range_from else PixelChoices(range=range and (range,))
    given = {"bands": bands, "rgb": rgb, "scale": scale, "nodata": nodata}
    return replace(taken, **{name: value for name, value in given.items() if value is not None})


def _stored_in(path: Path) -> PixelChoices:
    raise NotImplementedError
