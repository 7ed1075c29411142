"""Photos with segmentation masks to shards that hold both, with the classes numbered from 0."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image

from outrigger_data.convert.image_files import (
    Preparation,
    Probe,
    for_shard,
    open_picture,
    shrunk_size,
)
from outrigger_data.convert.mask_survey import Contents, MaskSource, Survey, read_mask, survey
from outrigger_data.convert.mask_values import (
    VOID,
    Mask,
    indices_vary,
    is_black_and_white,
    nodata_of,
    usual_void,
)
from outrigger_data.convert.masks import CLASSES_LISTED
from outrigger_data.convert.pipeline import Conversion, Inputs, Options, Summary
from outrigger_data.convert.tiling import Tiling, cropped, tile_name, with_range
from outrigger_data.errors import UserError, some
from outrigger_data.escaping import printable
from outrigger_data.images import decoding
from outrigger_data.images.label_maps import COLOUR, channels, format_value, parse_value
from outrigger_data.images.robust_ranges import own_range
from outrigger_data.images.source_images import Measured, Picture
from outrigger_data.images.stored_masks import IGNORED, encode_classes
from outrigger_data.limits import MOST_MASK_CLASSES
from outrigger_data.shards.index import MaskValue
from outrigger_data.shards.writer import Sample


@dataclass(frozen=True, slots=True)
class _Scene:
    mask: Mask
    numbers: dict[int, int]
    """The class number of each of the mask's values."""
    turn_mask: bool


_Item = tuple[_Scene, Contents]


def shard_segmentation(
    source: MaskSource,
    out: Path,
    *,
    tiling: Tiling | None = None,
    paths_from: Path | None = None,
    **options: Unpack[Options],
) -> Summary:
    """A sample's `source` is its path from `paths_from`, or else from the layout's root."""
    job = Conversion(out, **options)
    found = survey(source, job, instances=False)
    if paths_from and found.root != paths_from:
        job.source_prefix = printable(f"{found.root.relative_to(paths_from).as_posix()}/")
        job.facts.append(("read", f"only {job.source_prefix}; see --split"))
    asked = _void(found) if source.ignore is None else source.ignore
    ignored = {*asked, *nodata_of(found.masks, found.names or {})}
    classes, named = _name_values(found, ignored, job)
    if not 2 <= len(classes) <= MOST_MASK_CLASSES:
        raise UserError(
            f"the masks have {len(classes):,} classes ({some(classes)}), and a score needs from 2 "
            f"to {MOST_MASK_CLASSES:,}; check --ignore, and name with --classes a value that "
            "the files wrongly call nodata"
        )
    job.mask_values = _mask_values(found, classes, named, ignored)
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    pixels, scenes = Counter[str | None](), []
    for mask, names in zip(found.masks, named, strict=True):
        own = {value: numbers.get(name, IGNORED) for value, name in names.items()}
        scenes.append(_Scene(mask, own, found.turns_with_photo(mask)))
        for value, name in names.items():
            pixels[name] += mask.pixels[value]
    total = pixels.total()
    shares = [f"{name}: {pixels[name] / total:.1%}" for name in classes]
    job.facts.append(("pixels", some(shares, "; ", CLASSES_LISTED)))
    void = sorted({value for names in named for value, name in names.items() if name is None})
    values = f" ({some([format_value(value) for value in void])}); see --ignore" * bool(void)
    job.facts.append(("ignored", f"{pixels[None] / total:.1%} of the pixels{values}"))

    def item(number: int) -> _Item:
        mask = scenes[number].mask
        return scenes[number], found.files.contents(mask.photo, mask.path)

    groups, is_scene = found.files.groups(found.masks), tiling is not None
    inputs = Inputs(item, len(scenes), lambda one: Probe(one[1].photo, is_scene), groups=groups)
    if tiling:
        cut = partial(_cut, len(classes), tiling)
        return job.write_tiles(cut, inputs, kind="segmentation", classes=classes)
    read = partial(_read, len(classes))
    return job.write(read, inputs, kind="segmentation", classes=classes)


def _void(found: Survey) -> Collection[int]:
    """Return what is ignored without `--ignore`. Unlike in pairs, the background is a class."""
    if found.layout.class_of:
        return (0,)
    if found.layout.regions is not None:
        return VOID
    return usual_void(found.masks, found.names or {}, also_ignored="")


def _go_by_colour(found: Survey) -> bool:
    return not found.layout.class_of and found.layout.regions is None and indices_vary(found.masks)


