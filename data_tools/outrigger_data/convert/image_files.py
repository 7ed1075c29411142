"""The user's image files: finding them, reading them, and the bytes that go in a shard."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.photos import LOSSY, Photo, read_photo
from outrigger_data.images.scaling import Scaling, UnclearBands
from outrigger_data.progress import Skip

# HEIC and JPEG XL cannot be read, but they are images: they are listed as skipped, not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp"}
    | {".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".avif", ".heic", ".heif", ".jxl"}
    | {".btf", ".tf8", ".gtiff", ".geotiff", ".svs", ".ndpi", ".qptiff"}  # all of them TIFF
)
# Thumbnails and metadata that macOS archives and Synology servers leave among the photos.
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
JPEG_QUALITY = 95
UNCLEAR_BANDS = "unclear bands"

Content = Path | bytes | Callable[[], bytes]
"""An image's file, or a way for a worker to get it."""


@dataclass(frozen=True)
class Preparation:
    """What is done to each image on its way into a shard."""

    resize: int | None = None
    scaling: Scaling = field(default_factory=Scaling)


class Stored(NamedTuple):
    data: bytes
    extension: str


def is_image_name(name: str) -> bool:
    # macOS leaves a `._NAME` of metadata beside each file that it copies to a foreign disk.
    return name[name.rfind(".") :].lower() in SUFFIXES and not name.startswith("._")


@contextmanager
def skip_if_unreadable(source: str, what: str = "image") -> Iterator[None]:
    try:
        yield
    except UnclearBands as error:
        raise Skip(source, UNCLEAR_BANDS, str(error)) from None
    except decoding.UnreadableImage as error:
        raise Skip(source, f"unreadable {what}", str(error)) from None
    except FileNotFoundError:
        raise Skip(source, f"missing {what}", "no such file") from None
    except OSError as error:
        raise Skip(source, f"unreadable {what}", error.strerror or str(error)) from None


def open_file(content: Content) -> IO[bytes]:
    if not isinstance(content, Path):
        return io.BytesIO(content if isinstance(content, bytes) else content())
    if content.exists() and not content.is_file():  # reading a named pipe would hang
        raise decoding.UnreadableImage("not a regular file")
    return content.open("rb")


def read_file(content: Content) -> bytes:
    with open_file(content) as stream:
        return stream.read()


def open_photo(content: Content, source: str, scaling: Scaling) -> Photo:
    """The image is decoded in full, to prove that training can."""
    with skip_if_unreadable(source), open_file(content) as stream:
        return read_photo(stream, scaling)


def for_shard(photo: Photo, resize: int | None) -> Stored:
    """An ordinary image keeps its bytes, unless it shrinks."""
    image, size = photo.image, shrunk_size(photo.image.size, resize)
    if size != image.size:
        image = image.resize(size, Image.Resampling.LANCZOS)
    elif photo.data is not None:
        return Stored(photo.data, photo.extension)
    extension = "jpg" if photo.extension in LOSSY else "png"
    return Stored(encode(image, extension), extension)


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
