"""DICOM files and series, through pydicom.

Tags identify patients, so no tag's text leaves this file: identifiers become hashes, and pydicom's
warnings, log and exceptions, which quote values, are dropped.
"""

import hashlib
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement, Scale
from outrigger_data.images.volumes.dicom_pixels import frame_count, stored_frames
from outrigger_data.images.volumes.volume import Volume, check_size
from outrigger_data.images.volumes.voxel_values import rescaled, untagged_padding

_NOBODY = re.compile(r"(?i)[\W_0]*|anon[a-z]*|unknown|none|n/?a|removed|de-?identified")
"""A PatientID that an anonymiser gives to everyone."""
_OTHER_IDENTIFIERS = "OtherPatientIDs", "AccessionNumber", "PatientBirthDate"
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_PARALLEL = 0.01
"""Direction cosines that differ by less are one orientation, rounded differently."""
_SAME_PLACE = 1e-3
"""In millimetres."""


@dataclass(frozen=True)
class Header:
    patient: bytes | None
    """A hash, which is never stored."""
    series: bytes | None
    """A hash that the files of a series share if they have one size; None if it stands alone."""
    orientation: tuple[float, ...]
    size: int
    """Of its stored values, in bytes."""
    is_annotation: bool
    """Whether it is a segmentation or a dose map, drawn on other images."""
    has_burnt_in_text: bool
    names_in_path: tuple[str, ...]
    """The patient's names, IDs and birth date, where the file's path holds them."""

    def is_parallel(self, other: "Header") -> bool:
        return _are_parallel(self.orientation, other.orientation)


@dataclass(frozen=True)
class Frame:
    image: Measurement
    instance: int
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    """Between rows, and between columns. Each of these three is empty if the file lacks it."""


def read_header(stream: IO[bytes], path: str) -> Header | None:
    """None is a file without an image: a DICOMDIR, a report or a plan."""
    with _privately("its header cannot be read"):
        dataset = _read(stream, stop_before_pixels=True)
        if "Rows" not in dataset:
            kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
            if "Image Storage" in kind.name:
                raise UnreadableImage("damaged DICOM file: it ends before its pixels")
            return None
        own_id = str(dataset.get("PatientID") or "")
        patient = dataset.get("StudyInstanceUID") if _NOBODY.fullmatch(own_id) else own_id
        orientation = _numbers(dataset, "ImageOrientationPatient", 6)
        is_slice = frame_count(dataset) == 1 and dataset.get("SeriesInstanceUID")
        is_slice = is_slice and (orientation or dataset.get("Modality") in ("CT", "MR", "PT"))
        shared = "SeriesInstanceUID Rows Columns PhotometricInterpretation EchoNumbers".split()  # noqa: SIM905
        names = re.split(r"[\^=, ]", str(dataset.get("PatientName") or ""))
        names += [own_id, *(str(dataset.get(tag) or "") for tag in _OTHER_IDENTIFIERS)]
        return Header(
            _hash(patient) if patient else None,
            _hash(patient, *map(dataset.get, shared)) if is_slice else None,
            orientation,
            _size(dataset),
            dataset.get("Modality") in ("SEG", "RTDOSE"),
            dataset.get("BurnedInAnnotation") == "YES",
            tuple(name for name in names if is_named_after(path, name)),
        )


def is_named_after(path: str, identifier: str) -> bool:
    """A short name, such as Li, counts only as a word of its own. A short number is no ID."""
    if _NOBODY.fullmatch(identifier):
        return False
    if len(identifier) > 3:
        return identifier.casefold() in path.casefold()
    words = re.findall(r"[^\W\d_]+", path.casefold())
    return len(identifier.encode()) > 1 and identifier.casefold() in words


def read_frames(stream: IO[bytes]) -> list[Frame]:
    with _privately("its header cannot be read"):
        dataset = _read(stream)
        check_size(_size(dataset))
    with _privately("its pixel data is cut short, or does not fit its header"):
        stored = stored_frames(dataset)
    with _privately("its rescale, lookup table or geometry cannot be read"):
        return [_frame(dataset, number, values) for number, values in enumerate(stored)]


def stacked(frames: Sequence[Frame]) -> tuple[Volume, list[int]]:
    """Return the frames as a volume, sorted by position, and which of them each slice is."""
    order, affine, is_placed = _geometry(frames)
    images = [frames[n].image for n in order]
    first, values = images[0], np.stack([image.values for image in images])
    nodata = min((image.nodata for image in images if image.nodata is not None), default=None)
    for plane, image in zip(values, images, strict=True):
        if image.nodata not in (None, nodata):  # each slice has its own rescale
            plane[image.values == image.nodata] = nodata
    if nodata is None and first.scale == "set":
        nodata = untagged_padding(values)
    volume = Volume(
        values=values[:, :, :, None],
        affine=affine,
        is_placed=is_placed,
        is_reordered=order != _as_numbered(frames),
        nodata=nodata,
        is_rgb=first.is_rgb,
        inverted=first.inverted,
        scale=first.scale,
    )
    return volume, order


def _as_numbered(frames: Sequence[Frame]) -> list[int]:
    return sorted(range(len(frames)), key=lambda n: frames[n].instance)


