"""TIFF stacks, plain, ImageJ or OME: channels are bands, and depth and time are slices."""

import math
from typing import IO

import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import upright
from outrigger_data.images.rasters import is_tiff, open_raster, reading
from outrigger_data.images.volumes.numpy_arrays import UnclearAxes, checked_axes
from outrigger_data.images.volumes.volume import Volume, check_size, with_axes


def is_stack(stream: IO[bytes], pages_as_bands: bool, has_axes: bool) -> bool:
    """With `has_axes`, what would be bands may be slices too."""
    raster = open_raster(stream, pages_as_bands and not has_axes) if is_tiff(stream) else None
    return raster is not None and (raster.frames > 1 or (has_axes and raster.bands > 1))


def read_stack(stream: IO[bytes], axes: str | None = None, is_mask: bool = False) -> Volume:
    """A mask keeps palette indices.

    `axes` replaces as many of the file's own: tifffile calls an ImageJ stack's slices channels.
    """
    import tifffile  # slow to import

    from outrigger_data.images.tiff_layouts import alike_series, may_end_in_bands

    if (first := open_raster(stream, indices=is_mask)) is None:
        raise UnreadableImage("its pages hold neither grey values nor RGB")
    if is_mask and first.lossy:
        raise UnreadableImage("JPEG changes the values; save the masks without loss")
    stream.seek(0)
    with reading(), tifffile.TiffFile(stream, name="image.tif") as file:
        if not (alike := alike_series(file.series)):
            raise UnreadableImage("some of its planes lie in other files; save it as one OME-TIFF")
        check_size(len(alike) * math.prod(alike[0].shape) * alike[0].dtype.itemsize)
        parts = [one.asarray(maxworkers=1) for one in alike]
        values, own = parts[0], alike[0].axes
        if len(parts) > 1:
            values, own = np.stack(parts), "I" + own
        is_named = is_mask or bool(set(own) & set("ZTC"))
        if axes and values.ndim > 2 and own[-1] != "S" and (len(axes) == len(own) or not is_named):
            own = checked_axes(axes, values.shape)
        elif own == "QYX" and not is_mask and may_end_in_bands(values.shape):
            raise UnclearAxes(
                f"its shape is {values.shape}; give `--axes ZYX` if it has {len(values)} slices, "
                f"or `--axes YXC` if it has {values.shape[2]} bands"
            )
        values = np.moveaxis(upright(np.moveaxis(with_axes(values, own), 0, 2), first.turn), 2, 0)
    has_samples = "S" in own
    may_have_alpha = has_samples and not is_mask and values.shape[4] == first.bands
    return Volume(
        values=values[..., : first.measured_bands] if may_have_alpha else values,
        nodata=first.nodata,
        is_rgb=first.is_rgb and has_samples,
        inverted=first.inverted,
    )
