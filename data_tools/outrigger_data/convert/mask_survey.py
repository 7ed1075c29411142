"""The first pass over photos with masks: finding them, and measuring each mask."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from outrigger_data.convert.class_names import read_class_names
from outrigger_data.convert.image_files import read_file, skip_if_unreadable
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.segmentation_layouts import (
    Layout,
    Scene,
    Split,
    find_layout,
    two_folders,
)
from outrigger_data.errors import UserError
from outrigger_data.escaping import printable
from outrigger_data.images import decoding
from outrigger_data.images.label_maps import (
    COLOUR,
    WHITE,
    count_values,
    format_value,
    label_map,
    parse_value,
    value_colours,
)
from outrigger_data.images.photos import stored_size
from outrigger_data.limits import MOST_MASK_CLASSES
from outrigger_data.progress import Skip

Orientation = Literal["upright", "stored"]
"""What a mask was drawn on: the photo as a viewer shows it, or before its EXIF turn."""

VOID = (255, 65535, parse_value("#e0e0c0"))  # the last is void in VOC's colours
NAME_FILES = ("class_names.txt", "labelmap.txt")  # labelme's and CVAT's
_FAINT = 32  # a soft edge has brighter greys than this, and VOC's class numbers stay below it


@dataclass(frozen=True)
class MaskSource:
    """The flags that say where the masks are, and what they mean."""

    source: Path | None = None
    layout: str | None = None
    images: Path | None = None
    masks: Path | None = None
    split: Split = "train"
    aug: bool = False
    ignore: Collection[int] | None = None
    classes: Path | None = None
    orientation: Orientation | None = None

    def locate(self, instances: bool) -> tuple[Path, Layout]:
        if self.source and not (self.images or self.masks):
            return find_layout(self.source, self.layout, self.split, self.aug, instances)
        if self.source or not (self.images and self.masks):
            raise UserError("give either SOURCE, or both --images DIR and --masks DIR")
        if self.layout not in (None, "label-maps") or self.aug or self.split != "train":
            raise UserError("--layout, --split and --aug describe a SOURCE; leave them out")
        return two_folders(self.images, self.masks)


@dataclass(frozen=True, slots=True)
class Mask:
    photo: str
    path: str
    pixels: dict[int, int]
    """How many pixels have each value."""
    colours: dict[int, int]
    """The colour of each value."""
    fits: tuple[Orientation, ...]
    """The orientations in which it has the photo's size; none if the photo needs no turn."""

    def matching(self, wanted: Collection[int]) -> set[int]:
        """Return the values that are wanted by number or by colour."""
        return {v for v, colour in self.colours.items() if v in wanted or colour in wanted}

    def name_of(self, value: int, names: Mapping[int, str]) -> str | None:
        return names.get(value, names.get(self.colours[value]))


@dataclass(frozen=True)
class Survey:
    root: Path
    layout: Layout
    masks: list[Mask]
    names: dict[int, str] | None
    """Of values and colours, from a file."""
    usual: Orientation

    def turns_with_photo(self, mask: Mask) -> bool:
        return self.usual == "stored" if len(mask.fits) > 1 else "stored" in mask.fits


def survey(given: MaskSource, job: Conversion, instances: bool) -> Survey:
    """With `instances`, take a mask for each object where the layout has such."""
    root, layout = given.locate(instances)
    beside = [root / name for name in NAME_FILES if given.source and (root / name).is_file()]
    file = given.classes or next(iter(beside), None)
    names = read_class_names(file) if file else None
    scenes = list(layout.scenes(root, job))
    masks = []
    measure = partial(_measure, root, colours=layout.regions is None)
    for results in job.map(measure, scenes, len(scenes), "measuring masks"):
        for result in results:
            if isinstance(result, Skip):
                job.skip(result)
            else:
                masks.append(result)
    if not masks:
        advice = "check the path and --layout" if given.source else "both must have the same stems"
        raise UserError(f"found no photo with a usable mask in {root}; {advice}")
    if given.ignore:
        known = {value for mask in masks for value in (*mask.pixels, *mask.colours.values())}
        if absent := ", ".join(format_value(value) for value in given.ignore if value not in known):
            job.notes.append(f"values of --ignore that occur in no mask: {absent}")
    return Survey(root, layout, masks, names, given.orientation or _usual_orientation(masks, job))


