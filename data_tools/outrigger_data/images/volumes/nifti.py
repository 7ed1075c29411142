"""NIfTI-1 and NIfTI-2 files, plain or gzipped, through nibabel."""

import gzip
import logging
import math
from typing import IO, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import reading
from outrigger_data.images.volumes.volume import Volume, check_size
from outrigger_data.images.volumes.voxel_values import looks_like_ct, rescaled, untagged_padding

_COARSER = 1.1
"""Voxels are cubic, and so cut into axial slices, unless one side is so much longer."""
_HEADER_BYTES = 540


def read_nifti(stream: IO[bytes], fourth_as_bands: bool = False) -> Volume:
    with reading():
        image, file = open_nifti(stream)
        proxy = image.dataobj
        check_size(math.prod(proxy.shape) * proxy.dtype.itemsize)
        stored = proxy.get_unscaled()
        file.read(1)  # gzip checks its CRC only at the end
        shape = (*stored.shape, 1, 1, 1)[:4]
        values = stored.reshape(*shape, -1, order="F")
        if is_rgb := values.dtype.names is not None:
            values = structured_to_unstructured(values[..., 0])[..., :3]
        elif values.dtype.kind == "c":  # complex MR is viewed as its magnitude
            values = np.abs(values)
        values = rescaled(values, float(proxy.slope), float(proxy.inter))
        if fourth_as_bands:
            values = values.reshape(*shape[:3], 1, -1)
        header, affine = image.header, image.affine
        is_placed = bool(header["sform_code"] or header["qform_code"])
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine) < 4:
            affine = np.eye(4)
        is_ct = looks_like_ct(values)
        return Volume(
            values=values,
            axis=_coarsest_axis(affine, shape[:3]),
            affine=affine,
            is_placed=is_placed and not np.array_equal(affine, np.eye(4)),
            nodata=untagged_padding(values) if is_ct else None,
            is_rgb=is_rgb,
            scale="set" if is_ct else "image",
        )


def open_nifti(stream: IO[bytes]) -> tuple[Any, Any]:
    """Return nibabel's image, whose voxels are still unread, and the file that it reads."""
    import nibabel  # slow to import

    nibabel.imageglobals.logger.setLevel(logging.CRITICAL)  # it prints each repair of a header
    is_gzip = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    file: Any = gzip.GzipFile(fileobj=stream) if is_gzip else stream
    head = file.read(_HEADER_BYTES)
    file.seek(0)
    kinds = nibabel.Nifti1Image, nibabel.Nifti2Image
    if kind := next((one for one in kinds if one.header_class.may_contain_header(head)), None):
        return kind.from_file_map(kind.make_file_map({"image": file}), mmap=False), file
    raise UnreadableImage("it has no NIfTI header" if head else "the file is empty")


def _coarsest_axis(affine: np.ndarray, shape: tuple[int, ...]) -> int:
    from nibabel import io_orientation

    if 1 in shape:
        return 2 - shape[::-1].index(1)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    coarse = np.flatnonzero(spacing * _COARSER >= spacing.max())
    return int(coarse[io_orientation(affine)[coarse, 0].argmax()])
