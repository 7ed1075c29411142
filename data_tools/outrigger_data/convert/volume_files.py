"""Which of a source's files are volumes, and which DICOM files make up one series."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from outrigger_data.convert.image_files import (
    TIFF_SUFFIXES,
    BandFiles,
    Content,
    is_image_name,
    open_file,
    skip_if_unreadable,
)
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.volumes import dicom, tiff_stacks
from outrigger_data.images.volumes.file_kinds import Kind, kind_by_name
from outrigger_data.progress import Skip

Format = Kind | Literal["tiff"]

_NO_IMAGE = "passed over DICOM files that hold no image, such as DICOMDIR, reports and plans"
_ANNOTATION = "passed over DICOM segmentations and dose maps"
_BURNT_IN = "DICOM files that declare burnt-in text, which stays in their pixels"
_NAMED = "DICOM files with the patient's name or ID in their path, stored as anonymous-N"


@dataclass(slots=True)
class VolumeFiles:
    format: Format
    files: "array[int]" = field(default_factory=lambda: array("q"))
    """Their places among the source's paths."""
    header: dicom.Header | None = None
    """Of its first file, for DICOM."""
    size: int = 0
    """Of a DICOM series' stored values, in bytes."""


def format_of(path: str) -> Format | None:
    """Return the format in which a file that was found as an image may hold a volume."""
    if path[path.rfind(".") :].lower() in TIFF_SUFFIXES:
        return "tiff"
    return kind_by_name(path) or (None if is_image_name(path) else "dicom")


def without_stray_arrays(paths: Sequence[str], others: Counter[str]) -> Iterable[str]:
    """Beside other images, `.npy` files are labels or features. They are counted in `others`."""
    arrays = sum(kind_by_name(path) == "npy" for path in paths)
    if arrays in (0, len(paths)):
        return paths
    others[".npy"] += arrays
    return (path for path in paths if kind_by_name(path) != "npy")


def find_volumes(
    paths: Sequence[str],
    content: Callable[[str], Content],
    job: Conversion,
    has_axes: bool,
    apart: Callable[[int], object] = lambda number: None,
) -> tuple[list[VolumeFiles], Sequence[int]]:
    """Return the volumes, and the files of single images. Files `apart` are in no one series."""
    volumes, singles, unknown = [], array("q"), array("q")
    for number, path in enumerate(paths):
        format = format_of(path)
        if format is None or (format == "npy" and isinstance(content(path), BandFiles)):
            singles.append(number)
        elif format in ("nifti", "npy"):
            volumes.append(VolumeFiles(format, array("q", [number])))
        else:
            unknown.append(number)
    if not unknown:
        return volumes, singles
    series, remarks = defaultdict[object, list[VolumeFiles]](list), Counter[str]()
    look = partial(_look, job.pixels.names_bands, has_axes)
    files = ((number, paths[number], content(paths[number])) for number in unknown)
    for number, found in job.map(look, files, len(unknown), "finding volumes"):
        if isinstance(found, dicom.Header):
            alike = series[found.series, apart(number)] if found.series else []
            own = next((x for x in alike if x.header and x.header.is_parallel(found)), None)
            if own is None:
                alike.append(own := VolumeFiles("dicom", header=found))
                volumes.append(own)
            own.files.append(number)
            own.size += found.size
            job.pseudonyms.learn(paths[number], found.names_in_path)
            remarks.update({_BURNT_IN: found.has_burnt_in_text, _NAMED: bool(found.names_in_path)})
        elif found is None:
            remarks[_NO_IMAGE] += 1
        elif found:
            volumes.append(VolumeFiles("tiff", array("q", [number])))
        else:
            singles.append(number)
    if images := [one for one in volumes if not (one.header and one.header.is_annotation)]:
        remarks[_ANNOTATION], volumes = len(volumes) - len(images), images
    job.notes += [f"{remark}: {count:,}" for remark, count in remarks.items() if count]
    return sorted(volumes, key=lambda one: one.files[0]), sorted(singles)


def _look(
    pages_as_bands: bool, has_axes: bool, file: tuple[int, str, Content]
) -> tuple[int, dicom.Header | bool | None]:
    """Return a DICOM file's header, or whether a TIFF is a stack."""
    number, path, content = file
    if format_of(path) == "dicom":
        with skip_if_unreadable(path), open_file(content) as stream:
            return number, dicom.read_header(stream, path)
    # What is wrong with a single image is reported when it is written.
    with suppress(UnreadableImage, OSError, Skip), open_file(content) as stream:
        return number, tiff_stacks.is_stack(stream, pages_as_bands, has_axes)
    return number, False
