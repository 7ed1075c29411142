"""The user's image files: finding them, reading them, and the bytes that go in a shard."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from outrigger_data.images import decoding, measurements
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.photos import LOSSY, Photo
from outrigger_data.images.pixel_format import PixelFormat
from outrigger_data.images.rasters import BandStreams
from outrigger_data.images.source_images import OtherBands, Picture, Reading, read_picture
from outrigger_data.images.volumes.file_kinds import kind_by_name
from outrigger_data.limits import LARGEST_IMAGE
from outrigger_data.progress import Skip

TIFF_SUFFIXES = frozenset(
    {".tif", ".tiff", ".btf", ".tf8", ".gtiff", ".geotiff", ".svs", ".ndpi", ".qptiff"}
)
# HEIC and JPEG XL cannot be read, but they are images: they are listed as skipped, not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp"}
    | {".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif", ".heic", ".heif", ".jxl"}
    | TIFF_SUFFIXES
)
# Thumbnails and metadata that macOS archives and Synology servers leave among the photos.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
JPEG_QUALITY = 95
OTHER_BANDS = "other bands"
MEASURED = "images stored losslessly as "
CLIPPED = "images that the range leaves nearly all black or white; see --range and --nodata"


@dataclass(frozen=True)
class BandFiles:
    """A scene that is saved as one file a band."""

    files: dict[str, "Content"]


Content = Path | bytes | Callable[[], bytes] | BandFiles
"""An image's file, or a way for a worker to get it."""


@dataclass(frozen=True)
class Preparation:
    """What is done to each image on its way into a shard."""

    resize: int | None = None
    reading: Reading = field(default_factory=Reading)
    format: PixelFormat | None = None
    """None for a set of photos, even if a few measured images are among them."""

    @property
    def nodata(self) -> float | None:
        return (self.format or self.reading.choices).nodata

    @property
    def has_range(self) -> bool:
        return bool(self.format and self.format.range)

    def levels(self, image: Measurement) -> np.ndarray:
        """Return it as training would show it, or else scaled by itself."""
        count, dtype = image.values.shape[2], image.values.dtype.name
        own = PixelFormat(count, (*range(1, count + 1),), dtype, scale="image", nodata=self.nodata)
        format = self.format or own
        return format.levels(image, format.bands)


@dataclass(frozen=True)
class Probe:
    """An input's image, for the survey of pixels and the search for copies."""

    content: Content
    is_scene: bool = False
    """Whether it will be tiled. Its empty parts are then no part of the data set."""


class Stored(NamedTuple):
    data: bytes
    extension: str
    remarks: tuple[str, ...]


def is_image_name(name: str) -> bool:
    is_named = name[name.rfind(".") :].lower() in SUFFIXES or bool(kind_by_name(name))
    # macOS leaves a `._NAME` of metadata beside each file that it copies to a foreign disk.
    return is_named and not name.startswith("._")


@contextmanager
def skip_if_unreadable(source: str, what: str = "image") -> Iterator[None]:
    try:
        yield
    except OtherBands as error:
        raise Skip(source, OTHER_BANDS, str(error)) from None
    except decoding.UnreadableImage as error:
        raise Skip(source, f"unreadable {what}", str(error)) from None
    except FileNotFoundError:
        raise Skip(source, f"missing {what}", "no such file") from None
    except OSError as error:
        raise Skip(source, f"unreadable {what}", error.strerror or str(error)) from None


def is_on_disk(content: Content) -> bool:
    parts = content.files.values() if isinstance(content, BandFiles) else [content]
    return all(isinstance(part, Path) for part in parts)


def open_file(content: Content) -> IO[bytes]:
    if isinstance(content, BandFiles):
        with ExitStack() as opened:
            streams = {b: opened.enter_context(open_file(f)) for b, f in content.files.items()}
            opened.pop_all()
        return BandStreams(streams)
    if not isinstance(content, Path):
        return io.BytesIO(content if isinstance(content, bytes) else content())
    if content.exists() and not content.is_file():  # reading a named pipe would hang
        raise decoding.UnreadableImage("not a regular file")
    return content.open("rb")


def read_file(content: Content) -> bytes:
    """A scene of several files is known by its first."""
    if isinstance(content, BandFiles):
        content = next(iter(content.files.values()))
    with open_file(content) as stream:
        return stream.read()


def open_picture(content: Content, source: str, preparation: Preparation) -> Picture:
    """The image is decoded in full, to prove that training can."""
    with skip_if_unreadable(source), open_file(content) as stream:
        return read_picture(stream, preparation.reading)


def for_shard(picture: Picture, preparation: Preparation, source: str) -> Stored:
    """An ordinary image keeps its bytes, unless it shrinks. A measured one keeps its values."""
    picture = shrunk(picture, preparation)
    if isinstance(picture, Photo):
        if picture.data is not None:
            return Stored(picture.data, picture.extension, picture.remarks)
        extension = "jpg" if picture.extension in LOSSY else "png"
        return Stored(encode(picture.image, extension), extension, picture.remarks)
    image, remarks = picture.image, (*picture.remarks, MEASURED + picture.image.values.dtype.name)
    if len(data := picture.data or measurements.encode(image)) > LARGEST_IMAGE:
        detail = f"it is over the limit of {LARGEST_IMAGE >> 30} GiB; cut it with --tile"
        raise Skip(source, "unreadable image", detail)
    if preparation.has_range:
        levels = preparation.levels(replace(image, values=image.values[::4, ::4]))
        remarks += (CLIPPED,) * bool((np.abs(levels - 127.5) > 127).mean() > 0.99)
    return Stored(data, measurements.EXTENSION, remarks)


def shrunk(picture: Picture, preparation: Preparation) -> Picture:
    if (size := shrunk_size(picture.size, preparation.resize)) == picture.size:
        return picture
    if isinstance(picture, Photo):
        return replace(
            picture, image=picture.image.resize(size, Image.Resampling.LANCZOS), data=None
        )
    return replace(picture, image=_averaged(picture.image, size, preparation.nodata), data=None)


def _averaged(image: Measurement, size: tuple[int, int], nodata: float | None) -> Measurement:
    """Each pixel is the mean of the values that it covers, or nodata if most of them are."""
    import cv2  # slow to import, seldom needed

    out = np.empty((size[1], size[0], image.values.shape[2]), image.values.dtype)
    missing = np.isnan(image.floats(nodata))
    for band in range(out.shape[2]):
        values, gaps = image.values[..., band], missing[..., band]
        total, share = (
            cv2.resize(plane.astype(float), size, interpolation=cv2.INTER_AREA)
            for plane in (np.where(gaps, 0, values), ~gaps)
        )
        mean = total / np.maximum(share, 0.5)
        out[..., band] = mean if out.dtype.kind == "f" else np.rint(mean)
        if gaps.any():
            out[share < 0.5, band] = values[gaps][0]
    return replace(image, values=out)


def shrunk_size(size: tuple[int, int], short_side: int | None) -> tuple[int, int]:
    if short_side is None or min(size) <= short_side:
        return size
    scale = short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def encode(image: Image.Image, extension: str) -> bytes:
    """Encode the pixels alone: the original's orientation or profile no longer describes them."""
    image.info.clear()
    buffer = io.BytesIO()
    if extension == "jpg":
        image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    elif extension == "webp":
        image.save(buffer, "WEBP", lossless=True, method=0, quality=0)
    else:
        image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
