"""Cutting volumes and their masks into slices, which wait on disk and go on as single images."""

import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from outrigger_data.convert import image_files
from outrigger_data.convert.image_files import Content, open_file, read_file, skip_if_unreadable
from outrigger_data.convert.packed_strings import PackedStrings
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.spool import Spool
from outrigger_data.convert.volume_files import Format, VolumeFiles, find_volumes, format_of
from outrigger_data.convert.volume_patients import patient_in
from outrigger_data.errors import UserError
from outrigger_data.escaping import printable
from outrigger_data.images import measurements
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.label_maps import encode_label_map, read_label_map, rounded
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.images.volumes import dicom, tiff_stacks
from outrigger_data.images.volumes.nifti import read_nifti
from outrigger_data.images.volumes.numpy_arrays import UnclearAxes, read_npy
from outrigger_data.images.volumes.volume import Misaligned, Volume, check_size
from outrigger_data.process_pool import ordered_map
from outrigger_data.progress import Skip

_VOLUMES_A_WORKER = 4
"""With fewer, starting it takes longer than its work."""


@dataclass(frozen=True)
class Slicing:
    axes: str | None = None
    """A letter for each axis of files that do not name theirs, such as ZYX."""
    keep_empty: bool = False
    is_tiled: bool = False

    def check_unused(self) -> None:
        """Stop if a flag was given for volumes, and there are none."""
        if self.axes:
            raise UserError("--axes is about volumes, and no file is one; leave it out")
        if self.keep_empty and not self.is_tiled:
            raise UserError("--keep-empty is about tiles and slices; add --tile SIZE")


class _File(NamedTuple):
    number: int
    path: str
    content: Content


class _Task(NamedTuple):
    format: Format
    images: list[_File]
    masks: list[_File]
    """None, one for the whole volume, or one for each of `images`."""


class _Slice(NamedTuple):
    file: int
    fragment: str
    image: bytes
    mask: bytes | None


class Samples:
    """A source's samples: the slices of its volumes, and after them its single images."""

    def __init__(self, job: Conversion, content: Callable[[str], Content]) -> None:
        self.names = PackedStrings()
        self.files = array("q")
        """For each, its file's place among the source's paths."""
        self.groups = array("q")
        """For each, a number that one patient's or one volume's share."""
        self._content, self._spool = content, Spool[tuple[bytes, bytes | None]](job.out)
        weakref.finalize(self, self._spool.__exit__)

    @property
    def slices(self) -> int:
        return len(self._spool)

    def add(self, name: str, file: int, group: int, cut: _Slice | None = None) -> None:
        self.names.append(name)
        self.files.append(file)
        self.groups.append(group)
        if cut:
            self._spool.append((cut.image, cut.mask))

    def image(self, number: int) -> Content:
        return self._spool[number][0] if number < self.slices else self._content(self.names[number])

    def mask(self, number: int) -> bytes:
        """Of a slice that was cut with one."""
        data = self._spool[number][1]
        assert data is not None
        return data


