"""What a sample of a segmentation set says of its scale, and of the flips that keep it true."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median_low
from tarfile import TarError
from typing import Any

import numpy as np

from outrigger.data.class_numbers import ClassNumbers
from outrigger.data.dataset import Dataset
from outrigger.data.decoding import has_levels
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.shards.shard_sets import ShardSet, open_tar, union
from outrigger_data.shards.tar_members import read_json_field, walk

MASKS, TILES, COARSE_SIDE = 128, 16, 128

LARGEST_PHOTO = 8192
SCENE_FACTOR = 1.5
"""Where pixels have a fixed scale, a scene is so much longer than any training image."""

SIDED_LEAD, SIDED_EVIDENCE = 0.6, 12
"""A class lies on one side of another if its lead is this share of their masks, and 3.5 sigma."""

_TILE = re.compile(r"#xywh=\d+,\d+,(\d+),(\d+)$")
_SIDE = re.compile(r"Left|Right|(?i:(?<![a-z])(left|right)|^[lr][_ -]|[_ -][lr]$)")

Centres = dict[int, np.ndarray]
"""The row and column of the centroid of each class in a mask."""


def survey_segmentation(data: Dataset) -> dict[str, Any]:
    """Return defaults for the settings of segmentation. A collective."""
    return data.on_one_rank(lambda: _survey(data), "surveying masks")


def _survey(data: Dataset) -> dict[str, Any]:
    whole = union(data.sets)
    shapes, centres = [], []
    for mask in _masks(data, whole.classes):
        shapes.append(mask.shape)
        centres.append(_centres(mask))
    if not shapes:
        raise UserError(
            f"no mask of {data} could be read; `outrigger inspect DATA --verify` lists the damage"
        )
    measured = whole.pixels if has_levels(whole.pixels) else None
    return _windows(data, shapes, measured) | _flips(whole.classes, centres, measured)


def _windows(data: Dataset, shapes: list[Any], measured: PixelFormat | None) -> dict[str, Any]:
    """Tiles and instruments have a fixed scale, and equal squares were likely cut from scenes."""
    largest = int(SCENE_FACTOR * max(map(max, shapes)))
    if all(tiles := [_tile_shapes(one) for one in data.sets]):
        shapes, largest = [shape for own in tiles for shape in own], 0
    elif not measured and len({side for shape in shapes for side in shape}) > 1:
        largest = max(largest, LARGEST_PHOTO)
    return {"window": list(map(median_low, zip(*shapes, strict=True))), "largest_whole": largest}


def _flips(
    classes: list[str], centres: list[Centres], measured: PixelFormat | None
) -> dict[str, list[float]]:
    """Flip only where a mirrored mask is as true as the original, unlike a left kidney's."""
    has_up, has_sides = _sided(centres)
    # A rare organ would escape the sample, so what may be slices is never mirrored.
    may_be_slices = measured and (measured.measured == 1 or measured.scale == "image")
    is_in_doubt = may_be_slices or len(centres) < SIDED_EVIDENCE or any(map(_SIDE.search, classes))
    across = not (is_in_doubt or has_sides)
    down = across and measured and not has_up
    return {"hflip_p": [0.5 if across else 0.0], "vflip_p": [0.5 if down else 0.0]}


def _masks(data: Dataset, classes: list[str]) -> Iterator[np.ndarray]:
    """Yield some from all over the data, or from one shard where each is a whole download."""
    span = len(data) if data.can_jump else data.shard_sizes[0]
    positions = np.unique(np.linspace(0, span - 1, MASKS).astype(int)).tolist()
    data.fetch(positions)
    numbers = ClassNumbers(data, classes)
    for position in positions:
        with suppress(UnreadableImage):  # the loader names it
            yield numbers.mask(position, data.read_mask(position))


def _centres(mask: np.ndarray) -> Centres:
    step = -(-max(mask.shape) // COARSE_SIDE)
    coarse = mask[::step, ::step]
    return {int(n): np.argwhere(coarse == n).mean(axis=0) for n in np.unique(coarse[coarse >= 0])}


def _sided(centres: list[Centres]) -> tuple[bool, bool]:
    """Return whether some class keeps lying above another, and whether one does beside another."""
    places = {n: place for place, n in enumerate({n for own in centres for n in own})}
    tallies = np.zeros((len(places), len(places), 3), np.int16)
    for own in filter(None, centres):
        at, points = [places[n] for n in own], np.array(list(own.values()))
        signs = np.sign(points[:, None] - points).astype(np.int16)
        tallies[np.ix_(at, at)] += np.dstack([signs, np.ones_like(signs[..., 0])])
    leads, together = np.abs(tallies[..., :2]), tallies[..., 2:]
    is_sided = (leads >= SIDED_LEAD * together) & (leads**2 >= SIDED_EVIDENCE * together.clip(1))
    return bool(is_sided[..., 0].any()), bool(is_sided[..., 1].any())


def _tile_shapes(one: ShardSet) -> list[tuple[int, int]]:
    """Return those of its first samples, if `--tile` cut them. They precede any `--resize`."""
    shapes = []
    with suppress(TarError), open_tar(one.tars[0]) as tar:  # training reads past a damaged header
        fields = (member for member in walk(tar) if member.name.endswith(".json"))
        for member in islice(fields, TILES):
            about = read_json_field(member, tar)
            if isinstance(about, dict) and (match := _TILE.search(str(about.get("source")))):
                shapes.append((int(match[2]), int(match[1])))
    return shapes
