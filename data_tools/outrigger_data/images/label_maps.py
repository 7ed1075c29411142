"""A mask file as one integer a pixel, whether it is palette, grey, signed, float or colour-coded.

The readers are those of images, but the values stay as stored: nothing is scaled or inverted.
"""

import io
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import USUAL_NODATA, Measurement, encode
from outrigger_data.images.rasters import InMemory, Raster, open_raster, reading

COLOUR = 1 << 62
"""Added to red, green and blue, of 16 bits each, to keep colours apart from numbers."""
TRANSPARENT = COLOUR - 1
_NOT_A_NUMBER = USUAL_NODATA[0]
"""Stands for NaN, and for the fill values near the limits of floats and of 64-bit integers."""
_ROUNDING = 0.02
_FRACTIONS = "it holds fractions; a mask needs a whole number a pixel"


def colour(red: int, green: int, blue: int) -> int:
    return COLOUR | red << 32 | green << 16 | blue


def channels(value: int) -> tuple[int, int, int]:
    """Return the red, green and blue of a colour, or of a grey level."""
    if value < COLOUR:
        return value, value, value
    return value >> 32 & 0xFFFF, value >> 16 & 0xFFFF, value & 0xFFFF


BLACK = colour(0, 0, 0)
WHITE = colour(255, 255, 255)


@dataclass(frozen=True)
class LabelMap:
    values: np.ndarray
    """`(height, width)`, before `turn`: palette indices, grey levels, colours or `TRANSPARENT`."""
    turn: Image.Transpose | None
    lossy: bool
    nodata: tuple[float | None, ...]
    """The values that mean no data in this file."""
    palette: np.ndarray | None

    def colours(self, values: Iterable[int]) -> dict[int, int]:
        """Return the 8-bit colour in which each value shows, or else the value itself."""

        def shown(value: int) -> int:
            if self.palette is not None and 0 <= value < len(self.palette):
                return colour(*self.palette[value].tolist())
            if value >= COLOUR and not any(level % 257 for level in channels(value)):
                return colour(*(level // 257 for level in channels(value)))
            return colour(value, value, value) if 0 <= value <= 255 else value

        return {value: shown(value) for value in values}


def read_label_map(data: bytes) -> LabelMap:
    with reading():
        raster = open_raster(io.BytesIO(data), indices=True) or _from_pillow(decoding.load(data))
    decoding.check_pixels(raster.height * raster.width)
    if raster.frames > 1:
        raise UnreadableImage(
            f"it has {raster.frames} pages; save one page, with a value for each class"
        )
    values = _whole_numbers(raster.read(raster.whole, range(raster.bands)), raster.nodata)
    values = values[..., 0] if raster.bands == 1 else _merged(values, raster.alpha is not None)
    nodata = (*USUAL_NODATA, raster.nodata)
    return LabelMap(values, raster.turn, raster.lossy, nodata, raster.palette)


def _from_pillow(stored: Image.Image) -> Raster:
    palette, image = None, stored
    if stored.mode == "P":
        swatch = stored.crop((0, 0, 256, 1))  # keeps the palette and its transparency
        swatch.putdata(range(256))
        rgba = np.asarray(swatch.convert("RGBA"))[0]
        palette = rgba[:, :3] * (rgba[:, 3:] > 0)
    elif len(stored.getbands()) > 1 and stored.mode != "RGB":
        image = stored.convert("RGBA")
    return InMemory(
        np.asarray(image),
        palette=palette,
        lossy=decoding.extension(stored) == "jpg",
        frames=getattr(stored, "n_frames", 1),
        turn=decoding.upright_turn(stored),
    )


def _whole_numbers(values: np.ndarray, nodata: float | None) -> np.ndarray:
    if values.dtype.kind == "b":
        return (values != 0).astype(np.uint8) * 255
    if values.dtype.kind in "iu" and values.dtype.itemsize < 8:
        return values
    missing = ~(np.abs(values.astype(np.complex128).real) < TRANSPARENT)
    if nodata is not None and nodata % 1:
        missing |= values == nodata
    known = np.where(missing, 0, values)
    if values.dtype.kind == "c" or (known % 1 != 0).any():
        raise UnreadableImage(_FRACTIONS)
    return np.where(missing, _NOT_A_NUMBER, known.astype(np.int64))


def _merged(bands: np.ndarray, has_alpha: bool) -> np.ndarray:
    """Return one value for each pixel of `(height, width, bands)`: a grey level, or a colour."""
    shown = bands[..., :-1] if has_alpha else bands
    several = UnreadableImage(
        f"it has {bands.shape[2]} bands that are not colours; save one, with a value for each class"
    )
    values = shown[..., 0].astype(np.int64)
    grey = np.logical_and.reduce([band == shown[..., 0] for band in np.moveaxis(shown, 2, 0)])
    if not grey.all():
        fits = (
            np.can_cast(shown.dtype, np.uint16) or not (shown[~grey].astype(np.int64) >> 16).any()
        )
        if shown.shape[2] != 3 or not fits:
            raise several
        green, blue = (shown[..., band].astype(np.int64) for band in (1, 2))
        values = np.where(grey, values, COLOUR | values << 32 | green << 16 | blue)
    if has_alpha and (hidden := bands[..., -1] == 0).any():
        if not values[~hidden].any() and np.ptp(values[hidden]):  # a band a class, the last "alpha"
            raise several
        values[hidden] = TRANSPARENT
    return values


def rounded(values: np.ndarray) -> np.ndarray:
    """Return a volume's mask as whole numbers. NIfTI's scaling leaves values such as 1.004."""
    if values.dtype.kind != "f":
        return values
    whole = np.rint(values)
    with np.errstate(invalid="ignore"):
        if (np.abs(values - whole) > _ROUNDING).any():
            raise UnreadableImage(_FRACTIONS)
    return whole


def encode_label_map(values: np.ndarray) -> bytes:
    """Return a file from which `read_label_map` gives these values, `(height, width, bands)`."""
    if values.dtype == np.int64 and values.max() >= TRANSPARENT:  # read from colours already
        shown = np.where(values == TRANSPARENT, 0, values)
        colours = shown >> np.array([32, 16, 0]) & 0xFFFF
        values = np.where(shown < COLOUR, shown, colours).astype(np.uint16)
    return encode(Measurement(np.ascontiguousarray(values)))


def count_values(values: np.ndarray) -> dict[int, int]:
    if values.dtype == np.uint8:  # nearly every mask; several times as fast as sorting
        counts = Image.fromarray(np.atleast_2d(values)).histogram()
        return {value: n for value, n in enumerate(counts) if n}
    found, numbers = np.unique(values, return_counts=True)
    return dict(zip(found.tolist(), numbers.tolist(), strict=True))


def parse_value(text: str) -> int:
    """Read `17`, or a colour as `#804080` or `128,64,128`."""
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    red, green, blue = bytes.fromhex(text[1:]) if text[:1] == "#" else map(int, text.split(","))
    if not all(0 <= level <= 0xFFFF for level in (red, green, blue)):
        raise ValueError(f"{text} is not a colour")
    return colour(red, green, blue)


def format_value(value: int) -> str:
    if value < COLOUR:
        return str(value)
    levels = channels(value)
    return f"#{bytes(levels).hex()}" if max(levels) <= 255 else ",".join(map(str, levels))
