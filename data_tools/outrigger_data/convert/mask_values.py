"""What a set's mask values stand for: classes, void, background, or the blends of a soft edge."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from outrigger_data.errors import UserError, some
from outrigger_data.escaping import printable
from outrigger_data.images.label_maps import (
    BLACK,
    COLOUR,
    TRANSPARENT,
    WHITE,
    colour,
    count_values,
    format_value,
)

Orientation = Literal["upright", "stored"]
"""What a mask was drawn on: the photo as a viewer shows it, or before its EXIF rotation."""

_WHITES = (255, 65535)
VOID = (*_WHITES, 2**32 - 1, colour(224, 224, 192))  # the last is void in VOC's colours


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
    nodata: tuple[int, ...]
    solid: tuple[int, ...]
    """The values whose pixels are mostly like all of their neighbours."""
    blends: tuple[int, ...]
    """The values whose pixels mostly lie between a lower neighbour and a higher one."""
    read_as: dict[int, int] = field(default_factory=dict)
    """The stored values that count as others."""

    def matching(self, wanted: Collection[int]) -> set[int]:
        """Return the values that are wanted by number or by colour."""
        return {v for v, shown in self.colours.items() if v in wanted or shown in wanted}

    def name_of(self, value: int, names: Mapping[int, str]) -> str | None:
        return names.get(value, names.get(self.colours[value]))

    def recoded(self, changes: Mapping[int, int]) -> "Mask":
        if not (own := {old: changes[old] for old in self.pixels if old in changes}):
            return self
        pixels = Counter[int]()
        for value, count in self.pixels.items():
            pixels[own.get(value, value)] += count
        known = {0: BLACK, 255: WHITE} | self.colours
        read_as = own | {old: own.get(new, new) for old, new in self.read_as.items()}
        colours = {value: known.get(value, value) for value in sorted(pixels)}
        return replace(self, pixels=dict(sorted(pixels.items())), colours=colours, read_as=read_as)


def solid_and_blends(values: np.ndarray, pixels: dict[int, int]) -> list[tuple[int, ...]]:
    """Return those two fields of a `Mask`."""
    import cv2  # slow to import

    if len(pixels) < 3:
        return [tuple(pixels), ()]
    ranks = values
    if values.dtype != np.uint8:
        ranks = np.searchsorted(sorted(pixels), values).astype(np.uint16)
    square = np.ones((3, 3), np.uint8)
    low, high = cv2.erode(ranks, square), cv2.dilate(ranks, square)
    edge = low != high
    on_edge = count_values(values[edge])
    between = count_values(values[(low < ranks) & (ranks < high)])
    return [
        tuple(value for value, n in pixels.items() if 2 * on_edge.get(value, 0) < n),
        tuple(value for value, n in between.items() if 2 * n > pixels[value]),
    ]


def without_transparency(masks: list[Mask]) -> list[Mask]:
    """Transparent is the background, 0. Black that was drawn on it then needs another value."""
    changes = {TRANSPARENT: 0}
    if any({0, TRANSPARENT} <= mask.pixels.keys() for mask in masks):
        changes[0] = 255 if _values(masks) == {0, TRANSPARENT} else BLACK
    return [mask.recoded(changes) for mask in masks]


def without_soft_edges(masks: list[Mask], ignore: Collection[int], named: bool) -> list[Mask]:
    """Cut black-and-white masks that were smoothed at half. Others cannot be restored."""
    total, in_solid, in_blends = Counter[int](), Counter[int](), Counter[int]()
    for mask in masks:
        total.update(mask.pixels)
        in_solid.update({value: mask.pixels.get(value, 0) for value in mask.solid})
        in_blends.update({value: mask.pixels.get(value, 0) for value in mask.blends})
    free = total.keys() - {*ignore, *(value for mask in masks for value in mask.nodata)}
    solid = {value for value in total if 2 * in_solid[value] > total[value]}
    blends = sorted(value for value in free if 2 * in_blends[value] > total[value])
    white = max(total)
    if (
        white in _WHITES
        and min(free, default=0) >= 0
        and solid & free <= {0, white}
        and len(blends) > 1
        and any(white / 4 <= value <= white * 3 / 4 + 1 for value in blends)
    ):
        changes = {value: white * (2 * value > white) for value in free - {0, white}}
        return [mask.recoded(changes) for mask in masks]
    on_one_ground = len(solid) == 1 and 2 * in_solid.total() > total.total()  # as thin lines are
    if not named and (len(blends) > len(solid) > 1 or (on_one_ground and len(blends) > 8)):
        first = next(mask for mask in masks if mask.pixels.keys() & blends)
        raise UserError(
            f"the masks seem to have been resized or saved with smoothing: {len(blends):,} values "
            f"lie only on the edges between others, as in {printable(first.path)} "
            f"({some([format_value(value) for value in blends], most=4)}); export them again with "
            "nearest-neighbour resizing, or name every value with --classes if these are classes"
        )
    return masks


def is_black_and_white(masks: list[Mask]) -> bool:
    return {value for value in _values(masks) if value >= 0} <= {0, *_WHITES}


def nodata_of(masks: list[Mask], names: Mapping[int, str]) -> set[int]:
    """Return what the files call nodata.

    Masks inherit a nodata of 0 from their photos. It is the background where some files do not
    say so, or where a single class would remain.
    """
    nodata = {value for mask in masks for value in mask.nodata if value not in names}
    disputed = any(0 in mask.pixels and 0 not in mask.nodata for mask in masks)
    return nodata - {0} if disputed or len(_values(masks) - nodata) < 2 else nodata


def usual_void(masks: list[Mask], names: Mapping[int, str], also_ignored: str) -> list[int]:
    """Return what is void without `--ignore`, besides nodata."""
    nodata = nodata_of(masks, names)
    values = _values(masks) - nodata
    if values <= {0, *_WHITES} or values == {-1, 1}:
        return []
    void = [
        wanted
        for wanted in (*sorted(value for value in values if value < 0), *VOID)
        if any(m.name_of(v, names) is None for m in masks for v in m.matching([wanted]) - nodata)
    ]
    if any(value > COLOUR for value in values - {*VOID}):  # white is then one colour of several
        return [value for value in void if value not in _WHITES]
    numbers = sorted({0} | {value for value in values - {*void} if value > 0})
    for white in _WHITES:
        if white in void and not names:
            _check_white_is_void(masks, white, numbers, also_ignored)
    return void


def _check_white_is_void(masks: list[Mask], white: int, numbers: list[int], also: str) -> None:
    """Stop unless white lies beside class numbers, as opposed to grey levels or to black alone."""
    faint = white / 8  # VOC's class numbers stay below it
    doubtful, beside_classes = [], 0
    showing = [mask for mask in masks if mask.colours.get(white) in (WHITE, 65535)]
    for mask in showing:
        others = {v: n for v, n in mask.pixels.items() if v not in (0, white)}
        if others and (max(others) < faint or sum(others.values()) >= mask.pixels[white]):
            beside_classes += 1
        else:
            doubtful.append(mask)
    counted = numbers[-1] < faint or any(b - a == 1 for a, b in pairwise(numbers))
    if not showing or (counted and numbers[-1] < white - 1 and len(doubtful) < beside_classes):
        return
    beside = some([format_value(value) for value in numbers], most=5)
    raise UserError(
        f"cannot tell whether {white} in {printable((doubtful or showing)[0].path)} is a class or "
        f"void, as the masks also have {beside}; pass `--ignore{also}` if {white} is a class, or "
        f"`--ignore{also} {white}` if it is void"
    )


def background_of(masks: list[Mask]) -> int:
    """Return 0, or black if the palettes are out of order, as after a PNG optimiser."""
    odd = (mask for mask in masks if mask.colours.get(0, BLACK) != BLACK)
    if not (moved := next((mask for mask in odd if mask.matching([BLACK]) - {255}), None)):
        return 0
    if indices_vary(masks):
        return BLACK
    raise UserError(
        f"cannot tell the background: in {printable(moved.path)}, palette index 0 is "
        f"{format_value(moved.colours[0])} and another is black; pass `--ignore 0` or "
        "`--ignore '#000000'`, with any void values"
    )


def indices_vary(masks: list[Mask]) -> bool:
    """Whether a colour has one palette index here and another there, as after a PNG optimiser."""
    if any(len(set(mask.colours.values())) < len(mask.colours) for mask in masks):
        return False  # the colours do not tell the classes apart
    pairs = {pair for mask in masks for pair in mask.colours.items()}
    return len({shown for _, shown in pairs}) < len(pairs)


def _values(masks: list[Mask]) -> set[int]:
    return {value for mask in masks for value in mask.pixels}