def cut_volumes(
    paths: Sequence[str],
    content: Callable[[str], Content],
    job: Conversion,
    slicing: Slicing,
    masks: Sequence[str] | None = None,
) -> Samples | None:
    """Return None if all files are single images. `masks` has a path for each of `paths`."""
    uses = Counter(masks or ())

    def volume_mask(number: int) -> str | None:
        mask = masks[number] if masks else ""
        return mask if uses[mask] > 1 or format_of(mask) == "nifti" else None

    volumes, singles = find_volumes(paths, content, job, bool(slicing.axes), volume_mask)
    if len(singles) == len(paths):
        slicing.check_unused()
        return None

    def task(volume: VolumeFiles) -> _Task | Skip:
        try:
            with skip_if_unreadable(paths[volume.files[0]], "volume"):
                check_size(volume.size)
        except Skip as skip:
            return skip
        own = {masks[n]: n for n in volume.files} if masks else {}
        return _Task(
            volume.format,
            [_File(n, paths[n], content(paths[n])) for n in volume.files],
            [_File(n, path, content(path)) for path, n in own.items()],
        )

    samples, patients, counts = Samples(job, content), dict[object, int](), Counter[str]()
    workers = min(job.workers, len(volumes) // _VOLUMES_A_WORKER)
    work = partial(_attempt, slicing, job.pixels)
    with closing(ordered_map(work, map(task, volumes), workers)) as results:
        tracked = job.observer.track(results, len(volumes), "cutting volumes")
        for pieces, volume in zip(tracked, volumes, strict=True):
            first = volume.files[0]
            tagged = volume.header.patient if volume.header else None
            patient = tagged or patient_in(masks[first] if masks else paths[first])
            if masks and volume.header:
                for number in volume.files:
                    job.pseudonyms.learn(masks[number], volume.header.names_in_path)
            group = patients.setdefault(patient, first)
            before = samples.slices
            for piece in pieces:
                if isinstance(piece, Skip):
                    job.skip(piece)
                elif piece is None:
                    counts["empty"] += 1
                else:
                    samples.add(paths[piece.file] + piece.fragment, piece.file, group, piece)
            counts["volumes"] += samples.slices > before
    for number in singles:
        samples.add(paths[number], number, number)
    if not samples.names:
        if counts["empty"]:
            raise UserError(f"all {counts['empty']:,} slices are empty; see --keep-empty")
        why = job.first_skip or "; ".join(job.notes)
        raise UserError(f"no image or volume was usable ({why}), so nothing was written")
    if samples.slices > counts["volumes"]:
        job.facts.append(("volumes", f"{counts['volumes']:,}, cut into {samples.slices:,} slices"))
    if counts["empty"]:
        job.facts.append(("empty slices", f"{counts['empty']:,} left out; see --keep-empty"))
    return samples


def _attempt(
    slicing: Slicing, choices: PixelChoices, task: _Task | Skip
) -> list[_Slice | Skip | None]:
    """Return the slices, None for each empty one, and what was skipped."""
    pieces: list[_Slice | Skip | None] = []
    try:
        pieces.extend([task] if isinstance(task, Skip) else _cut(slicing, choices, task))
    except Skip as skip:
        pieces.append(skip)
    # A copy has no traceback, which would keep the voxels alive.
    return [Skip(*one.args) if isinstance(one, Skip) else one for one in pieces]


def _cut(slicing: Slicing, choices: PixelChoices, task: _Task) -> Iterator[_Slice | Skip | None]:
    if task.format == "dicom":
        frames, origins = list[dicom.Frame](), list[int]()
        for file in task.images:
            try:
                with skip_if_unreadable(file.path), open_file(file.content) as stream:
                    frames += dicom.read_frames(stream)
            except Skip as skip:
                yield skip
            origins += [file.number] * (len(frames) - len(origins))
        if not frames:
            return
        volume, order = dicom.stacked(frames)
        origins = [origins[n] for n in order]
        del frames
    else:
        volume = _read(task.images[0], slicing.axes, choices.names_bands)
        origins = [task.images[0].number]
    numbers = np.broadcast_to(np.reshape(origins, (-1, 1, 1, 1, 1)), volume.values.shape)
    files = [int(plane[0, 0, 0]) for plane in volume.planes(numbers)]
    masks = volume.planes(_mask(task, volume, origins, slicing.axes)) if task.masks else None
    slices = volume.slices(choices.nodata)
    for file_number, fragment, image in zip(files, volume.fragments(), slices, strict=True):
        mask = next(masks) if masks else None
        is_needed = slicing.keep_empty or not fragment or (mask is not None and mask.any())
        if not is_needed and _is_empty(image, choices.nodata):
            yield None
        else:
            labels = None if mask is None else encode_label_map(mask)
            yield _Slice(file_number, fragment, _encoded(image), labels)


def _read(file: _File, axes: str | None, has_bands: bool, is_mask: bool = False) -> Volume:
    what, format = "mask" if is_mask else "volume", format_of(file.path)
    with skip_if_unreadable(file.path, what), open_file(file.content) as stream:
        if format == "nifti":
            return read_nifti(stream, fourth_as_bands=bool(axes and axes.endswith("C")))
        try:
            if format == "npy":
                return read_npy(stream, axes, has_bands)
            if format == "tiff":
                return tiff_stacks.read_stack(stream, axes, is_mask)
        except UnclearAxes as error:
            raise UserError(f"cannot tell how to read {printable(file.path)}: {error}") from None
        if format == "dicom":
            raise UnreadableImage("it is a DICOM file; convert the masks to NIfTI")
        labels = read_label_map(read_file(file.content))
        if labels.lossy:
            raise UnreadableImage("JPEG changes the values; export the masks as PNG")
        return Volume(values=labels.values[None, :, :, None, None])


def _mask(task: _Task, volume: Volume, origins: list[int], axes: str | None) -> np.ndarray:
    """Return the masks' values, laid out as the volume's are."""
    has_slices = len(task.masks) == 1 and len(volume.values) > 1
    axes = axes.replace("C", "") if axes else "ZYX" if has_slices else None
    read = {file.number: _read(file, axes, False, is_mask=True) for file in task.masks}
    path, mask = task.masks[0].path, next(iter(read.values()))
    with skip_if_unreadable(path, "mask"):
        try:
            if len(read) > 1:
                one = replace(volume, values=volume.values[:1], is_placed=False, is_reordered=False)
                values = np.concatenate([one.aligned(read[number]) for number in origins])
            else:
                values = volume.aligned(mask)
        except Misaligned as error:
            raise Skip(path, "mask does not fit its volume", str(error)) from None
        return rounded(values)


def _is_empty(image: Measurement, nodata: float | None) -> bool:
    """Whether it has only nodata and one value, which is its volume's background."""
    assert image.volume_range
    bands = np.moveaxis(image.floats(nodata), 2, 0)
    known = (band[~np.isnan(band)] for band in bands)
    return all(
        not len(band) or band.min() == band.max() <= low
        for band, (low, _) in zip(known, image.volume_range, strict=True)
    )


def _encoded(image: Measurement) -> bytes:
    """8-bit colour, as in ultrasound, is a photo."""
    if image.is_rgb and image.values.dtype == np.uint8 and image.values.shape[2] == 3:
        return image_files.encode(Image.fromarray(image.values), "png")
    return measurements.encode(image)