def read_mask(root: Path, path: str) -> tuple[np.ndarray, Image.Transpose | None]:
    """Return a mask's values as stored, and the turn that its own EXIF asks for."""
    with skip_if_unreadable(path, "mask"):
        mask = decoding.load(read_file(root / path))
        return label_map(mask), decoding.upright_turn(mask)


def _measure(root: Path, scene: Scene, colours: bool) -> list[Mask | Skip]:
    with skip_if_unreadable(scene.photo):
        stored, turn = stored_size(read_file(root / scene.photo))
    sizes: dict[Orientation, tuple[int, int]]
    sizes = {"upright": stored[::-1] if turn in decoding.SWAPS_SIDES else stored, "stored": stored}

    def measure(path: str) -> Mask:
        with skip_if_unreadable(path, "mask"):
            mask = decoding.load(read_file(root / path))
            pixels = count_values(label_map(mask))
        if decoding.extension(mask) == "jpg":
            raise Skip(path, "lossy mask", "JPEG changes the values; export the masks as PNG")
        if len(pixels) > MOST_MASK_CLASSES:
            detail = f"it has {len(pixels):,}, over the limit of {MOST_MASK_CLASSES:,}"
            raise Skip(path, "too many values for a mask", detail)
        if not colours and max(pixels) >= COLOUR:
            raise Skip(path, "colour mask", "this layout has numbers; use --images and --masks")
        own_turn = decoding.upright_turn(mask)
        size = decoding.turn(mask, own_turn).size
        candidates: tuple[Orientation, ...] = ("upright", "stored")
        settled = turn is None or own_turn is not None
        fits = tuple(name for name in candidates[: 1 if settled else 2] if sizes[name] == size)
        if not fits:
            detail = "it is {}×{}, and {} is {}×{}".format(*size, scene.photo, *sizes["upright"])
            raise Skip(path, "size mismatch", detail)
        return Mask(scene.photo, path, pixels, value_colours(mask, pixels), () if settled else fits)

    results: list[Mask | Skip] = []
    for path in scene.masks:
        try:
            results.append(measure(path))
        except Skip as skip:
            results.append(Skip(*skip.args))
    return results


def is_black_and_white(masks: list[Mask]) -> bool:
    return {value for mask in masks for value in mask.pixels} <= {0, 255, 65535}


def check_white_is_void(masks: list[Mask], also_ignored: str) -> None:
    """Stop unless white, in most of the masks that have it, lies beside what look like classes."""
    doubtful, beside_classes = [], 0
    for mask in masks:
        for white in (255, 65535):
            if mask.colours.get(white) not in (WHITE, 65535):
                continue
            others = {v: n for v, n in mask.pixels.items() if v not in (0, white)}
            if others and (max(others) < _FAINT or sum(others.values()) >= mask.pixels[white]):
                beside_classes += 1
            else:
                doubtful.append((mask, white))
    if doubtful and len(doubtful) >= beside_classes:
        mask, white = doubtful[0]
        other, value = next((m, v) for m in masks for v in m.pixels if v not in (0, 255, 65535))
        raise UserError(
            f"cannot tell whether {white} is a region or void: {printable(mask.path)} looks black "
            f"and white, but {printable(other.path)} has the value {format_value(value)}; pass "
            f"`--ignore{also_ignored}` if {white} is a region, or "
            f"`--ignore{also_ignored} {white}` if it is void"
        )


def _usual_orientation(masks: list[Mask], job: Conversion) -> Orientation:
    """Choose for the masks that fit either way, by those of the set whose size leaves no doubt."""
    doubtful = [mask for mask in masks if len(mask.fits) > 1]
    evidence = {mask.fits[0] for mask in masks if len(mask.fits) == 1}
    usual: Orientation = "stored" if evidence == {"stored"} else "upright"
    if doubtful and len(evidence) != 1:
        job.notes.append(
            f"masks that fit their photo both before and after its EXIF turn: {len(doubtful):,}, "
            f"first {printable(doubtful[0].path)}. Took them as drawn on the upright photo; "
            "if the preview shows otherwise, pass --mask-orientation stored"
        )
    return usual
