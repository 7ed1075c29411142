"""An image saved by NumPy, as other tools' tars hold them."""

import math
from typing import IO

import numpy as np

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage

NPY = b"\x93NUMPY"


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether it is in Fortran order, and the type, which is a number's."""
    stream.seek(0)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    formats = np.lib.format
    header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, is_fortran, dtype = header(stream)
    if dtype.kind not in "buifc":
        raise UnreadableImage(f"the array holds {dtype.name}, not numbers")
    return shape, is_fortran, dtype


def read_npy(stream: IO[bytes], most_pixels: int) -> np.ndarray:
    """Return `(height, width, bands)`. Nothing is unpickled."""
    shape, is_fortran, dtype = read_header(stream)
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise UnreadableImage(f"the array's shape is {shape}; an image has 2 or 3 axes")
    is_first = len(shape) == 3 and _has_bands_first(*shape)
    decoding.check_pixels(math.prod(shape[is_first : is_first + 2]), most_pixels)
    data = stream.read()  # the header may promise more than there is
    values = np.frombuffer(data, dtype, math.prod(shape))
    values = values.reshape(shape, order="F" if is_fortran else "C")
    return np.moveaxis(values, 0, -1) if is_first else np.atleast_3d(values)


def _has_bands_first(first: int, middle: int, last: int) -> bool:
    """The bands are the shorter end, unless both are long and only one reading is square.

    So a hyperspectral chip of 64 x 64 x 200 has 200 bands.
    """
    if min(first, last) > 4 and (first == middle) != (middle == last):
        return middle == last
    return first < last
