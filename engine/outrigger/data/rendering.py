"""The augmented views of a sample, as a pure function of its pixels and a seed."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from outrigger.data import augmentations
from outrigger.data.augmentations import Box
from outrigger.data.decoding import Source
from outrigger.data.plugin_augmentations import apply_chosen
from outrigger.data.views import Draw, Orientation, View, draw, draw_box, draw_orientation
from outrigger_data.images.decoding import UnreadableImage

# A JPEG's own reduction is a box filter. It is used only while every crop keeps this many pixels
# for each pixel of its view, so that the antialiasing filter still decides the result.
_OVERSAMPLING = 3

_TRIES_TO_HOLD_THE_OBJECT = 50
_FLIPS = {(False, False): None, (True, False): 1, (False, True): 0, (True, True): -1}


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
    images: Sequence[bytes | np.ndarray],
    views: Sequence[View],
    seed: int,
    out: Sequence[np.ndarray] | None = None,
    left_to_device: list[Draw] | None = None,
    mask: Mask | None = None,
) -> list[np.ndarray]:
    """One `(height, width, channels)` array for each image and view, the first image's first.

    `images` is one image or a pair. A photo's views are uint8 RGB. Those of levels are float32,
    with a single band repeated three times. The pixels are written into `out` where it is given.
    Raises `UnreadableImage` before it writes anything. Given `left_to_device`, it leaves out
    colour changes, blur and solarization, and adds each array's draw to that list.
    """
    sources = [Source(data) for data in images]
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
    orientations = [draw_orientation(view, chance) for view in views]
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
        out = [
            np.empty((*view.shape, 3 if pixels.shape[2] == 1 else pixels.shape[2]), pixels.dtype)
            for pixels, _ in decoded
            for view in views
        ]
    for index, (pixels, reduction) in enumerate(decoded):
        is_photo = pixels.dtype == np.uint8
        for number, (view, draws) in enumerate(plan):
            drawn, place = draws[index], out[index * len(views) + number]
            if left_to_device is not None:
                left_to_device.append(drawn)
                drawn = _left_to_host(drawn, is_photo)
            if is_photo:
                _apply(pixels, reduction, view, drawn, orientations[number], place)
            else:
                from outrigger.data.measured_augmentations import apply  # imports torch

                apply(pixels, view, drawn, orientations[number], place, left_to_device is None)
            if view._augment:
                place[...] = apply_chosen(place.copy(), view._augment, plugin_seeds[number])
    if mask:
        for (_, draws), orientation, place in zip(plan, orientations, mask.out, strict=True):
            _apply_to_mask(mask.classes, draws[0], orientation, place)
    return list(out)


def _left_to_host(drawn: Draw, is_photo: bool) -> Draw:
    """The gain and contrast of levels are part of resizing them, and cost next to nothing."""
    linear = [step for step in drawn.jitter if step[0] in ("brightness", "contrast")]
    return Draw(drawn.box, [] if is_photo else linear, False, 0, False, drawn.flip)


def _holding_the_object(
    plan: list[tuple[View, list[Draw]]], sides: list[np.ndarray], chance: Callable[[], float]
) -> list[tuple[View, list[Draw]]]:
    """Draw again each crop that holds too little of a pair's object, or of its surroundings."""
    anchor, rest = (
        augmentations.grey(side) if side.dtype == np.uint8 else side.sum(axis=2) for side in sides
    )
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
            box = max(box, draw_box(view, anchor.shape[0], anchor.shape[1], chance), key=held)
        moved.append((view, [one._replace(box=box) for one in draws]))
    return moved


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
