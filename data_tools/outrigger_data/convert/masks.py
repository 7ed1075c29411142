"""Photos with segmentation masks to SemCL's pairs: a region on black, and all but that region.

A first pass measures every mask. The second cuts the pairs in shuffled order, so the pairs of one
photo are spread over the whole set with nothing kept on disk in between.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Unpack

import numpy as np
from PIL import Image

from outrigger_data.convert.image_files import (
    Preparation,
    Probe,
    encode,
    for_shard,
    open_picture,
    shrunk,
    shrunk_size,
)
from outrigger_data.convert.mask_survey import Contents, MaskSource, Survey, read_mask, survey
from outrigger_data.convert.mask_values import Mask, background_of, nodata_of, usual_void
from outrigger_data.convert.pipeline import Conversion, Inputs, Options, Summary
from outrigger_data.convert.segmentation_layouts import Layout
from outrigger_data.errors import UserError, some
from outrigger_data.escaping import printable
from outrigger_data.images import decoding
from outrigger_data.images.label_maps import format_value
from outrigger_data.images.measurements import masked
from outrigger_data.images.source_images import Measured
from outrigger_data.images.stored_masks import encode_region
from outrigger_data.progress import Skip
from outrigger_data.shards.writer import Sample

MIN_AREA = 0.01
CLASSES_LISTED = 200
_WEBP_MAX_SIDE = 16383


@dataclass(frozen=True, slots=True)
class _Region:
    mask: Mask
    values: tuple[int, ...]
    turn_mask: bool


def shard_masks(
    source: MaskSource,
    out: Path,
    *,
    min_area: float = MIN_AREA,
    compact: bool = False,
    **options: Unpack[Options],
) -> Summary:
    """Make a pair of each region that covers more than `min_area` of its photo, but not all."""
    job = Conversion(out, **options)
    found = survey(source, job, instances=True)
    masks, names = found.masks, found.known_names
    regions, counts = [], Counter[tuple[int, str | None]]()
    for mask, ignored in zip(masks, _ignored_values(found, source.ignore, job), strict=True):
        for values in _large_regions(mask, found.layout, ignored, min_area, job):
            regions.append(_Region(mask, values, found.turns_with_photo(mask)))
            counts[values[0], mask.name_of(values[0], names)] += 1
    if not regions:
        seen = ", ".join(map(format_value, sorted({v for m in masks for v in m.pixels})[:12]))
        raise UserError(
            f"no region in {found.root} covers more than {min_area * 100:g}% of its photo and less "
            f"than all (mask values: {seen}); check --layout, --ignore and --min-area"
        )
    if barren := len({mask.photo for mask in masks} - {region.mask.photo for region in regions}):
        job.notes.append(f"photos with no region that makes a pair: {barren:,}")
    listed = [
        f"{format_value(value)}{f' ({name})' if name else ''}: {counts[value, name]:,}"
        for value, name in sorted(counts, key=lambda one: one[0])
    ]
    job.facts.append(("per class", some(listed, "; ", CLASSES_LISTED)))

    def item(number: int) -> tuple[_Region, Contents]:
        mask = regions[number].mask
        return regions[number], found.files.contents(mask.photo, mask.path)

    groups = found.files.groups(region.mask for region in regions)
    inputs = Inputs(item, len(regions), lambda one: Probe(one[1].photo), groups=groups)
    compact |= job.preparation(inputs).format is not None  # a measurement has no black to cut with
    kind = "compact-pairs" if compact else "pairs"
    return job.write(partial(_cut, compact), inputs, kind=kind)


def _ignored_values(
    found: Survey, ignore: Collection[int] | None, job: Conversion
) -> list[set[int]]:
    """Return, for each mask, the values that make no anchor."""
    masks, names = found.masks, found.names or {}
    ignored = [*nodata_of(masks, names), *(ignore or ())]
    if ignore is None and found.layout.regions is None:
        ignored += [background_of(masks), *usual_void(masks, names, also_ignored=" 0")]
    if taken := [v for v in dict.fromkeys(ignored) if any(mask.matching([v]) for mask in masks)]:
        job.facts.append(("no anchor", f"{', '.join(map(format_value, taken))}; see --ignore"))
    return [mask.matching(ignored) for mask in masks]


def _large_regions(
    mask: Mask, layout: Layout, ignored: set[int], min_area: float, job: Conversion
) -> Iterator[tuple[int, ...]]:
    total = sum(mask.pixels.values())
    for group in layout.regions or [(value,) for value in mask.pixels]:
        values = tuple(value for value in group if value in mask.pixels and value not in ignored)
        area = sum(mask.pixels[value] for value in values)
        if area == total:
            detail = f"value {format_value(values[0])} leaves nothing for the non-anchor"
            job.skip(Skip(mask.path, "region covers the whole image", detail))
        elif area / total > min_area:
            yield values


def _cut(compact: bool, preparation: Preparation, item: tuple[_Region, Contents]) -> Sample:
    region, contents = item
    mask = region.mask
    photo = open_picture(contents.photo, mask.photo, preparation)
    values, own_turn = read_mask(contents.masks[0], mask)
    inside = Image.fromarray(np.logical_or.reduce([values == value for value in region.values]))
    inside = decoding.turn(inside, photo.turn if region.turn_mask else own_turn)
    name = f"{mask.photo} ({PurePosixPath(mask.path).name} = {format_value(region.values[0])})"

    # Shrinking comes before the cut, which would otherwise blur into the black.
    size = shrunk_size(inside.size, preparation.resize)
    inside = inside.resize(size, Image.Resampling.NEAREST)
    if compact:
        data, extension, remarks = for_shard(photo, preparation, name)
        stored = data, encode_region(inside)
        return Sample(stored, (extension, "png"), None, printable(name), remarks)
    if isinstance(photo, Measured):  # one among photos, whose black is nodata
        small = shrunk(photo, preparation)
        assert isinstance(small, Measured)
        kept = np.broadcast_to(np.asarray(inside)[..., None], small.image.values.shape)
        cuts = (masked(small.image, valid) for valid in (kept, ~kept))
        anchor, rest = (
            for_shard(replace(small, image=cut, data=None), preparation, name) for cut in cuts
        )
        extensions = anchor.extension, rest.extension
        return Sample((anchor.data, rest.data), extensions, None, printable(name), rest.remarks)
    image = photo.image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    black = Image.new("RGB", size)
    sides = Image.composite(image, black, inside), Image.composite(black, image, inside)

    # Lossless, because JPEG rings: it would leak each side into the other's black.
    extension = "webp" if max(size) <= _WEBP_MAX_SIDE else "png"
    encoded = tuple(encode(side, extension) for side in sides)
    return Sample(encoded, (extension, extension), None, printable(name), photo.remarks)
