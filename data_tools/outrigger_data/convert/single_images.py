"""Writing a source of single images, each whole or cut into tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from outrigger_data.convert.image_files import (
    Content,
    Preparation,
    for_shard,
    open_file,
    open_photo,
    skip_if_unreadable,
)
from outrigger_data.convert.pipeline import Conversion, Inputs, Summary
from outrigger_data.convert.range_survey import Probe
from outrigger_data.convert.tiling import Tiling, bounds, tile_name
from outrigger_data.escaping import printable
from outrigger_data.images.photos import Photo, any_raster
from outrigger_data.images.rasters import Box, is_tiff
from outrigger_data.images.scaling import Scaling
from outrigger_data.limits import LARGEST_WHOLE_SCENE
from outrigger_data.shards.index import NO_LABEL
from outrigger_data.shards.writer import Sample


@dataclass(frozen=True, slots=True)
class Entry:
    content: Content
    source: str
    """What the sample's `json` calls it."""
    where: str | None = None
    """What a message calls it, if not that."""
    label: int = NO_LABEL
    boxes: list[Box] | None = None
    """The tiles of one piece of it; None for all."""


def write_images(
    job: Conversion,
    entry: Callable[[int], Entry],
    labels: Sequence[int],
    classes: Sequence[str],
    tiling: Tiling | None,
) -> Summary:
    """`labels` has a number for each entry: a place in `classes`, or `NO_LABEL`."""

    def labelled(number: int) -> Entry:
        return replace(entry(number), label=int(labels[number]))

    if tiling is None:
        inputs = Inputs(labelled, len(labels), lambda one: Probe(one.content), labels)
        return job.write(_read, inputs, classes=classes)

    numbered = ((number, entry(number)) for number in range(len(labels)))
    plans = job.map(partial(_plan, tiling, job.scaling), numbered, len(labels), "measuring scenes")
    pieces = [piece for plan in plans for piece in plan]
    inputs = Inputs(
        lambda n: replace(labelled(pieces[n][0]), boxes=pieces[n][1]),
        len(pieces),
        lambda one: Probe(one.content, bounds(one.boxes) if one.boxes else None, is_scene=True),
        groups=[number for number, _ in pieces],
    )
    return job.write_tiles(partial(_cut, tiling), inputs, classes=classes)


def _read(preparation: Preparation, entry: Entry) -> Sample:
    photo = open_photo(entry.content, entry.where or entry.source, preparation.scaling)
    return _sample(photo, preparation, entry.label, entry.source)


def _sample(photo: Photo, preparation: Preparation, label: int, source: str) -> Sample:
    data, extension = for_shard(photo, preparation.resize)
    known = None if label == NO_LABEL else label
    return Sample((data,), (extension,), known, printable(source), photo.remarks)


def _plan(
    tiling: Tiling, scaling: Scaling, numbered: tuple[int, Entry]
) -> list[tuple[int, list[Box] | None]]:
    """Only a TIFF on disk can be read in parts, and so be shared among the workers."""
    number, entry = numbered
    if isinstance(entry.content, Path):
        with skip_if_unreadable(entry.where or entry.source), open_file(entry.content) as stream:
            if is_tiff(stream):
                scaling.chosen(raster := any_raster(stream, scaling))
                return [(number, boxes) for boxes in tiling.pieces(raster)]
    return [(number, None)]


def _cut(tiling: Tiling, preparation: Preparation, entry: Entry) -> tuple[list[Sample], int]:
    samples, empty = [], 0
    with skip_if_unreadable(entry.where or entry.source), open_file(entry.content) as stream:
        raster = any_raster(stream, preparation.scaling, LARGEST_WHOLE_SCENE)
        for boxes in [entry.boxes] if entry.boxes else tiling.pieces(raster):
            for box, tile in zip(
                boxes, tiling.cut(raster, boxes, preparation.scaling), strict=True
            ):
                if tile is None:
                    empty += 1
                else:
                    name = tile_name(entry.source, box)
                    samples.append(_sample(tile, preparation, entry.label, name))
    return samples, empty
