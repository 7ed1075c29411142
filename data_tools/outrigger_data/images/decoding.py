"""Encoded bytes to upright RGB pixels, the same way for sharding, training and evaluation."""

import io
import re
import struct
import warnings

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 120_000_000
"""Admits a 108-megapixel phone photo, which is 324 MB once decoded."""

# Named outright because some of Pillow's other readers run outside programs (EPS: Ghostscript).
EXTENSIONS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "TIFF": "tif",
    "BMP": "bmp",
    "GIF": "gif",
    "PPM": "ppm",
    "JPEG2000": "jp2",
    "AVIF": "avif",
}
Image.init()
_FORMATS = [name for name in EXTENSIONS if name in Image.OPEN]

LOST_PIXELS = ("premature end of data segment", "bad Huffman code", "instead of RST")
"""What libjpeg says when it fills a part of the picture with grey."""

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SWAPS_SIDES = [TO_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
_INVERSE = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}
"""Every other turn undoes itself."""

_16_BIT_COLOUR = re.compile(r"'(RGB[AX]?|LA);16[BLN]'")
"""Pillow's raw modes for PNG and TIFF that keep only the high byte of each value."""


class UnreadableImage(ValueError):
    """The bytes are corrupt, truncated, of an unknown format, or hold too many pixels."""


def decode(data: bytes) -> np.ndarray:
    """Return the upright image as uint8 RGB, (height, width, 3). The array is read-only."""
    image = load(data)
    return np.asarray(to_rgb(turn(image, upright_turn(image))))


def load(data: bytes) -> Image.Image:
    """Decode the first frame, in its own mode and as stored, without turning it upright."""
    if not data:
        raise UnreadableImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata, and Pillow's own limit
            opened = Image.open(io.BytesIO(data), formats=_FORMATS)
            image: Image.Image = opened
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # Loading forgets both of these, and turns a TIFF upright.
            applied = upright_turn(image) if image.format == "TIFF" else None
            is_16_bit = _16_BIT_COLOUR.search(str(opened.tile[:1]))
            image.load()
            if is_16_bit or applied is not None:
                pixels = _decode_16_bit_colour(data) if is_16_bit else image
                image = _as_stored(pixels, image, applied)
    except UnidentifiedImageError:
        raise UnreadableImage(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise _too_large(MAX_PIXELS) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged input
        raise UnreadableImage(f"damaged image: {error}") from error
    if extension(image) == "jpg":
        _check_jpeg(data)
    return image


def check_pixels(pixels: int, most: int = MAX_PIXELS) -> None:
    if pixels > most:
        raise _too_large(most)


def _too_large(most: int) -> UnreadableImage:
    return UnreadableImage(
        f"over the limit of {most:,} pixels; scale it down, or cut it with --tile, which takes a "
        "TIFF of any size"
    )


def _decode_16_bit_colour(data: bytes) -> Image.Image:
    """Decode all 16 bits with OpenCV, which, like Pillow, turns a TIFF upright and not a PNG."""
    import cv2  # slow to import, seldom needed

    pixels = np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED))
    rgb, alpha = pixels[..., 2::-1], pixels[..., 3:]
    if (rgb == rgb[..., :1]).all() and (alpha == 65535).all():
        return Image.fromarray(rgb[..., 0])  # a mask's ids stay exact
    return Image.fromarray(np.dstack([_to_8_bits(rgb), (alpha >> 8).astype(np.uint8)]))


def _as_stored(
    pixels: Image.Image, loaded: Image.Image, applied: Image.Transpose | None
) -> Image.Image:
    """Undo the decoder's turn, and give the pixels the format and orientation of their file."""
    how = upright_turn(loaded) if applied is None else applied
    stored = pixels if applied is None else pixels.transpose(_INVERSE.get(applied, applied))
    stored.format = loaded.format
    orientations = {value: tag for tag, value in TO_UPRIGHT.items()}
    stored.getexif()[ExifTags.Base.Orientation] = 1 if how is None else orientations[how]
    return stored


def _check_jpeg(data: bytes) -> None:
    """Refuse a JPEG with a hole in the middle, which Pillow returns partly grey, with no word."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1)  # the cheapest full pass
    except ValueError as error:
        if any(sign in str(error) for sign in LOST_PIXELS):
            raise UnreadableImage(f"damaged image: {error}") from error


def extension(image: Image.Image) -> str:
    """Return the usual extension of the format that `load` found, whatever the file was called."""
    return "jpg" if image.format == "MPO" else EXTENSIONS[str(image.format)]


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the turn or flip that the image's EXIF orientation asks for."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None  # broken metadata does not spoil the pixels


def turn(image: Image.Image, how: Image.Transpose | None) -> Image.Image:
    return image if how is None else image.transpose(how)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to 8-bit RGB. What is transparent shows white, as in a viewer."""
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale 16-bit and float values, which Pillow would clip to white or cut to their high byte.

    Sensors store 10 or 12 bits in 16, and dividing those by 65,535 leaves a black image. So white
    is the top of the smallest usual range that holds every value. `shard` stores only 8 bits:
    this serves other tools' tars and earlier releases' shards, whose runs must keep their pixels.
    """
    values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0).clip(min=0)
    peak = float(values.max())
    ranges = (1, 255, 1023, 4095, 65535) if pixels.dtype.kind == "f" else (255, 1023, 4095, 65535)
    white = next((top for top in ranges if peak <= top), peak)
    return np.rint(values * (255 / white)).astype(np.uint8)
