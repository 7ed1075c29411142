"""A user's image file as 8-bit pixels, whatever wrote it."""

import io
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.rasters import Box, InMemory, Raster, open_raster
from outrigger_data.images.scaling import (
    CLIPPED,
    SCALED,
    RangeNeeded,
    Scaling,
    Window,
    ground_level,
)

LOSSY = ("jpg", "webp", "avif")
_END_OF_JPEG = b"\xff\xd9"
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    """Upright, in RGB or grey."""
    turn: Image.Transpose | None
    """What made it upright."""
    data: bytes | None
    """A file that `decoding.decode` turns into these pixels, if there is one already."""
    extension: str
    remarks: tuple[str, ...] = ()


def read_photo(stream: IO[bytes], scaling: Scaling) -> Photo:
    if raster := open_raster(stream, scaling.bands is not None):
        decoding.check_pixels(raster.height * raster.width)
    if raster is None or raster.is_ordinary:
        try:
            stream.seek(0)
            data, stored = _load(stream.read())
        except UnreadableImage:
            if raster is None:  # else it may only be a compression that Pillow lacks
                raise
        else:
            if not _changes(stored, scaling):
                turn, (image, as_decoded) = decoding.upright_turn(stored), _opaque(stored)
                kept = data if as_decoded else None
                return Photo(decoding.turn(image, turn), turn, kept, decoding.extension(stored))
            raster = raster or _as_raster(stored, scaling)
    return photo_of(read_window(raster, raster.whole, scaling), raster.whole)


def read_window(raster: Raster, box: Box, scaling: Scaling) -> Window:
    scaling.chosen(raster)
    if not raster.is_8_bit and scaling.range is None:
        raise RangeNeeded  # before the work of decoding
    return Window.read(raster, box, scaling)


def photo_of(window: Window, box: Box) -> Photo:
    raster, pixels, remarks = window.raster, window.to_8_bits(box), window.remarks
    if not raster.is_8_bit:
        remarks += (SCALED + raster.dtype.name,)
        if np.isin(pixels[::4, ::4], (0, 255)).mean() > 0.99:
            remarks += (CLIPPED,)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    extension = "jpg" if raster.lossy else "png"
    return Photo(decoding.turn(image, raster.turn), raster.turn, None, extension, remarks)


def any_raster(stream: IO[bytes], scaling: Scaling, most_pixels: int = MAX_PIXELS) -> Raster:
    """Open an image of any format, to read windows of it."""
    if raster := open_raster(stream, scaling.bands is not None, most_pixels):
        return raster
    stream.seek(0)
    return _as_raster(_load(stream.read())[1], scaling)


def stored_size(data: bytes) -> tuple[tuple[int, int], Image.Transpose | None]:
    """Return the width and height before the image is turned upright, and that turn."""
    if raster := open_raster(io.BytesIO(data)):
        return (raster.width, raster.height), raster.turn
    stored = _load(data)[1]
    return stored.size, decoding.upright_turn(stored)


def _changes(stored: Image.Image, scaling: Scaling) -> bool:
    if scaling.bands == (1, 2, 3):
        return stored.mode == "RGBA"
    return scaling.bands is not None


def _opaque(stored: Image.Image) -> tuple[Image.Image, bool]:
    """Return it in RGB, and whether that is what `decoding.decode` makes of it."""
    if stored.has_transparency_data:
        rgba = stored.convert("RGBA")
        colours, alpha = np.asarray(rgba)[..., :3], np.asarray(rgba)[..., 3]
        # With hardly a pixel clear or opaque, alpha is a fourth band, such as near-infrared.
        is_band = np.isin(alpha, (0, 255)).mean() < 0.05 or not alpha.any()
        if is_band and np.ptp(colours, (0, 1)).any():
            return rgba.convert("RGB"), False
        if alpha.min() < 255 and (level := ground_level(colours, alpha)) != 255:
            ground = Image.new("RGBA", rgba.size, (level, level, level))
            return Image.alpha_composite(ground, rgba).convert("RGB"), False
    return decoding.to_rgb(stored), True


def _as_raster(stored: Image.Image, scaling: Scaling) -> Raster:
    image = stored if scaling.bands and stored.mode in ("RGBA", "LA") else _opaque(stored)[0]
    lossy = decoding.extension(stored) in LOSSY
    return InMemory(np.asarray(image), lossy=lossy, turn=decoding.upright_turn(stored))


def _load(data: bytes) -> tuple[bytes, Image.Image]:
    """Also return the file, repaired if it had a flaw that cost no pixel."""
    try:
        return data, decoding.load(data)
    except UnreadableImage:
        if (repaired := _repaired(data)) != data:
            with suppress(UnreadableImage):
                return repaired, decoding.load(repaired)
        raise


def _repaired(data: bytes) -> bytes:
    if data.startswith(b"\xff\xd8"):  # if more than the marker is gone, the decoder notices
        return data if data.endswith(_END_OF_JPEG) else data.removesuffix(b"\xff") + _END_OF_JPEG
    if not data.startswith(b"\x89PNG"):
        return data
    kept, start = [data[:8]], 8  # Pillow refuses over a megabyte of text or colour profile
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if data[start + 4 : start + 8] not in _PNG_METADATA:
            kept.append(data[start:end])
        start = end
    return b"".join(kept)
