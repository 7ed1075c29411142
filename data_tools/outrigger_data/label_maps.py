"""A mask file as one integer a pixel, whether it is palette, grey, 16-bit or colour-coded."""

import re

import numpy as np
from PIL import Image

from outrigger_data import images

COLOUR = 1 << 32
"""Added to 0xRRGGBB, to keep colours apart from numbers. A grey pixel is its grey level."""


def label_map(mask: Image.Image) -> np.ndarray:
    """Return the values, (height, width). A palette gives its indices, and transparency 0."""
    if mask.mode == "1":
        mask = mask.convert("L")
    if len(mask.getbands()) == 1:
        values = np.asarray(mask)
        if values.dtype.kind == "f" and (values % 1 != 0).any():
            raise images.UnreadableImage("it holds fractions; a mask needs a whole number a pixel")
        return values.astype(np.int64) if values.dtype.kind == "f" else values
    red, green, blue, alpha = np.asarray(mask.convert("RGBA")).transpose(2, 0, 1).astype(np.int64)
    colour = COLOUR | red << 16 | green << 8 | blue
    return np.where((red == green) & (green == blue), red, colour) * (alpha > 0)


def count_values(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:  # nearly every mask; several times as fast as sorting
        return {value: n for value, n in enumerate(Image.fromarray(values).histogram()) if n}
    found, counts = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def parse_value(text: str) -> int:
    """Read `17`, or a colour as `#804080` or `128,64,128`."""
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if text.startswith("#"):
        red, green, blue = bytes.fromhex(text[1:])
    else:
        red, green, blue = bytes(map(int, text.split(",")))
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def format_value(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)
