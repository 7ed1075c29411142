"""Augmentations of uint8 images, with their parameters given. None changes its input.

An image is RGB, `(height, width, 3)`. After `grey` it is `(height, width)`, which `jitter`,
`blur`, `solarize` and `rot90` also take, at a third of the cost.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import cv2
import numpy as np
from cykooz_resizer import (  # type: ignore[import-untyped]
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

Adjustment = Literal["brightness", "contrast", "saturation", "hue"]
Interpolation = Literal["bilinear", "bicubic"]

LUMA = 0.299, 0.587, 0.114
_ROTATIONS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}

# OpenCV has no such filters: its bilinear aliases, and its area filter is a box, and slower.
_ANTIALIASED = {
    "bilinear": ResizeAlg.convolution(FilterType.bilinear),
    "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),  # Pillow's
}
_RESIZER = Resizer()  # it keeps its buffers
_WHOLE_REGION = {name: ResizeOptions(algorithm) for name, algorithm in _ANTIALIASED.items()}


class Box(NamedTuple):
    """A region in pixels. It has fractions where a JPEG was decoded at a reduced size."""

    top: float
    left: float
    height: float
    width: float


def resized_crop(
    image: np.ndarray,
    box: Box,
    rows: int,
    columns: int | None = None,
    how: Interpolation = "bilinear",
) -> np.ndarray:
    """The box as a `(rows, columns, 3)` image, square by default, with antialiasing."""
    columns = columns or rows
    top, left = int(box.top), int(box.left)
    # Cut first, so that the filter sees nothing from outside the box.
    region = image[top : math.ceil(box.top + box.height), left : math.ceil(box.left + box.width)]
    height, width, _ = region.shape
    source = ImageData(width, height, PixelType.U8x3, region.tobytes())
    target = ImageData(columns, rows, PixelType.U8x3)
    options = _WHOLE_REGION[how]
    if (height, width) != (box.height, box.width):
        within = CropBox(box.left - left, box.top - top, box.width, box.height)
        options = ResizeOptions(_ANTIALIASED[how], crop_box=within)
    _RESIZER.resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(rows, columns, 3)


def jitter(image: np.ndarray, steps: Iterable[tuple[Adjustment, float]]) -> np.ndarray:
    """Apply each adjustment in turn, and clip after each. The amounts are torchvision's.

    All but hue are linear, and one with a factor up to 1 cannot leave the range. So they are
    gathered into `gain * saturate(image, colour) + offset`, and the pixels are visited only when
    something may clip.
    """
    gain, colour, offset = 1.0, 1.0, 0.0
    for name, amount in steps:
        if name == "brightness":
            gain, offset = gain * amount, offset * amount
        elif name == "contrast":
            mean = gain * _mean_grey(image) + offset
            gain, offset = gain * amount, offset * amount + (1 - amount) * mean
        elif image.ndim == 2:
            continue  # grey has neither saturation nor hue
        elif name == "saturation":
            colour *= amount
        # A turn of the hue commutes with gain and offset, but not with saturation.
        if amount > 1 or (name == "hue" and colour != 1):
            image = _linear(image, gain, colour, offset)
            gain, colour, offset = 1.0, 1.0, 0.0
        if name == "hue":
            image = _turn_hue(image, amount)
    return _linear(image, gain, colour, offset)


def grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian blur, with the image reflected at its edges."""
    if (kernel := blur_kernel(sigma)) is None:
        return image
    return cv2.sepFilter2D(image, -1, kernel, kernel)  # twice as fast as cv2.GaussianBlur


def blur_kernel(sigma: float) -> np.ndarray | None:
    """Return the weights as a column, or None if they would change nothing."""
    radius = round(3 * sigma)  # the weights beyond add up to less than one level
    return cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F) if radius else None


def solarize(image: np.ndarray, threshold: int = 128) -> np.ndarray:
    """Invert the values from `threshold` up."""
    if threshold == 128:
        return np.minimum(image, ~image)  # faster than a table
    levels = np.arange(256, dtype=np.uint8)
    return cv2.LUT(image, np.where(levels < threshold, levels, ~levels))


def rot90(image: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Turn anticlockwise, 0 to 3 times."""
    return cv2.rotate(image, _ROTATIONS[quarter_turns]) if quarter_turns else image


def _mean_grey(image: np.ndarray) -> float:
    sums = cv2.sumElems(image)
    weights = LUMA if image.ndim == 3 else (1,)
    total = sum(weight * sums[channel] for channel, weight in enumerate(weights))
    return total / (image.shape[0] * image.shape[1])


def _linear(image: np.ndarray, gain: float, colour: float, offset: float) -> np.ndarray:
    if colour != 1:
        matrix = []
        for channel in range(3):
            row = [gain * (1 - colour) * weight for weight in LUMA]
            row[channel] += gain * colour
            # OpenCV rounds the weights to 10 bits. Do it here, and make up for it at mid-grey.
            row = [round(1024 * weight) / 1024 for weight in row]
            matrix.append([*row, offset + 127.5 * (gain - sum(row))])
        return cv2.transform(image, np.array(matrix, np.float32))
    if offset < 0:
        return cv2.addWeighted(image, gain, image, 0, offset)
    if gain != 1 or offset != 0:
        return cv2.convertScaleAbs(image, alpha=gain, beta=offset)  # faster; mirrors negatives
    return image


def _turn_hue(image: np.ndarray, turns: float) -> np.ndarray:
    """Turn the HSV hue without going through HSV, whose 8-bit form is slow and coarse.

    A turn keeps each pixel's highest and lowest value. A third of a turn only renames the
    channels. For the rest, up to a sixth either way, a channel moves by as much as the channel
    behind it differs from the one ahead of it, beyond a slack of
    `(1 - 6 |turns|) (highest - lowest)`, and stops at the highest or the lowest value.
    """
    thirds = round(3 * turns)
    turns -= thirds / 3
    planes = cv2.split(image)
    highest = np.maximum(np.maximum(planes[0], planes[1]), planes[2])
    lowest = np.minimum(np.minimum(planes[0], planes[1]), planes[2])
    slack = cv2.convertScaleAbs(highest - lowest, alpha=1 - 6 * abs(turns))
    lowered = [cv2.subtract(plane, slack) for plane in planes]  # OpenCV's arithmetic saturates

    direction = 1 if turns > 0 else -1
    turned = []
    for channel in range(-thirds, 3 - thirds):
        behind, ahead = (channel - direction) % 3, (channel + direction) % 3
        plane = cv2.subtract(lowered[behind], planes[ahead])
        cv2.add(plane, planes[channel % 3], plane)
        cv2.subtract(plane, cv2.subtract(lowered[ahead], planes[behind]), plane)
        np.minimum(plane, highest, out=plane)
        turned.append(np.maximum(plane, lowest, out=plane))
    return cv2.merge(turned)
