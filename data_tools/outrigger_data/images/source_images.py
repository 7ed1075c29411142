"""A user's image file, whole or by the window, as an 8-bit photo or as a measurement."""

import io
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO

import numpy as np
from PIL import Image

from outrigger_data.images import decoding, measurements, photos
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.photos import LOSSY, Photo
from outrigger_data.images.pixel_format import PixelChoices, picked
from outrigger_data.images.pixel_survey import fits
from outrigger_data.images.rasters import Box, InMemory, Raster, check_size, is_tiff, open_raster
from outrigger_data.limits import MOST_BANDS

NOT_ALPHA = (
    "images whose last band is tagged as alpha but looks measured, and was left out; see --bands"
)


class OtherBands(UnreadableImage):
    """The file lacks the bands that were asked for, or that the rest of its data set has."""


@dataclass(frozen=True)
class Measured:
    image: Measurement
    turn: Image.Transpose | None
    """What made it upright."""
    data: bytes | None
    """A file that `measurements.decode` turns into this image, if there is one already."""
    source_bands: int
    """How many it had before `--bands`."""
    remarks: tuple[str, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        return self.image.values.shape[1], self.image.values.shape[0]


Picture = Photo | Measured


@dataclass(frozen=True)
class Reading:
    """How a data set's files are read."""

    choices: PixelChoices = field(default_factory=PixelChoices)
    bands: int | None = None
    """How many the set's files have, once that is known. Photos have three."""

    def measures(self, nodata: float | None) -> bool:
        """Whether an 8-bit image with this tag needs a pixel format. A fill of 0 is black as is."""
        given = self.choices
        fill = nodata if given.nodata is None else given.nodata
        return given.scale == "image" or given.rgb not in (None, (1, 2, 3)) or 0 < (fill or 0) < 256

    def check(self, bands: int) -> None:
        if not (self.bands is None or self.choices.bands or fits(bands, self.bands)):
            raise OtherBands(
                f"it has {bands} band{'s' * (bands > 1)}, and the other images have {self.bands}; "
                "shard each kind by itself, or name with --bands those that all have"
            )


@dataclass(frozen=True)
class SourceImage:
    raster: Raster
    reading: Reading
    stored: Measurement | None = None
    """The whole image with its facts, if the file is a shard's TIFF already."""

    def __post_init__(self) -> None:
        if (count := self.count) > MOST_BANDS:
            raise OtherBands(f"it has {count:,} bands, over the limit of {MOST_BANDS:,}")
        if max(self.bands) > count:
            raise OtherBands(f"--bands names band {max(self.bands)}, and it has {count}")
        self.reading.check(len(self.bands))

    @property
    def count(self) -> int:
        return self.raster.bands if self.raster.palette is None else 3

    @cached_property
    def bands(self) -> tuple[int, ...]:
        """Those that are kept, counted from 1. The set decides on a band tagged as alpha."""
        raster, usual = self.raster, self.reading.bands
        if given := self.reading.choices.bands:
            is_grey = self.count == 1 or raster.alpha == 1
            return (1,) if is_grey and given == (1, 2, 3) else given
        has_extra = raster.is_transparent if usual is None else usual != self.count
        return tuple(range(1, self.count + 1 - (raster.alpha is not None and has_extra)))

    @property
    def is_photo(self) -> bool:
        """Whether it is 8-bit grey or RGB as it stands, so that it needs no pixel format."""
        raster, bands = self.raster, self.bands
        if (
            self.stored
            or raster.mask
            or not raster.is_8_bit
            or self.reading.measures(raster.nodata)
        ):
            return False
        if bands == (1, 2, 3):
            return raster.is_rgb or self.count == 3
        return bands == (1,) and (self.count == 1 or raster.alpha == 1)

    def read_whole(self) -> Picture:
        check_size(self.raster.height, self.raster.width, len(self.bands), self.raster.dtype)
        return self.read(self.raster.whole)

    def read(self, box: Box) -> Picture:
        raster, bands, is_chosen = self.raster, self.bands, bool(self.reading.choices.bands)
        has_alpha = not is_chosen and len(bands) < self.count
        remarks = (NOT_ALPHA,) if has_alpha and not raster.is_transparent else ()
        if self.is_photo:
            blends = has_alpha and raster.is_transparent
            extension = "jpg" if raster.lossy else "png"
            return Photo(self._shown(box, blends), raster.turn, None, extension, remarks)
        if self.stored:
            window = self.stored.values[box.top :, box.left :][: box.height, : box.width]
            image = picked(replace(self.stored, values=window), [band - 1 for band in bands])
        else:
            image = measurements.measure(raster, box, bands)
        return Measured(image, raster.turn, None, self.count if is_chosen else len(bands), remarks)

    def _shown(self, box: Box, blends: bool) -> Image.Image:
        raster, count = self.raster, len(self.bands)
        # Unless it is read as a band, an alpha band makes nodata of what it hides.
        read = (*self.bands, self.count) if raster.is_transparent else self.bands
        values = measurements.measure(raster, box, read).values
        pixels = 255 - values[..., :count] if raster.inverted else values[..., :count]
        if blends:
            pixels = photos.on_ground(pixels, values[..., -1], raster.premultiplied)
        return Image.fromarray(pixels[..., 0] if count == 1 else pixels)


def read_picture(stream: IO[bytes], reading: Reading) -> Picture:
    """An image that is stored as it came has its file as `data`."""
    source = open_unless_photo(stream, reading)
    if source is None:
        stream.seek(0)
        try:
            photo = Photo.of(*photos.load(stream.read()))
        except UnreadableImage:
            if not (raster := open_raster(stream)):  # else it may be a codec that Pillow lacks
                raise
            source = SourceImage(raster, reading)
        else:
            if reading.bands != 1:  # photos and grey measurements both give three channels
                reading.check(3)
            return photo
    picture = source.read_whole()
    if source.stored and source.bands == (*range(1, source.count + 1),):
        stream.seek(0)
        return replace(picture, data=stream.read())
    return picture


def open_source(stream: IO[bytes], reading: Reading, most_pixels: int = MAX_PIXELS) -> SourceImage:
    """Open an image of any format, to read windows of it."""
    return open_unless_photo(stream, reading, most_pixels) or SourceImage(
        open_raster(stream) or _decoded(stream, reading), reading
    )


def open_unless_photo(
    stream: IO[bytes], reading: Reading, most_pixels: int = MAX_PIXELS
) -> SourceImage | None:
    """None is an ordinary 8-bit photo that no flag changes. Only its header has been read."""
    stream.seek(0)
    head, given = stream.read(1 << 16), reading.choices.bands
    is_ours = is_tiff(io.BytesIO(head)) and measurements.SOFTWARE.encode() in head
    if is_ours and (stored := measurements.decode(head + stream.read())):
        return SourceImage(
            InMemory(stored.values, is_rgb=stored.is_rgb, alpha=None), reading, stored
        )
    raster = open_raster(stream, reading.choices.names_bands, most_pixels)
    if raster and (raster.alpha is not None or not raster.is_ordinary):
        return SourceImage(raster, reading)
    if not reading.measures(None) and (given is None or _keeps_all(given, stream, raster)):
        return None
    return SourceImage(raster or _decoded(stream, reading), reading)


def stored_size(
    stream: IO[bytes], pages_as_bands: bool
) -> tuple[tuple[int, int], Image.Transpose | None]:
    """Return the width and height before the image is turned upright, and that turn."""
    if raster := open_raster(stream, pages_as_bands):
        return (raster.width, raster.height), raster.turn
    stream.seek(0)
    stored = photos.load(stream.read())[1]
    return stored.size, decoding.upright_turn(stored)


def _keeps_all(bands: tuple[int, ...], stream: IO[bytes], raster: Raster | None) -> bool:
    """Whether `--bands` leaves a photo as it is."""
    if bands not in ((1,), (1, 2, 3)):
        return False
    stream.seek(0)
    mode = photos.load(stream.read())[1].mode if raster is None else "RGB" if raster.is_rgb else "L"
    return mode == "L" if bands == (1,) else mode != "RGBA"


def _decoded(stream: IO[bytes], reading: Reading) -> Raster:
    stream.seek(0)
    stored = photos.load(stream.read())[1]
    as_stored = stored.mode == "L" and not stored.has_transparency_data
    if reading.choices.bands:
        as_stored = stored.mode in ("RGBA", "LA")
    image = stored if as_stored else photos.opaque(stored)[0]
    lossy = decoding.extension(stored) in LOSSY
    values = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    for top in range(0, image.height, 256):  # np.asarray of a whole scene makes two copies
        rows = image.crop((0, top, image.width, min(top + 256, image.height)))
        values[top : top + 256] = np.atleast_3d(np.asarray(rows))
    return InMemory(values, lossy=lossy, turn=decoding.upright_turn(stored))
