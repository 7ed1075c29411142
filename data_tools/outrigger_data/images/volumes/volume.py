"""A volume as its file stores it, and its slices: upright, in order, and with its mask's alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement, Scale, measure
from outrigger_data.images.pixel_survey import isolated_limit, without_padding
from outrigger_data.images.rasters import InMemory
from outrigger_data.images.robust_ranges import MOST_PIXELS, robust_range
from outrigger_data.limits import LARGEST_VOLUME

VIEWS = ("RIP", "PIL", "SPL")
"""Where slices, rows and columns lead in sagittal, coronal and axial images, as radiologists view
them: to the patient's right or left, posterior, and superior or inferior."""


class Misaligned(UnreadableImage):
    """A mask does not cover the voxels of its image."""


@dataclass(frozen=True, kw_only=True)
class Volume:
    values: np.ndarray
    """Three spatial axes in the file's own order, then time, then bands."""
    axis: int = 0
    """The spatial axis that is cut."""
    affine: np.ndarray | None = None
    """From voxel indices to RAS millimetres. Without one, slices are upright as they are."""
    is_placed: bool = False
    """Whether the affine is the scanner's, and not a default."""
    is_reordered: bool = False
    """Whether sorting by position changed the order in which the slices are numbered."""
    nodata: float | None = None
    is_rgb: bool = False
    inverted: bool = False
    scale: Scale | None = None

    def planes(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Cut an array that lies as the volume does into `(height, width, bands)`, time by time."""
        upright = self._upright(values)
        for time, place in product(range(upright.shape[3]), range(len(upright))):
            yield upright[place, :, :, time]

    def slices(self, nodata: float | None = None) -> Iterator[Measurement]:
        """`nodata` replaces the file's own while the volume's range is found."""
        values = self._upright(self.values)
        voxels = values.size // values.shape[4]
        drawn = np.random.RandomState(0).randint(voxels, size=MOST_PIXELS)
        places = drawn if voxels > MOST_PIXELS else np.arange(voxels)
        sample = values[np.unravel_index(places, values.shape[:4])][:, None]
        whole = Measurement(sample, self.nodata, self.is_rgb, self.inverted, self.scale)
        pixels = without_padding(whole, whole.floats(nodata)[:, 0])
        if nodata is None and (limit := isolated_limit([whole], [pixels])) is not None:
            pixels[pixels == limit] = np.nan
        ends = robust_range(pixels)
        for plane in self.planes(self.values):
            yield replace(whole, values=np.ascontiguousarray(plane), volume_range=ends)

    def fragments(self) -> list[str]:
        """Return what follows the file's name in each slice's source, such as `#slice=07`."""
        count, times = self.values.shape[self.axis], self.values.shape[3]
        names = [f"slice={n:0{len(str(count - 1))}}" for n in range(count)]
        if times > 1:
            moments = [f"time={n:0{len(str(times - 1))}}" for n in range(times)]
            names = list(map("&".join, product(moments, names)))
        return [f"#{name}" for name in names] if len(names) > 1 else [""]

    def aligned(self, mask: "Volume") -> np.ndarray:
        """Return the mask's values as this volume's lie: by their affines, if both are placed."""
        values, affine = mask.values, mask.affine
        if by_affines := self.is_placed and mask.is_placed:
            from nibabel import orientations  # slow to import

            turn = orientations.ornt_transform(
                *map(orientations.io_orientation, (mask.affine, self.affine))
            )
            affine = affine @ orientations.inv_ornt_aff(turn, values.shape[:3])
            values = orientations.apply_orientation(values, turn)
        shape = self.values.shape[:4]
        if values.shape[:4] not in (shape, (*shape[:3], 1)):
            raise Misaligned(f"it is {_size(values)}, and its image is {_size(self.values)}")
        if self.is_reordered and not by_affines:
            raise Misaligned(
                "it has no affine, and the DICOM slices are not numbered by position, so their "
                "order is unclear; save it as NIfTI, or as one mask for each file"
            )
        if by_affines:
            assert self.affine is not None
            corners = np.array(list(product(*((0, side - 1) for side in shape[:3]), [1]))).T
            if (
                apart := np.abs(np.linalg.solve(self.affine, affine @ corners) - corners).max()
            ) > 0.5:
                raise Misaligned(
                    f"by their affines, it lies up to {apart:.1f} voxels from its image; resample "
                    "it to the image, or copy the image's affine if only the header is wrong"
                )
        return np.broadcast_to(values, (*shape, values.shape[4]))

    def _upright(self, values: np.ndarray) -> np.ndarray:
        if self.affine is None:
            return values
        from nibabel import orientations  # slow to import

        stored = orientations.io_orientation(self.affine)
        view = orientations.axcodes2ornt(VIEWS[int(stored[self.axis, 0])])
        return orientations.apply_orientation(values, orientations.ornt_transform(stored, view))


def with_axes(values: np.ndarray, axes: str) -> np.ndarray:
    """Return `Volume.values` of an array whose axes have letters, as in tifffile.

    Y and X are a slice's, C and S hold bands, and all others hold slices.
    """
    if values.dtype.kind in "bc" or values.dtype == np.float16 or not values.dtype.isnative:
        row = InMemory(values.reshape(1, -1))  # converted as a single image's values are
        values = measure(row, row.whole).values.reshape(values.shape)
    bands = [n for n, axis in enumerate(axes) if axis in "CS"]
    outer = [n for n, axis in enumerate(axes) if axis not in "YXCS"]
    values = values.transpose(*outer, axes.index("Y"), axes.index("X"), *bands)
    height, width = values.shape[len(outer) :][:2]
    return values.reshape(int(np.prod(values.shape[: len(outer)])), height, width, 1, -1)


def check_size(size: int) -> None:
    if size > LARGEST_VOLUME:
        raise UnreadableImage(
            f"it has {size / (1 << 30):,.1f} GiB of voxels, over the limit of "
            f"{LARGEST_VOLUME >> 30} GiB for a volume; save it in parts"
        )


def _size(values: np.ndarray) -> str:
    return "×".join(map(str, values.shape[: 4 if values.shape[3] > 1 else 3]))
