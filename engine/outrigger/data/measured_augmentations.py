"""Augmentations of measured images: float32 levels, `(height, width, bands)`.

The gain and the contrast are common to all bands, and the contrast turns about each band's own
mean, so both keep the ratios of the bands' means. A view is clipped once, after the blur.
"""

import cv2
import numpy as np
import torch

from outrigger.data.device_augmentations import recolour
from outrigger.data.resampling import resample
from outrigger.data.views import Draw, Orientation, View


def apply(
    levels: np.ndarray,
    view: View,
    drawn: Draw,
    orientation: Orientation,
    out: np.ndarray,
    clip: bool = True,
) -> None:
    """Write a view into `out`. A crop that the device will finish is not clipped yet."""
    top, left, height, width = map(int, drawn.box)
    region = levels[top : top + height, left : left + width]
    amounts, offsets = dict(drawn.jitter), None
    gain, contrast = amounts.get("brightness", 1), amounts.get("contrast", 1)
    if contrast != 1:
        means = region.sum(axis=0).sum(axis=0) / (height * width)
        offsets = gain * (1 - contrast) * means
    # The filters are symmetric, so flips and turns can come first, where they cost no copy.
    region = region[:: -1 if orientation.vflip else 1, :: -1 if drawn.flip else 1]
    region = np.rot90(region, orientation.quarter_turns)
    is_recoloured = drawn.changes_colours and levels.shape[2] == 3
    sigma, how = 0 if is_recoloured else drawn.sigma, view.interpolation
    image = resample(region, view.shape, how, sigma=sigma, gain=gain * contrast, offsets=offsets)
    if is_recoloured:
        image = recolour(torch.from_numpy(image)[None], view, [drawn])[0].numpy()
        image = resample(image, view.shape, sigma=drawn.sigma)
    is_grey = levels.shape[2] == 1
    place, (low, high) = image if is_grey else out, (0, 255) if clip else (-np.inf, np.inf)
    torch.clamp(torch.from_numpy(image), low, high, out=torch.from_numpy(place))
    if drawn.solarize:
        np.subtract(255, place, out=place, where=place >= view.solarize_threshold)
    if is_grey:
        cv2.cvtColor(place, cv2.COLOR_GRAY2RGB, out)
