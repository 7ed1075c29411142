"""Sampling the pixels of a source's images and scenes, to find the data set's pixel format."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from outrigger_data.convert.image_files import Probe, open_file
from outrigger_data.convert.tiling import Tiling, bounds
from outrigger_data.images import decoding
from outrigger_data.images.measurements import Ranges
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import sampled, survey
from outrigger_data.images.robust_ranges import own_range, some_pixels
from outrigger_data.images.source_images import (
    Measured,
    Picture,
    Reading,
    SourceImage,
    open_unless_photo,
)
from outrigger_data.limits import LARGEST_WHOLE_SCENE
from outrigger_data.progress import Skip

PHOTO = "photo"
MOST_PIECES = 32
_SIDE = 256
"""Of the squares in which a scene is sampled."""


def sample_pixels(reading: Reading, pieces: int, probe: Probe) -> Measured | str | None:
    """Return some pixels, from up to so many pieces of a scene; `PHOTO`; or None if unreadable."""
    most = LARGEST_WHOLE_SCENE if probe.is_scene else decoding.MAX_PIXELS
    # What is wrong with a file is reported when it is written.
    with suppress(decoding.UnreadableImage, OSError, Skip), open_file(probe.content) as stream:
        if not (source := open_unless_photo(stream, reading, most)) or source.is_photo:
            return PHOTO
        if probe.is_scene:
            return _sample_scene(source, pieces)
        whole = _measured(source.read_whole())
        return replace(whole, image=sampled(whole.image))
    return None


def scene_range(source: SourceImage, nodata: float | None) -> Ranges | None:
    """Return the range by which `--scale image` scales all the tiles of a scene alike."""
    if source.is_photo:
        return None
    found = _sample_scene(source, MOST_PIECES)
    return found.image.volume_range or own_range(found.image.floats(nodata))


def format_of(found: Sequence[Measured], choices: PixelChoices) -> PixelFormat | None:
    held = None
    if choices.bands:  # which are all that the samples have
        counts = Counter(one.source_bands for one in found)
        measured = max(counts.most_common(1)[0][0], *choices.bands)
        held = PixelFormat(measured, choices.bands, "")
    return survey((one.image for one in found), choices, held)


def _sample_scene(source: SourceImage, pieces: int) -> Measured:
    """Squares of one value are left out, unless there are no others."""
    boxes = [bounds(piece) for piece in Tiling(_SIDE).pieces(source.raster)]
    parts: list[np.ndarray] = []
    for number in np.random.RandomState(0).permutation(len(boxes)):
        values = (piece := _measured(source.read(boxes[number]))).image.values
        tops, lefts = (range(0, side, _SIDE) for side in values.shape[:2])
        squares = (values[y : y + _SIDE, x : x + _SIDE] for y in tops for x in lefts)
        varied = [some_pixels(one) for one in squares if (one != one[0, 0]).any()]
        if varied:
            pixels = some_pixels(np.concatenate(varied))
            # Nodata goes now, since under a mask its value may differ from piece to piece.
            known = ~np.isnan(replace(piece.image, values=pixels).floats()).all(axis=1)
            parts += [pixels[known]] if known.any() else []
        if len(parts) == pieces:
            break
    image = replace(piece.image, values=np.concatenate(parts)[:, None]) if parts else piece.image
    return replace(piece, image=sampled(image))


def _measured(picture: Picture) -> Measured:
    assert isinstance(picture, Measured)
    return picture
