"""The augmented views of a sample, as a pure function of its bytes and a seed."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from outrigger.data import effects
from outrigger.data.decoding import decode
from outrigger_data.images import UnreadableImage


@dataclass(frozen=True)
class View:
    """The recipe of one view. Every view ends with a flip, with probability 0.5."""

    size: int
    crop_area: tuple[float, float] | None  # None: short side to `size`, then a random square
    jitter: tuple[float, float, float, float] = (0, 0, 0, 0)
    jitter_p: float = 0
    grey_p: float = 0
    grey_first: bool = False
    blur_p: float = 0
    solarize_p: float = 0


def prepare_worker() -> None:
    """Keep OpenCV on one thread: the workers are the parallelism."""
    cv2.setNumThreads(0)


def _crop(view: View, height: int, width: int, draw: Callable[[], float]) -> tuple[slice, slice]:
    h = w = min(height, width)
    if view.crop_area:
        low, high = view.crop_area
        for _ in range(10):
            area = height * width * (low + (high - low) * draw())
            aspect = (4 / 3) ** (2 * draw() - 1)
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                h, w = rows, columns
                break
    top, left = int(draw() * (height - h + 1)), int(draw() * (width - w + 1))
    return slice(top, top + h), slice(left, left + w)


def render(
    encoded: Sequence[bytes],
    views: Sequence[View],
    seed: int,
    out: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """One `(size, size, 3)` uint8 RGB array for each image and view, image-major."""
    images = [decode(data) for data in encoded]
    if len({image.shape for image in images}) > 1:
        raise UnreadableImage("the images of a pair differ in size")
    if out is None:
        out = [np.empty((v.size, v.size, 3), np.uint8) for _ in images for v in views]
    draw = random.Random(seed).random
    steps = (effects.brightness, effects.contrast, effects.saturation, effects.hue)
    for v, view in enumerate(views):
        box = _crop(view, images[0].shape[0], images[0].shape[1], draw)
        jitter, grey, blur, solarize, flip = (
            draw() < p for p in (view.jitter_p, view.grey_p, view.blur_p, view.solarize_p, 0.5)
        )
        for i, image in enumerate(images):
            x = effects.resize(image[box], view.size, view.size)
            if grey and view.grey_first:
                x = effects.grey(x)
            for k in sorted(range(4 * jitter), key=lambda _: draw()):
                x = steps[k](x, view.jitter[k] * (2 * draw() - 1))
            x = effects.grey(x) if grey else x
            x = cv2.GaussianBlur(x, (0, 0), 0.1 + 1.9 * draw()) if blur else x
            x = np.minimum(x, ~x) if solarize else x
            out[i * len(views) + v][:] = cv2.flip(x, 1) if flip else x
    return list(out)
