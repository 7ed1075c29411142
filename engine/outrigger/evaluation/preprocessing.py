"""One image to an encoder's input, exactly as sharding it and then embedding it would."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from outrigger.data.decoding import Source, has_levels, in_format
from outrigger.data.evaluation_batches import CentreCrop, WholeImage
from outrigger.data.pixel_formats import for_image
from outrigger.data.rgb_pictures import rgb_picture
from outrigger.data.scaled_shards import ModelPixels, as_format
from outrigger.models.encoder_spec import EncoderSpec
from outrigger_data.convert.image_files import Content, Preparation, for_shard, open_file
from outrigger_data.errors import UserError
from outrigger_data.images import measurements
from outrigger_data.images.decoding import UnreadableImage, to_rgb
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.photos import LOSSY
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.scaling import Scaling
from outrigger_data.images.source_images import (
    Measured,
    OtherBands,
    Picture,
    Reading,
    read_picture,
)
from outrigger_data.images.volumes import dicom
from outrigger_data.paths import with_home

log = logging.getLogger(__name__)

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


class ModelImage(NamedTuple):
    pixels: np.ndarray
    """uint8 RGB, or float32 levels, `(H, W, bands)`."""
    format: PixelFormat | None
    has_own_range: bool
    """Whether it was scaled by itself only because nothing gave a range."""

    @property
    def picture(self) -> np.ndarray:
        return rgb_picture(self.pixels, self.format)


@dataclass(frozen=True)
class Preprocessing:
    """Pick the model's bands and scale them by its ranges; then resize, crop and normalise."""

    spec: EncoderSpec
    crop_pct: float
    choices: PixelChoices = field(default_factory=PixelChoices)
    """For a model without a pixel format."""
    whole: WholeImage | None = None
    """A segmenter's, which takes the place of the centre crop."""

    def __call__(
        self, image: str | os.PathLike[str] | bytes | Image.Image | np.ndarray
    ) -> torch.Tensor:
        """Return fp32 `(C, size, size)`, on the CPU. An array is `(H, W)` or `(H, W, bands)`."""
        content = with_home(image) if isinstance(image, str | os.PathLike) else _encoded(image)
        read = read_for_model(content, self.spec, self.choices)
        if read.has_own_range:
            _warn_of_own_ranges()
        to_view = self.whole or CentreCrop(self.spec.cropsize, self.crop_pct)
        return normalised(to_view(read.pixels, 0), self.spec)


def normalised(view: np.ndarray, spec: EncoderSpec) -> torch.Tensor:
    """From `(H, W, C)` levels to the encoder's input. A grey model takes a repeated band once."""
    pixels = torch.tensor(view[..., : spec.channels]).permute(2, 0, 1)
    mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (spec.mean, spec.std))
    return torch.addcmul(-mean / std, pixels, 1 / (255 * std)).contiguous()


def read_for_model(content: Content, spec: EncoderSpec, choices: PixelChoices) -> ModelImage:
    """Read a file in the model's pixel format. Without one, the image is a data set by itself."""
    name = str(content) if isinstance(content, os.PathLike) else "this image"
    with _naming(name), open_file(content) as stream:
        if stream.read(132)[128:] == b"DICM":
            return for_model(_read_dicom(stream), None, spec, choices, name)
        picture, _, bands = read_as_trained(partial(read_picture, stream), spec.trained_on, choices)
        return for_model(picture, bands, spec, choices, name)


def for_model(
    picture: Picture,
    bands: tuple[int, ...] | None,
    spec: EncoderSpec,
    choices: PixelChoices,
    name: str,
) -> ModelImage:
    """Apply the model's pixel format. `bands` are those that were read, if not all."""
    own = spec.pixel_format
    if not isinstance(picture, Measured):
        format = for_image(own, None, None, name, choices, spec.channels)
        is_kept = picture.data is not None or picture.extension not in LOSSY  # by a shard
        if is_kept and not has_levels(format):
            return ModelImage(np.asarray(to_rgb(picture.image)), format, False)
        stored = in_format(for_shard(picture, Preparation(), name).data, format)
        return ModelImage(Source(stored).decode()[0], format, False)
    image = picture.image
    bands = bands or tuple(range(1, image.values.shape[2] + 1))
    rgb = (bands[0], bands[1], bands[2]) if image.is_rgb and len(bands) > 3 else None
    held = PixelFormat(picture.source_bands, bands, image.values.dtype.name, rgb)
    if isinstance(old := spec.trained_on, Scaling):
        own = as_format(old, held)
    format = for_image(own, image, held, name, choices, spec.channels)
    assert format
    is_given = format == own or choices.range or choices.scale or format.dtype == "uint8"
    if not is_given and image.volume_range:  # the slices of a volume, or a scene's parts, share it
        format = replace(format, scale="image", range=None)
    levels = format.levels(image, bands)
    pixels = rgb_picture(levels, format) if format.is_photos else levels
    return ModelImage(pixels, format, not is_given)


def read_as_trained(
    read: Callable[[Reading], Picture], own: ModelPixels, choices: PixelChoices
) -> tuple[Picture, Reading, tuple[int, ...] | None]:
    """Read a file as the model's training images were read.

    Also return how that is, and the bands that were read, if not all.
    """
    if isinstance(own, Scaling) and own.bands:
        with suppress(OtherBands):
            return read(reading := Reading(PixelChoices(own.bands))), reading, own.bands
    if isinstance(own, PixelFormat):
        if own.dtype == "uint8":  # such a file is a photo, unless a flag says otherwise
            choices = PixelChoices(rgb=own.rgb, scale=own.scale, nodata=own.nodata)
        # Naming the instrument's bands takes pages and an alpha band as bands, as `shard` does.
        reading = Reading(replace(choices, bands=tuple(range(1, own.measured + 1))))
        with suppress(OtherBands):
            picture = read(reading)
            if isinstance(picture, Measured) and picture.source_bands == own.measured:
                return picture, reading, None
    picture = read(reading := Reading(choices))
    is_grey = isinstance(picture, Measured) and picture.image.values.shape[2] == 1
    return picture, reading, None if is_grey and choices.bands == (1, 2, 3) else choices.bands


def _read_dicom(stream: IO[bytes]) -> Measured:
    stream.seek(0)
    image, *others = dicom.stacked(dicom.read_frames(stream))[0].slices()
    if others:
        raise UnreadableImage(f"it has {len(others) + 1} frames; shard it, and use `embed`")
    return Measured(image, None, None, image.values.shape[2])


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnreadableImage as error:
        raise UserError(f"{name} is not a readable image ({error}); leave it out") from error


@cache
def _warn_of_own_ranges() -> None:
    log.warning(
        "the model has no range for these images, so `preprocess` scales each by itself; give "
        "`load` a range, or range_from with their shards or embeddings"
    )


def _encoded(image: bytes | Image.Image | np.ndarray) -> bytes:
    """Return a lossless file of the pixels, so that they are read as any other image is."""
    if isinstance(image, bytes):
        return image
    if isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.dtype.kind in "iuf":
        values = np.atleast_3d(image)
        if values.size and (values.dtype != np.uint8 or values.shape[2] not in (1, 3, 4)):
            return measurements.encode(Measurement(values))
        image = values[..., 0] if values.shape[2] == 1 else values
    try:
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
        upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
        upright.save(file, "PNG" if upright.mode in PNG_MODES else "TIFF", compress_level=0)
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"preprocess cannot read this {type(image).__name__}; give a path, a file's bytes, a "
            "PIL image, or a NumPy array of (H, W) or (H, W, bands) values"
        ) from None
    return file.getvalue()
