"""`.npy` files: an image, an image of several bands, or a volume, as the array's shape tells."""

import math
from typing import IO

import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.numpy_arrays import read_header
from outrigger_data.images.rasters import reading
from outrigger_data.images.volumes.volume import Volume, check_size, with_axes

FEW_BANDS, MANY_BANDS = 4, 16
"""An axis no longer than the first holds bands wherever it lies, and than the second if last."""


class UnclearAxes(UnreadableImage):
    """The shape could be an image's with bands, or a volume's."""


def read_npy(stream: IO[bytes], axes: str | None = None, has_bands: bool = False) -> Volume:
    """`has_bands` says that the user named bands, so that an unclear axis holds them."""
    with reading():
        shape, _, dtype = read_header(stream)
        if len(shape) < 2 or 0 in shape:
            raise UnreadableImage(f"the array's shape is {shape}, which is no image's")
        check_size(math.prod(shape) * dtype.itemsize)
        axes = checked_axes(axes, shape) if axes and len(shape) > 2 else _axes(shape, has_bands)
        stream.seek(0)
        values = with_axes(np.lib.format.read_array(stream, allow_pickle=False), axes)
    return Volume(values=values, is_rgb=values.shape[4] == 3)


def checked_letters(typed: object) -> str:
    axes = str(typed).upper()
    if len(set(axes)) < len(axes) or not set("YX") <= set(axes) <= set("TZCYX"):
        raise ValueError("it needs Y and X, and may have T, Z and C, each once")
    return axes


def checked_axes(axes: str, shape: tuple[int, ...]) -> str:
    if len(axes) != len(shape):
        raise UnreadableImage(f"--axes {axes} has {len(axes)} letters, and its shape is {shape}")
    return axes


def _axes(shape: tuple[int, ...], has_bands: bool) -> str:
    if len(shape) == 2:
        return "YX"
    outer, (first, middle, last) = "T" * (len(shape) - 3), shape[-3:]
    is_last_shortest = last < min(first, middle)
    if is_last_shortest and last <= MANY_BANDS:
        return outer + "YXC"
    if first <= FEW_BANDS:
        return outer + "CYX"
    is_last_odd = is_last_shortest or first == middle != last
    if has_bands:
        return outer + ("YXC" if is_last_odd else "CYX")
    if first > MANY_BANDS and not is_last_odd:
        return outer + "ZYX"
    slices, bands = ("YXZ", "YXC") if is_last_odd else ("ZYX", "CYX")
    raise UnclearAxes(
        f"its shape is {shape}; give `--axes {outer}{slices}` if it has "
        f"{last if is_last_odd else first} slices, or `--axes {outer}{bands}` if those are bands"
    )
