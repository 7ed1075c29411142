"""Writing a source of single images, each whole or cut into tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from outrigger_data.convert.image_files import (
    BandFiles,
    Content,
    Preparation,
    Probe,
    for_shard,
    is_on_disk,
    open_file,
    open_picture,
    skip_if_unreadable,
)
from outrigger_data.convert.pipeline import Conversion, Inputs, Summary
from outrigger_data.convert.pixel_sampling import scene_range
from outrigger_data.convert.tiling import Tiling, read_tiles, tile_name
from outrigger_data.escaping import printable
from outrigger_data.images.measurements import Ranges
from outrigger_data.images.rasters import Box, is_tiff
from outrigger_data.images.source_images import Picture, SourceImage, open_source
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
    whole: Ranges | None = None
    """With `boxes`, the scene's own range, if the set has none."""


def write_images(
    job: Conversion,
    entry: Callable[[int], Entry],
    labels: Sequence[int],
    classes: Sequence[str],
    tiling: Tiling | None,
    groups: Sequence[int] | None = None,
) -> Summary:
    """`labels` has a number for each entry: a place in `classes`, or `NO_LABEL`.

    Entries with one number in `groups`, such as a patient's, stay in one of the two sets.
    """

    def labelled(number: int) -> Entry:
        return replace(entry(number), label=int(labels[number]))

    is_scene = tiling is not None
    inputs = Inputs(labelled, len(labels), lambda one: Probe(one.content, is_scene), labels, groups)
    if tiling is None:
        return job.write(_read, inputs, classes=classes)

    numbered = ((number, entry(number)) for number in range(len(labels)))
    plan = partial(_plan, tiling, job.preparation(inputs))
    pieces = [
        one for own in job.map(plan, numbered, len(labels), "measuring scenes") for one in own
    ]

    def piece(place: int) -> Entry:
        number, boxes, whole = pieces[place]
        return replace(labelled(number), boxes=boxes, whole=whole)

    scenes = [groups[number] if groups else number for number, *_ in pieces]
    inputs = Inputs(piece, len(pieces), inputs.probe, groups=scenes)
    return job.write_tiles(partial(_cut, tiling), inputs, classes=classes)


def _read(preparation: Preparation, entry: Entry) -> Sample:
    picture = open_picture(entry.content, entry.where or entry.source, preparation)
    return _sample(picture, preparation, entry.label, entry.source)


def _sample(picture: Picture, preparation: Preparation, label: int, source: str) -> Sample:
    data, extension, remarks = for_shard(picture, preparation, source)
    known = None if label == NO_LABEL else label
    return Sample((data,), (extension,), known, printable(source), remarks)


def _plan(
    tiling: Tiling, preparation: Preparation, numbered: tuple[int, Entry]
) -> list[tuple[int, list[Box] | None, Ranges | None]]:
    """A TIFF or band files on disk are read in parts, and so are shared among the workers."""
    number, entry = numbered
    if is_on_disk(entry.content):
        with skip_if_unreadable(entry.where or entry.source), open_file(entry.content) as stream:
            if is_tiff(stream) or isinstance(entry.content, BandFiles):
                source = open_source(stream, preparation.reading, LARGEST_WHOLE_SCENE)
                whole = _own_range(source, preparation)
                return [(number, boxes, whole) for boxes in tiling.pieces(source.raster)]
    return [(number, None, None)]


def _own_range(source: SourceImage, preparation: Preparation) -> Ranges | None:
    return None if preparation.has_range else scene_range(source, preparation.nodata)


def _cut(tiling: Tiling, preparation: Preparation, entry: Entry) -> tuple[list[Sample], int]:
    samples, empty = [], 0
    with skip_if_unreadable(entry.where or entry.source), open_file(entry.content) as stream:
        source = open_source(stream, preparation.reading, LARGEST_WHOLE_SCENE)
        whole = entry.whole if entry.boxes else _own_range(source, preparation)
        for boxes in [entry.boxes] if entry.boxes else tiling.pieces(source.raster):
            for box, tile in zip(boxes, read_tiles(source, boxes, whole), strict=True):
                if tiling.leaves_out(tile, preparation):
                    empty += 1
                else:
                    name = tile_name(entry.source, box)
                    samples.append(_sample(tile, preparation, entry.label, name))
    return samples, empty