def _name_values(
    found: Survey, ignored: Collection[int], job: Conversion
) -> tuple[list[str], list[dict[int, str | None]]]:
    """Return the classes, and for each mask the class of each value, or None if it is ignored."""
    layout, names = found.layout, found.names or found.layout.names
    if by_colour := _go_by_colour(found):
        job.facts.append(("palettes", "differ in order, so classes go by colour"))

    def name(mask: Mask, value: int) -> str | None:
        own = layout.class_of(value) if layout.class_of else value
        if own in ignored or mask.colours[value] in ignored:
            return None
        if not names:
            return format_value(mask.colours[value] if by_colour else own)
        known = names.get(mask.colours[value]) if by_colour else mask.name_of(value, names)
        known = names.get(own) if layout.class_of else known
        if known is None and found.names:
            shown = mask.colours[value] if by_colour else own
            how = "a line such as `128 64 128 road`" if shown >= COLOUR else "a line"
            raise UserError(
                f"{printable(mask.path)} has the value {format_value(shown)}, which the list of "
                f"classes does not name; give it {how} there, or add it to --ignore"
            )
        return known

    if names and is_black_and_white(found.masks) and names.keys() == {0, 1}:
        names = {**names, 255: names[1], 65535: names[1]}
    named = [{value: name(mask, value) for value in mask.pixels} for mask in found.masks]
    present = {name for own in named for name in own.values() if name is not None}
    if not names:  # which are then values, and sort as such
        return sorted(present, key=parse_value), named
    dropped = {name for value, name in names.items() if value in ignored} - present
    return [name for name in dict.fromkeys(names.values()) if name not in dropped], named


def _mask_values(
    found: Survey, classes: list[str], named: list[dict[int, str | None]], ignored: Collection[int]
) -> list[MaskValue]:
    """Return each class's most frequent value, or the listed one of a class that no mask has."""
    by_colour, areas = _go_by_colour(found), Counter[tuple[str, int]]()
    for mask, names in zip(found.masks, named, strict=True):
        for value, name in names.items():
            if name is not None:
                areas[name, mask.colours[value] if by_colour else value] += mask.pixels[value]
    values = dict(reversed([pair for pair, _ in areas.most_common()]))
    are_colours = max(values.values(), default=0) >= COLOUR
    for value, name in found.known_names.items():
        if are_colours or value < COLOUR:
            values.setdefault(name, value)
    taken = {*values.values(), *ignored, *(value for _, value in areas)}
    unused = (value for value in count() if value not in taken)  # a palette's, listed by colour
    own = [values[name] if name in values else next(unused) for name in classes]
    return [list(channels(value)) if are_colours else value for value in own]


def _open(
    preparation: Preparation, scene: _Scene, contents: Contents
) -> tuple[Picture, Image.Image]:
    """Return the photo and its class numbers, both upright."""
    photo = open_picture(contents.photo, scene.mask.photo, preparation)
    values, turn = read_mask(contents.masks[0], scene.mask)
    known, numbers = np.array(sorted(scene.numbers.items())).T
    mask = Image.fromarray(numbers.astype(np.int32)[np.searchsorted(known, values)])
    return photo, decoding.turn(mask, photo.turn if scene.turn_mask else turn)


def _sample(
    photo: Picture, mask: Image.Image, classes: int, preparation: Preparation, name: str
) -> Sample:
    data, extension, remarks = for_shard(photo, preparation, name)
    mask = mask.resize(shrunk_size(photo.size, preparation.resize), Image.Resampling.NEAREST)
    stored = data, encode_classes(np.asarray(mask), classes)
    return Sample(stored, (extension, "png"), None, printable(name), remarks)


def _read(classes: int, preparation: Preparation, item: _Item) -> Sample:
    return _sample(*_open(preparation, *item), classes, preparation, item[0].mask.photo)


def _cut(
    classes: int, tiling: Tiling, preparation: Preparation, item: _Item
) -> tuple[list[Sample], int]:
    photo, mask = _open(preparation, *item)
    if isinstance(photo, Measured) and not (preparation.has_range or photo.image.volume_range):
        photo = with_range(photo, own_range(photo.image.floats(preparation.nodata)))
    boxes = [box for row in tiling.boxes(mask.height, mask.width) for box in row]
    samples = []
    for box in boxes:
        edges = box.left, box.top, box.left + box.width, box.top + box.height
        if not tiling.leaves_out(tile := cropped(photo, box), preparation):
            name = tile_name(item[0].mask.photo, box)
            samples.append(_sample(tile, mask.crop(edges), classes, preparation, name))
    return samples, len(boxes) - len(samples)
