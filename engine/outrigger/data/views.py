"""The augmented views of a sample, as a pure function of its bytes and a seed."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, get_args

import cv2
import numpy as np

from outrigger.data import augmentations
from outrigger.data.augmentations import Adjustment, Box
from outrigger.data.decoding import Source
from outrigger.data.plugin_augmentations import Chosen, apply_chosen
from outrigger_data.images.decoding import UnreadableImage

_ADJUSTMENTS: tuple[Adjustment, ...] = get_args(Adjustment)

# A JPEG's own reduction is a box filter. It is used only while every crop keeps this many pixels
# for each pixel of its view, so that the antialiasing filter still decides the result.
_OVERSAMPLING = 3

_TRIES_TO_HOLD_THE_OBJECT = 50
_FLIPS = {(False, False): None, (True, False): 1, (False, True): 0, (True, True): -1}


@dataclass(frozen=True)
class View:
    """The recipe of one view: crop, jitter, grey, blur, solarize, flips, then quarter turns."""

    size: int
    crop_area: tuple[float, float] | None  # None: short side to `size`, then a random square
    jitter: tuple[float, float, float, float] = (0, 0, 0, 0)  # brightness contrast saturation hue
    jitter_p: float = 0
    grey_p: float = 0
    grey_first: bool = False  # the grey step precedes the jitter
    blur_p: float = 0
    solarize_p: float = 0
    _: KW_ONLY
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)  # of the crop's width to its height
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    solarize_threshold: int = 128
    hflip_p: float = 0.5
    vflip_p: float = 0
    rot90_p: float = 0  # of turning by 0, 90, 180 or 270 degrees, each as likely
    interpolation: augmentations.Interpolation = "bilinear"
    # These come from --augment, --cropwidth and --crop-object, and are no part of plug-ins' API.
    _augment: tuple[Chosen, ...] = ()
    _width: int | None = None
    _object_share: float = 0

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width, in pixels."""
        return self.size, self._width or self.size


class Draw(NamedTuple):
    """What chance decides about one view of one image, up to its horizontal flip."""

    box: Box
    jitter: list[tuple[Adjustment, float]]
    grey: bool
    sigma: float  # 0: no blur
    solarize: bool
    flip: bool


class Orientation(NamedTuple):
    """What chance decides about one view of a sample, after the horizontal flip."""

    vflip: bool
    quarter_turns: int


class Mask(NamedTuple):
    """A segmentation mask, which takes the crop, flips and turns of each view of its image."""

    classes: np.ndarray
    out: Sequence[np.ndarray]


def prepare_worker() -> None:
    """Set this process up for rendering. It changes the speed only, never the pixels."""
    cv2.setNumThreads(0)  # the workers are the parallelism
    # glibc hands freed images back to the kernel, and the next ones fault every page in again.
    # It keeps twice the largest block that it has seen freed (below 32 MiB), so show it one.
    np.empty(30 << 20, np.uint8)


def render(
    encoded: Sequence[bytes | np.ndarray],
    views: Sequence[View],
    seed: int,
    out: Sequence[np.ndarray] | None = None,
    left_to_device: list[Draw] | None = None,
    mask: Mask | None = None,
) -> list[np.ndarray]:
    """One `(height, width, 3)` uint8 RGB array for each image and view, the first image's first.

    `encoded` is one image or a pair. The pixels are written into `out` where it is given.
    Raises `UnreadableImage` before it writes anything. Given `left_to_device`, it only crops,
    flips and turns, and adds each array's draw to that list.
    """
    sources = [Source(data) for data in encoded]
    shape = sources[0].shape
    if any(source.shape != shape for source in sources):
        sizes = " and ".join(f"{source.shape[1]}×{source.shape[0]}" for source in sources)
        raise UnreadableImage(f"the images of a pair must have one size, not {sizes}")
    if mask and mask.classes.shape != shape:
        raise UnreadableImage("its mask and its image differ in size")

    # `random` is the one method whose stream Python promises to keep across its versions.
    chance = random.Random(seed).random
    plan = [(view, draw(view, shape, len(sources), chance)) for view in views]
    # These come after every view's `draw`, so that they shift none of its numbers.
    orientations = [_draw_orientation(view, chance) for view in views]
    plugin_seeds = [int(chance() * 2**53) for _ in views]
    if any(view._object_share for view in views):
        sources = [Source(source.decode()[0]) for source in sources]
        plan = _holding_the_object(plan, [source.decode()[0] for source in sources], chance)
    shrink = min(
        min(draws[0].box.height / view.shape[0], draws[0].box.width / view.shape[1])
        for view, draws in plan
    )
    decoded = [source.decode(shrink / _OVERSAMPLING) for source in sources]

    if out is None:
        out = [np.empty((*view.shape, 3), np.uint8) for _ in sources for view in views]
    for index, (pixels, reduction) in enumerate(decoded):
        for number, (view, draws) in enumerate(plan):
            drawn, place = draws[index], out[index * len(views) + number]
            if left_to_device is not None:
                left_to_device.append(drawn)
                drawn = Draw(drawn.box, [], False, 0, False, drawn.flip)
            _apply(pixels, reduction, view, drawn, orientations[number], place)
            if view._augment:
                place[...] = apply_chosen(place.copy(), view._augment, plugin_seeds[number])
    if mask:
        for (_, draws), orientation, place in zip(plan, orientations, mask.out, strict=True):
            _apply_to_mask(mask.classes, draws[0], orientation, place)
    return list(out)


