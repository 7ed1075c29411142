"""Which pages of a TIFF are its bands, its slices and its mask band."""

import io
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import tifffile

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import InMemory, Raster
from outrigger_data.images.tiff_windows import JPEG_COMPRESSIONS, Tiff

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it remarks on every odd tag

_MOST_TRAILING_BANDS = 32


def open_tiff(stream: IO[bytes], frames_as_bands: bool, indices: bool) -> Raster | None:
    stream.seek(0)
    try:
        file: Any = tifffile.TiffFile(stream, name="image.tif")
        page = file.pages.first
        colours = page.photometric.name
    except Exception:  # Pillow may forgive it, or else names the damage
        return None
    # An ImageJ file's palette is a lookup table for display, over measured values.
    if colours == "PALETTE" and file.is_imagej and file.pages.is_multipage and not indices:
        page.photometric, colours = tifffile.PHOTOMETRIC.MINISBLACK, "MINISBLACK"
    has_values = indices or page.bitspersample > 8  # Pillow has no palette that long
    plain = colours in ("MINISBLACK", "MINISWHITE", "RGB") or (has_values and colours == "PALETTE")
    is_jpeg = colours == "YCBCR" and page.compression in JPEG_COMPRESSIONS
    if not (plain or is_jpeg) or page.dtype is None or (page.bitspersample < 8 and not indices):
        count = sum(one.shape == page.shape and not one.keyframe.is_mask for one in file.pages)
        if count > 1:  # Pillow would give the first, without a word
            raise UnreadableImage(f"it has {count} pages; save each as an image")
        return None
    if not file.pages.is_multipage:  # over 4 GB, ImageJ lists only a stack's first page
        is_stack = (file.is_imagej or file.is_shaped) and file.series[0].is_truncated
        frames = file.series[0].size // page.size if is_stack else 1
        return Tiff([page], frames, _mask_band(stream, [], page))
    series = file.series[0]
    outer = dict(zip(series.axes, series.shape[: series.ndim - page.ndim], strict=False))
    if series.axes == "QYX" and (
        series.shape[2] <= min(_MOST_TRAILING_BANDS, min(series.shape[:2]) - 1)
        or (frames_as_bands and may_end_in_bands(series.shape))
    ):
        # tifffile saves a (height, width, bands) array so, unless it is told otherwise.
        decoding.check_pixels(series.shape[0] * series.shape[1])
        return InMemory(series.asarray(), is_rgb=False, alpha=None)
    alike = [one.keyframe for one in alike_series(file.series)] or [page]
    if not outer:
        as_bands = frames_as_bands and page.samplesperpixel == 1
        mask = _mask_band(stream, file.pages, page) if len(alike) == 1 else None
        return Tiff(alike, 1, mask) if as_bands else Tiff([page], len(alike), mask)
    axis = "C" if "C" in outer else next(iter(outer), None) if frames_as_bands else None
    frames = math.prod(outer.values()) * len(alike)
    if axis is None or page.samplesperpixel > 1:
        return Tiff([page], frames)
    stride = math.prod(list(outer.values())[list(outer).index(axis) + 1 :])
    pages = [series[band * stride] for band in range(outer[axis])]
    if any(one is None for one in pages):  # OME-TIFF may keep each channel in a file of its own
        return Tiff([page], frames)
    return Tiff([one.aspage() for one in pages if one is not None], frames // len(pages))


def alike_series(series: list[Any]) -> list[Any]:
    """Pages that were written one by one are each a series, as are a microscope's positions."""
    # tifffile would fill a plane that OME keeps in another file with zeros.
    whole = [one for one in series if None not in one.pages and not one.keyframe.is_mask]
    alike = [one for one in whole if (one.shape, one.dtype) == (whole[0].shape, whole[0].dtype)]
    if any(_is_position(one, whole[0]) for one in whole if all(one is not x for x in alike)):
        raise UnreadableImage("its positions differ in shape or type; save each as its own file")
    return alike


def _is_position(series: Any, first: Any) -> bool:
    """A slide's other series are RGB pictures of its label, or reduced copies."""
    page, full = series.keyframe, first.keyframe
    sides = (page.imagelength, full.imagelength), (page.imagewidth, full.imagewidth)
    is_reduced = all(2 * own <= whole + 1 for own, whole in sides)
    return series.kind == "ome" and page.samplesperpixel == 1 and not is_reduced


def may_end_in_bands(shape: tuple[int, ...]) -> bool:
    """Whether its pages may be the rows of a square hyperspectral image."""
    return shape[0] == shape[1] != shape[2]


def _mask_band(stream: IO[bytes], pages: Iterable[Any], page: Any) -> Raster | None:
    """GDAL keeps it as a further page, or beside the file as `NAME.msk`."""
    masks = [one for one in pages if one.keyframe.is_mask]
    name = getattr(stream, "name", None)
    if not masks and isinstance(name, str) and (beside := Path(f"{name}.msk")).is_file():
        masks = [tifffile.TiffFile(io.BytesIO(beside.read_bytes())).pages.first]
    found = (Tiff([one.aspage()], 1) for one in masks)  # its overviews have masks too
    size = page.imagelength, page.imagewidth
    return next((mask for mask in found if (mask.height, mask.width) == size), None)
