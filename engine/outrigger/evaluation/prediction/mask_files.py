"""Masks in the values of the user's own, and in a format that suits their input."""

import gzip
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from PIL import Image

from outrigger.evaluation.prediction.decoding import Layout
from outrigger.evaluation.prediction.georeferencing import Tags
from outrigger.evaluation.prediction.inputs import Files, Input
from outrigger.models.task_spec import TaskSpec
from outrigger_data.convert.image_files import BandFiles, open_file
from outrigger_data.convert.volume_files import format_of
from outrigger_data.images.volumes.nifti import open_nifti

TILE = 256
_LARGEST_CLASSIC_TIFF = 2 << 30
_TYPES = (np.uint8, np.uint16, np.int16, np.int32, np.int64)


def value_table(task: TaskSpec) -> np.ndarray:
    """Return each class's value, `(classes,)`, or colour, `(classes, 3)`, in the smallest type."""
    values = np.array(task.mask_values or range(len(task.classes)))
    return next(own for own in map(values.astype, _TYPES) if (own == values).all())


def write_mask(
    stem: Path,
    input: Input,
    strips: Iterable[np.ndarray],
    shape: tuple[int, int],
    values: np.ndarray,
    tags: Tags,
) -> None:
    """`strips` hold some of `values`, from the top down. A failure leaves no file."""
    is_raster = isinstance(input, Files) and (
        format_of(input.paths[0]) == "tiff" or isinstance(input.contents[0], BandFiles)
    )
    fits_png = values.dtype == np.uint8 or (values.dtype == np.uint16 and values.ndim == 1)
    if fits_png and not (is_raster or tags):
        mask, top = Image.new(Image.fromarray(values[None]).mode, shape[::-1]), 0
        for strip in strips:
            mask.paste(Image.fromarray(strip), (0, top))
            top += len(strip)
        mask.save(_file(stem, ".png"), compress_level=3)
        return
    file, whole = _file(stem, ".tif"), (*shape, *values.shape[1:])
    try:
        _write_tiff(file, _tiles(strips), whole, values, tile=(TILE, TILE), extratags=tags)
    except BaseException:
        file.unlink(missing_ok=True)
        raise


def write_volume_masks(
    stems: list[Path],
    input: Files,
    layout: Layout,
    slices: Iterable[np.ndarray],
    values: np.ndarray,
    axes: str | None,
) -> None:
    """`slices` are class numbers, upright and in order. `stems` has one for each file."""
    mask = np.empty((*layout.shape, values.size // len(values)), values.dtype)
    # The planes are views, so writing to them undoes whatever turned the volume upright.
    for plane, numbers in zip(layout.volume.planes(mask), slices, strict=True):
        plane[...] = np.atleast_3d(values[numbers])
    if input.volume == "nifti":
        _write_nifti(stems[0], input, mask)
        return
    stack = mask.reshape(*mask.shape[:3], *values.shape[1:])
    for number, places in layout.frames.items():
        if len(places) > 1:
            _write_tiff(_file(stems[number], ".tif"), stack[places], stack.shape, values)
        else:
            write_mask(stems[number], input, stack[places], stack.shape[1:3], values, [])
    if layout.frames:
        return
    if len(stack) == 1:
        stack = stack[0]
    elif len(order := (axes or "").replace("C", "").replace("T", "Z")) == 3:
        stack = np.moveaxis(stack, range(3), [order.index(axis) for axis in "ZYX"])
    if input.volume == "npy":
        np.save(_file(stems[0], ".npy"), stack)
    else:
        _write_tiff(_file(stems[0], ".tif"), stack, stack.shape, values)


def _write_nifti(stem: Path, input: Files, mask: np.ndarray) -> None:
    """The header stays, with both of its affines, but for what describes the values."""
    with open_file(input.contents[0]) as stream:
        image = open_nifti(stream)[0]
    is_colour = mask.shape[4] == 3
    voxels = unstructured_to_structured(mask, names=list("RGB")) if is_colour else mask[..., 0]
    shape = (
        image.shape
        if np.prod(image.shape) == voxels.size
        else voxels.shape[: 3 + (mask.shape[3] > 1)]
    )
    header = image.header.copy()
    header.set_data_dtype(voxels.dtype)
    header.set_intent("none" if is_colour else "label")
    header["cal_min"] = header["cal_max"] = 0
    data = type(image)(voxels.reshape(shape), None, header).to_bytes()
    if input.paths[0].lower().endswith(".gz"):
        _file(stem, ".nii.gz").write_bytes(gzip.compress(data, 3, mtime=0))
    else:
        _file(stem, ".nii").write_bytes(data)


def _write_tiff(
    file: Path,
    data: np.ndarray | Iterator[np.ndarray],
    shape: tuple[int, ...],
    values: np.ndarray,
    **options: object,
) -> None:
    import tifffile  # slow to import

    tifffile.imwrite(
        file,
        data,
        shape=shape,
        dtype=values.dtype,
        photometric="rgb" if values.ndim == 2 else "minisblack",
        compression="zlib",
        bigtiff=math.prod(shape) * values.itemsize > _LARGEST_CLASSIC_TIFF,
        metadata=None,
        maxworkers=1,
        **options,  # type: ignore[arg-type]
    )


def _tiles(strips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    def cut(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (rows[:, left : left + TILE] for left in range(0, rows.shape[1], TILE))

    held = None
    for strip in strips:
        held = strip if held is None else np.concatenate([held, strip])
        while len(held) >= TILE:
            yield from cut(held[:TILE])
            held = held[TILE:]
    if held is not None and len(held):
        yield from cut(held)


def _file(stem: Path, suffix: str) -> Path:
    stem.parent.mkdir(parents=True, exist_ok=True)
    return stem.with_name(stem.name + suffix)