def draw(
    view: View, shape: tuple[int, int], images: int, chance: Callable[[], float]
) -> list[Draw]:
    """A draw for each image of a sample. They share the crop and every decision, not the amounts.

    The order of the calls to `chance` fixes the pixels that a seed gives: changing it changes
    what a resumed run sees.
    """
    box = _draw_box(view, *shape, chance)
    jitter = chance() < view.jitter_p
    grey = chance() < view.grey_p
    blur = chance() < view.blur_p
    solarize = chance() < view.solarize_p
    flip = chance() < view.hflip_p
    return [
        Draw(
            box,
            _draw_jitter(view.jitter, chance) if jitter else [],
            grey,
            _between(*view.blur_sigma, chance) if blur else 0,
            solarize,
            flip,
        )
        for _ in range(images)
    ]


def _holding_the_object(
    plan: list[tuple[View, list[Draw]]], sides: list[np.ndarray], chance: Callable[[], float]
) -> list[tuple[View, list[Draw]]]:
    """Draw again each crop that holds too little of a pair's object, or of its surroundings."""
    anchor, rest = (cv2.cvtColor(side, cv2.COLOR_RGB2GRAY) for side in sides)
    table = cv2.integral((anchor > rest).view(np.uint8))
    areas = int(table[-1, -1]), anchor.size - int(table[-1, -1])

    def held(box: Box) -> float:
        """The lesser share of the two, of as much as a crop of this size could hold."""
        top, left, rows, columns = map(int, box)
        edges = table[top + rows] - table[top]
        inside, size = int(edges[left + columns] - edges[left]), rows * columns
        parts = zip((inside, size - inside), areas, strict=True)
        return min(part / min(size, area) if area else 1 for part, area in parts)

    moved = []
    for view, draws in plan:
        box = draws[0].box
        for _ in range(_TRIES_TO_HOLD_THE_OBJECT):
            if held(box) >= view._object_share:
                break
            box = max(box, _draw_box(view, anchor.shape[0], anchor.shape[1], chance), key=held)
        moved.append((view, [one._replace(box=box) for one in draws]))
    return moved


def _draw_orientation(view: View, chance: Callable[[], float]) -> Orientation:
    vflip, turns, quarters = chance() < view.vflip_p, chance() < view.rot90_p, int(4 * chance())
    return Orientation(vflip, quarters if turns else 0)


def _draw_box(view: View, height: int, width: int, chance: Callable[[], float]) -> Box:
    def anywhere(rows: int, columns: int) -> Box:
        top, left = int(chance() * (height - rows + 1)), int(chance() * (width - columns + 1))
        return Box(top, left, rows, columns)

    def largest(spread: float, middle: float) -> tuple[int, int]:
        """The largest box with a width / height within a factor of `spread` of `middle`."""
        rows, columns = round(width * spread / middle), round(height * spread * middle)
        return min(height, max(1, rows)), min(width, max(1, columns))

    if view.crop_area is None:
        # Cutting the box before resizing spares the pixels that would be thrown away.
        return anywhere(*largest(1, view.shape[1] / view.shape[0]))
    middle = math.sqrt(math.prod(view.crop_ratio))
    spread = view.crop_ratio[1] / middle
    # As torchvision: ten tries, then the largest central box with a permitted aspect.
    for _ in range(10):
        area = height * width * _between(*view.crop_area, chance)
        aspect = middle * spread ** _between(-1, 1, chance)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return anywhere(rows, columns)
    rows, columns = largest(spread, middle)
    return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


def _draw_jitter(
    strengths: Sequence[float], chance: Callable[[], float]
) -> list[tuple[Adjustment, float]]:
    steps = [
        (name, _between(-strength, strength, chance))
        if name == "hue"
        else (name, _between(max(0, 1 - strength), 1 + strength, chance))
        for name, strength in zip(_ADJUSTMENTS, strengths, strict=True)
        if strength
    ]
    return sorted(steps, key=lambda _: chance())


def _between(low: float, high: float, chance: Callable[[], float]) -> float:
    return low + (high - low) * chance()


def _apply(
    pixels: np.ndarray,
    reduction: int,
    view: View,
    drawn: Draw,
    orientation: Orientation,
    out: np.ndarray,
) -> None:
    box = Box(*(side / reduction for side in drawn.box))
    image = augmentations.resized_crop(pixels, box, *view.shape, view.interpolation)
    if drawn.grey and view.grey_first:
        image = augmentations.grey(image)
    image = augmentations.jitter(image, drawn.jitter)
    if drawn.grey and not view.grey_first:
        image = augmentations.grey(image)
    image = augmentations.blur(image, drawn.sigma)
    if drawn.solarize:
        image = augmentations.solarize(image, view.solarize_threshold)
    flip = _FLIPS[drawn.flip, orientation.vflip]
    if flip is not None:  # the last step writes straight into `out`
        is_last = not (drawn.grey or orientation.quarter_turns)
        image = cv2.flip(image, flip, out if is_last else None)
    image = augmentations.rot90(image, orientation.quarter_turns)
    if drawn.grey:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB, out)
    if image is not out:
        out[...] = image


def _apply_to_mask(
    mask: np.ndarray, drawn: Draw, orientation: Orientation, out: np.ndarray
) -> None:
    """Each of the view's pixels takes the class that lies under its centre."""
    top, left, height, width = drawn.box
    rows = (top + (np.arange(out.shape[0]) + 0.5) * height / out.shape[0]).astype(int)
    columns = (left + (np.arange(out.shape[1]) + 0.5) * width / out.shape[1]).astype(int)
    rows, columns = rows[:: -1 if orientation.vflip else 1], columns[:: -1 if drawn.flip else 1]
    out[...] = np.rot90(mask[np.ix_(rows, columns)], orientation.quarter_turns)
