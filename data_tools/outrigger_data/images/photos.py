"""An 8-bit photo: its repairs, and what shows where it is transparent."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage

LOSSY = ("jpg", "webp", "avif")
_END_OF_JPEG = b"\xff\xd9"
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_LIGHT, _DARK = 224, 32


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

    @property
    def size(self) -> tuple[int, int]:
        return self.image.size

    @classmethod
    def of(cls, data: bytes, stored: Image.Image) -> "Photo":
        """`stored` is what `load` made of `data`."""
        turn, (image, as_decoded) = decoding.upright_turn(stored), opaque(stored)
        kept = data if as_decoded else None
        return cls(decoding.turn(image, turn), turn, kept, decoding.extension(stored))


def opaque(stored: Image.Image) -> tuple[Image.Image, bool]:
    """Return it in RGB, and whether that is what `decoding.decode` makes of it."""
    if stored.has_transparency_data:
        rgba = stored.convert("RGBA")
        colours, alpha = np.asarray(rgba)[..., :3], np.asarray(rgba)[..., 3]
        # With hardly a pixel clear or opaque, alpha is a fourth band, such as near-infrared.
        is_band = np.isin(alpha, (0, 255)).mean() < 0.05 or not alpha.any()
        if is_band and np.ptp(colours, (0, 1)).any():
            return rgba.convert("RGB"), False
        if alpha.min() < 255 and (level := _ground_level(colours, alpha)) != 255:
            ground = Image.new("RGBA", rgba.size, (level, level, level))
            return Image.alpha_composite(ground, rgba).convert("RGB"), False
    return decoding.to_rgb(stored), True


def on_ground(colours: np.ndarray, alpha: np.ndarray, premultiplied: bool) -> np.ndarray:
    """Blend uint8 `(height, width, bands)` with the grey that shows through `alpha`."""
    share = alpha[..., None] / np.float32(255)
    every = slice(None, None, max(1, min(alpha.shape) // 512))
    own = colours[every, every]
    own = own / np.maximum(share[every, every], 1e-6) if premultiplied else own
    shown = colours if premultiplied else colours * share
    ground = _ground_level(own, alpha[every, every])
    return np.rint(shown + ground * (1 - share)).clip(0, 255).astype(np.uint8)


def _ground_level(levels: np.ndarray, alpha: np.ndarray) -> int:
    """Return the grey to show where `(height, width, bands)` levels are transparent.

    It is white, as in a viewer, unless most of the picture would vanish on that.
    """
    visible = alpha.sum(dtype=float)
    if alpha[levels.min(axis=2) >= _LIGHT].sum(dtype=float) <= visible * 2 / 3:
        return 255
    return 128 if alpha[levels.max(axis=2) < _DARK].sum(dtype=float) > visible / 20 else 0


def load(data: bytes) -> tuple[bytes, Image.Image]:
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
