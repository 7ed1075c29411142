"""A user's image file, whole or by the window, as an 8-bit photo or as a measurement."""

import io
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
from PIL import Image

from outrigger_data.images import decoding, measurements, photos
from outrigger_data.images.decoding import MAX_PIXELS, UnreadableImage
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.photos import LOSSY, Photo
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.images.pixel_survey import fits
from outrigger_data.images.rasters import Box, InMemory, Raster, is_tiff, open_raster
from outrigger_data.limits import LARGEST_SEGMENT, MOST_BANDS

MOST_TRANSLUCENT = 0.25
"""Of the visible pixels. A band tagged as alpha that has more between its ends is a measurement."""
NOT_ALPHA = (
    "images whose last band is tagged as alpha but looks measured, and was left out; see --bands"
)
FIRST_FRAME = "images with further slices or time points, of which the first was used"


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
        raster = self.raster
        if raster.bands > MOST_BANDS:
            raise OtherBands(f"it has {raster.bands:,} bands, over the limit of {MOST_BANDS:,}")
        if raster.frames > 1 and not self.reading.choices.bands:
            raise OtherBands(
                f"it has {raster.frames} pages; shard it from a folder, which makes each an "
                "image, or take them as bands, as in --bands 1 2 3"
            )
        if max(self.bands) > raster.bands:
            raise OtherBands(f"--bands names band {max(self.bands)}, and it has {raster.bands}")

    @property
    def bands(self) -> tuple[int, ...]:
        """Those that are read, counted from 1."""
        raster, given = self.raster, self.reading.choices.bands
        is_grey = raster.bands == 1 or raster.alpha == 1
        return (1,) if is_grey and given == (1, 2, 3) else given or (*range(1, raster.bands + 1),)

    def read(self, box: Box) -> Picture:
        raster, bands, reading = self.raster, self.bands, self.reading
        if box.height * box.width * len(bands) * raster.dtype.itemsize > LARGEST_SEGMENT:
            raise UnreadableImage(
                f"its values are over the limit of {LARGEST_SEGMENT >> 30} GiB; cut it with --tile"
            )
        image = measurements.measure(raster, box, bands)
        remarks = (FIRST_FRAME,) * (raster.frames > 1)
        if self.stored:
            whole = self.stored.volume_range
            whole = whole and tuple(whole[band - 1] for band in bands)
            image = replace(
                self.stored, values=image.values, is_rgb=image.is_rgb, volume_range=whole
            )
        if raster.alpha is not None and not reading.choices.bands and reading.bands != raster.bands:
            image, remarks = self._without_alpha(image)
        reading.check(count := image.values.shape[2])
        is_shown = bands[:count] in ((1,), (1, 2, 3)) and (
            raster.is_rgb if count == 3 and raster.bands > 3 else raster.bands <= count + 1
        )
        is_photo = is_shown and image.values.dtype == np.uint8 and not self.stored
        if not is_photo or reading.measures(image.nodata):
            own = raster.bands if reading.choices.bands else count
            return Measured(image, raster.turn, None, own, remarks)
        pixels = 255 - image.values if image.inverted else image.values
        shown = Image.fromarray(pixels[..., 0] if count == 1 else pixels)
        return Photo(shown, raster.turn, None, "jpg" if raster.lossy else "png", remarks)

    def _without_alpha(self, image: Measurement) -> tuple[Measurement, tuple[str, ...]]:
        """A band that only carries the tag is kept, unless the other images lack it."""
        colours, alpha = image.values[..., :-1], image.values[..., -1]
        opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
        visible = np.count_nonzero(alpha)
        translucent = visible - np.count_nonzero(alpha == opaque)
        rest = replace(image, values=colours)
        # Where all that is visible has one colour, the alpha band holds the picture.
        if translucent > MOST_TRANSLUCENT * visible and np.ptp(colours[alpha != 0], 0).any():
            return (image, ()) if self.reading.bands is None else (rest, (NOT_ALPHA,))
        if alpha.dtype != np.uint8:
            return masked(rest, alpha == 0, self.reading.choices.nodata), ()
        colours = 255 - colours if image.inverted else colours
        blended = photos.on_ground(colours, alpha, self.raster.premultiplied)
        return replace(image, values=blended, inverted=False), ()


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
    decoding.check_pixels(source.raster.height * source.raster.width)
    picture = source.read(source.raster.whole)
    if source.stored and source.bands == (*range(1, source.raster.bands + 1),):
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
    raster = open_raster(stream, given is not None, most_pixels)
    if raster and not raster.is_ordinary:
        return SourceImage(raster, reading)
    if not reading.measures(raster and raster.nodata) and (
        given is None or (given == (1, 2, 3) and (raster or _is_opaque(stream)))
    ):
        return None
    return SourceImage(raster or _decoded(stream, reading), reading)


def stored_size(data: bytes) -> tuple[tuple[int, int], Image.Transpose | None]:
    """Return the width and height before the image is turned upright, and that turn."""
    if raster := open_raster(io.BytesIO(data)):
        return (raster.width, raster.height), raster.turn
    stored = photos.load(data)[1]
    return stored.size, decoding.upright_turn(stored)


def masked(image: Measurement, missing: np.ndarray, nodata: float | None) -> Measurement:
    """Return it with nodata at these `(height, width)` pixels. The other values stay exact."""
    if not missing.any():
        return image
    values, fill = image.values, image.nodata if nodata is None else nodata
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype)
        if fill is None and values.dtype.itemsize < 8:
            free = (end for end in (limits.min, limits.max) if not (values[~missing] == end).any())
            fill = next(free, None)
        if fill is not None and limits.min <= fill <= limits.max and fill == int(fill):
            values = np.where(missing[..., None], values.dtype.type(fill), values)
            return replace(image, values=values, nodata=float(fill))
    return replace(image, values=np.where(missing[..., None], np.nan, image.floats(nodata)))


def _is_opaque(stream: IO[bytes]) -> bool:
    stream.seek(0)
    return photos.load(stream.read())[1].mode != "RGBA"


def _decoded(stream: IO[bytes], reading: Reading) -> Raster:
    stream.seek(0)
    stored = photos.load(stream.read())[1]
    if not (reading.choices.bands and stored.mode in ("RGBA", "LA")):
        image = stored if stored.mode == "L" else photos.opaque(stored)[0]
    else:
        image = stored
    lossy = decoding.extension(stored) in LOSSY
    return InMemory(np.asarray(image), lossy=lossy, turn=decoding.upright_turn(stored))
