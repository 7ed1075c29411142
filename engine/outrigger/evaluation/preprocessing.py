"""One image to an encoder's input, exactly as sharding it and then embedding it would."""

import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from outrigger.data.evaluation_batches import CentreCrop
from outrigger.models.encoder_spec import EncoderSpec
from outrigger_data.convert.image_files import Content, Preparation, for_shard, open_file
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.photos import Photo
from outrigger_data.images.source_images import Reading, read_picture
from outrigger_data.paths import with_home

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclass(frozen=True)
class Preprocessing:
    """Scale 16-bit values and pick bands as the model's shards did, resize, crop and normalise."""

    spec: EncoderSpec
    crop_pct: float

    def __call__(
        self, image: str | os.PathLike[str] | bytes | Image.Image | np.ndarray
    ) -> torch.Tensor:
        """Return fp32 `(3, size, size)`, on the CPU. An array is `(H, W)` or `(H, W, 3)`."""
        content = with_home(image) if isinstance(image, str | os.PathLike) else _encoded(image)
        stored = for_shard(read_scaled(content, self.spec.scaling), Preparation(), "")
        crop = torch.tensor(CentreCrop(self.spec.cropsize, self.crop_pct)(stored.data, 0))
        mean, std = (torch.tensor(x).view(3, 1, 1) for x in (self.spec.mean, self.spec.std))
        return torch.addcmul(-mean / std, crop.permute(2, 0, 1), 1 / (255 * std)).contiguous()


def read_scaled(content: Content, stored: dict[str, Any] | None) -> Photo:
    """`stored` is the encoder's scaling. Without a range, a 16-bit image gets its own."""
    try:
        with open_file(content) as stream:
            return read_picture(stream, Reading())
    except UnreadableImage as error:
        name = content if isinstance(content, os.PathLike) else "this"
        raise UserError(f"{name} is not a readable image ({error}); leave it out") from error


def _encoded(image: bytes | Image.Image | np.ndarray) -> bytes:
    """Return a lossless file of the pixels, so that they are read as any other image is."""
    if isinstance(image, bytes):
        return image
    try:
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
    except (AttributeError, TypeError):
        raise UserError(
            f"preprocess cannot read this {type(image).__name__}; give a path, a file's bytes, a "
            "PIL image, or a NumPy array of (H, W) values or of (H, W, 3) uint8"
        ) from None
    upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
    upright.save(file, "PNG" if upright.mode in PNG_MODES else "TIFF", compress_level=0)
    return file.getvalue()
