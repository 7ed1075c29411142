"""8-bit RGB pictures of images in any pixel format, for people to look at."""

import numpy as np

from outrigger_data.images.pixel_format import PixelFormat


def rgb_picture(pixels: np.ndarray, format: PixelFormat | None) -> np.ndarray:
    """From an image or views in this format, `(..., channels)`, to uint8 `(..., 3)`.

    Without RGB bands, two are shown as green and magenta, and more than three as the means of
    their last, middle and first third: most sensors list their bands from blue to infrared.
    """
    channels = pixels.shape[-1]
    if pixels.dtype == np.uint8:
        return pixels
    if channels == 1:
        shown = pixels.repeat(3, axis=-1)
    elif format and format.rgb_channels:
        shown = pixels[..., list(format.rgb_channels)]
    elif channels <= 3:
        shown = pixels[..., [1, 0, 1]] if channels == 2 else pixels
    else:
        thirds = np.array_split(pixels, 3, axis=-1)
        shown = np.stack([third.mean(axis=-1) for third in reversed(thirds)], axis=-1)
    return np.ascontiguousarray(shown.clip(0, 255).round(), np.uint8)