def _geometry(frames: Sequence[Frame]) -> tuple[list[int], np.ndarray | None, bool]:
    """Return their order, the affine, and whether it is true. Repeats in time follow each other."""
    order, first = _as_numbered(frames), frames[0]
    if not all(
        one.position and _are_parallel(one.orientation, first.orientation) for one in frames
    ):
        return order, None, False
    along_row, down_column = np.reshape(first.orientation or (0,) * 6, (2, 3))
    normal = np.cross(along_row, down_column)
    if np.linalg.norm(normal) < 0.5:
        return order, None, False
    axis = np.abs(normal).argmax()
    normal *= np.sign(normal[axis]) * (1 if axis else -1)  # as in `VIEWS`
    places = [round(normal @ one.position / _SAME_PLACE) for one in frames]
    seen, repeat = Counter[int](), {}
    for n in order:
        repeat[n] = seen[places[n]]
        seen[places[n]] += 1
    order.sort(key=lambda n: (repeat[n], places[n]))
    start, end = (np.array(frames[order[n]].position) for n in (0, -1))
    is_once = len(seen) == len(frames)
    step = (end - start) / (len(frames) - 1) if is_once and len(frames) > 1 else normal
    rows, columns = first.spacing if first.spacing and min(first.spacing) > 0 else (1, 1)
    affine = np.eye(4)
    affine[:3] = np.column_stack([step, down_column * rows, along_row * columns, start])
    return order, _LPS_TO_RAS @ affine, is_once and bool(first.spacing)


def _frame(dataset: Any, number: int, stored: np.ndarray) -> Frame:
    def group(name: str) -> Any:
        """An enhanced multi-frame file keeps a tag for each frame, or once for all of them."""
        own = dataset.get("PerFrameFunctionalGroupsSequence", [])[number : number + 1]
        groups = [*own, *dataset.get("SharedFunctionalGroupsSequence", [])]
        return next((one.get(name)[0] for one in groups if one.get(name)), dataset)

    return Frame(
        _measurement(dataset, group("PixelValueTransformationSequence"), stored),
        int((_numbers(dataset, "InstanceNumber", 1) or (0,))[0]),
        _numbers(group("PlanePositionSequence"), "ImagePositionPatient", 3),
        _numbers(group("PlaneOrientationSequence"), "ImageOrientationPatient", 6),
        _numbers(group("PixelMeasuresSequence"), "PixelSpacing", 2),
    )


def _measurement(dataset: Any, transform: Any, stored: np.ndarray) -> Measurement:
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    colours = dataset.PhotometricInterpretation
    if colours == "PALETTE COLOR":
        rgb = apply_color_lut(stored[..., 0], dataset)[..., :3]
        return Measurement((rgb >> (8 if rgb.max() > 255 else 0)).astype(np.uint8), is_rgb=True)
    if stored.shape[2] > 1:
        return Measurement(rescaled(stored, 1, 0), is_rgb=True)

    def measured(values: np.ndarray) -> np.ndarray:
        if dataset.get("ModalityLUTSequence"):  # pydicom's indices would overflow the stored type
            return apply_modality_lut(values.astype(np.int32), dataset)
        slope, intercept = transform.get("RescaleSlope"), transform.get("RescaleIntercept")
        return rescaled(values, float(slope or 1), float(intercept or 0))

    nodata = None
    if len(padding := _padding(dataset, stored.dtype)):
        stored = np.where((padding.min() <= stored) & (stored <= padding.max()), padding[0], stored)
        nodata = float(measured(padding[:1])[0])
    image = Measurement(measured(stored), nodata, inverted=colours == "MONOCHROME1")
    return replace(image, scale=_scale(dataset, transform))


def _padding(dataset: Any, dtype: np.dtype) -> np.ndarray:
    """Return the ends of the range of padding. Files often give a negative one as unsigned."""
    ends = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    return np.array([end for end in ends if isinstance(end, int)], np.int64).astype(dtype)


def _scale(dataset: Any, transform: Any) -> Scale:
    """Hounsfield units and SUV compare between patients. MR's and X-rays' values do not."""
    units = transform.get("RescaleType"), dataset.get("Units")
    return "set" if dataset.get("Modality") == "CT" or "HU" in units or "GML" in units else "image"


def _read(stream: IO[bytes], stop_before_pixels: bool = False) -> Any:
    from pydicom import dcmread, uid  # slow to import

    dataset = dcmread(stream, stop_before_pixels=stop_before_pixels, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):  # old files begin with their first tag
        is_implicit, is_little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    return dataset


def _size(dataset: Any) -> int:
    values = dataset.Rows * dataset.Columns * dataset.get("SamplesPerPixel", 1)
    return values * frame_count(dataset) * -(-dataset.BitsAllocated // 8)


def _numbers(holder: Any, name: str, count: int) -> tuple[float, ...]:
    """Return the tag's numbers, or none if it is missing, empty or malformed."""
    try:
        numbers = np.array(holder.get(name), float).reshape(count)
    except (TypeError, ValueError):
        return ()
    return tuple(numbers.tolist()) if np.isfinite(numbers).all() else ()


def _are_parallel(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=_PARALLEL)


def _hash(*values: object) -> bytes:
    return hashlib.blake2b(repr(list(map(str, values))).encode(), digest_size=16).digest()


@contextmanager
def _privately(failure: str) -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UnreadableImage, MemoryError):
        raise
    except Exception:
        raise UnreadableImage(f"damaged DICOM file: {failure}") from None
    finally:
        logging.disable(disabled)
