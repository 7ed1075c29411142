"""Scenes that are saved as one file a band: which files make up each, and what it is called."""

import random
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from outrigger_data.convert.band_names import (
    NAMINGS,
    Naming,
    are_vague,
    are_wells,
    is_product,
    rgb_bands,
)
from outrigger_data.convert.image_files import TIFF_SUFFIXES, BandFiles, Content, open_file
from outrigger_data.convert.packed_strings import PackedStrings
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.errors import some
from outrigger_data.escaping import printable
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.rasters import open_raster
from outrigger_data.limits import LARGEST_WHOLE_SCENE
from outrigger_data.progress import Skip

LEAST_SHARE = 0.25
"""Of the image files, that must be named as bands. Landsat adds a dozen others to a scene's."""
_NAMES_SAMPLED, _SCENES_TRIED = 1000, 3
_PRODUCT_FOLDER = re.compile(r"(^|/)(GRANULE|IMG_DATA|QI_DATA|R[126]0m)/")
_INSIDE_PRODUCT = re.compile(r"\.SAFE/.*|(^|/)(GRANULE/.*|IMG_DATA)$")

_Key = tuple[str, str, str]
"""A scene's folder, stem and suffix."""


@dataclass(frozen=True)
class StackedScenes:
    paths: Sequence[str]
    """The images, with one path for each scene in place of its files."""
    files: Sequence[str] = ()
    bands: tuple[str, ...] = ()
    numbers: dict[str, Sequence[int]] = field(default_factory=dict)
    """For each scene, the place in `files` of each of `bands`."""

    def files_of(self, path: str) -> dict[str, str]:
        """Return the file of each band. An image that is one file has none."""
        own = self.numbers.get(path, ())
        return {band: self.files[number] for band, number in zip(self.bands, own, strict=False)}


def content_of(path: str, bands: dict[str, str], content: Callable[[str], Content]) -> Content:
    return BandFiles({b: content(file) for b, file in bands.items()}) if bands else content(path)


def stack_band_files(
    paths: Sequence[str], content: Callable[[str], Content], job: Conversion
) -> StackedScenes:
    """The paths stay as they are, unless most scenes have the same bands, each in a grey file."""
    sample = random.Random(0).sample(paths, min(len(paths), _NAMES_SAMPLED))
    for naming in NAMINGS:
        is_common = sum(bool(naming.parse(path)) for path in sample) >= LEAST_SHARE * len(sample)
        if is_common and (found := _Grouping(paths, naming)).is_clear(content):
            return found.stacked(job)
    return StackedScenes(paths)


class _Grouping:
    """The scenes that the paths would make, if their names give bands in one way."""

    def __init__(self, paths: Sequence[str], naming: Naming) -> None:
        self._paths, self._naming, self._others = paths, naming, array("q")
        self._scenes = defaultdict[_Key, "array[int]"](lambda: array("q"))
        for number, path in enumerate(paths):
            name = naming.parse(path)
            (self._scenes[name[:3]] if name else self._others).append(number)
        self._kinds = Counter(tuple(self._files(key)) for key in self._scenes)
        self._bands = max(self._kinds, key=lambda own: (self._kinds[own], len(own)), default=())

    def _files(self, key: _Key) -> dict[str, int]:
        """Return the scene's bands in order, each with its finest file."""
        named = [
            (name, n) for n in self._scenes[key] if (name := self._naming.parse(self._paths[n]))
        ]
        named.sort(key=lambda one: (self._naming.order(one[0].band), -one[0].metres))
        return {name.band: number for name, number in named}

    def is_clear(self, content: Callable[[str], Content]) -> bool:
        bands = self._bands
        if not 2 <= len(bands) <= self._naming.most:
            return False
        whole = (key for key in self._scenes if tuple(self._files(key)) == bands)
        tried = list(islice(whole, _SCENES_TRIED))
        _, stem, suffix = tried[0]
        if any(map(self._has_twins, self._scenes)):
            return False
        if is_product(stem):
            return True
        has_raster_suffix = suffix.lower() in (*TIFF_SUFFIXES, ".jp2", ".npy")
        may_be_photos = are_vague(bands) and not has_raster_suffix
        files = [self._paths[n] for key in tried for n in self._scenes[key]]
        others = PackedStrings(map(self._paths.__getitem__, self._others))
        return (
            2 * self._kinds[bands] >= len(self._scenes)
            and 2 * len(others) <= len(self._paths)
            and (bool(stem) or has_raster_suffix)
            and not are_wells(bands, files, others)
            and any(self._opens(key, content, may_be_photos) for key in tried)
        )

    def _has_twins(self, key: _Key) -> bool:
        """Whether two of its files name one band, so that stacking would lose one."""
        own = self._scenes[key]
        return len({self._naming.parse(self._paths[number]) for number in own}) < len(own)

    def _opens(self, key: _Key, content: Callable[[str], Content], may_be_photos: bool) -> bool:
        """Whether its files have one band each and sizes that fit together, and are no photos."""
        files = {band: self._paths[number] for band, number in self._files(key).items()}
        try:
            with open_file(content_of("", files, content)) as stream:
                raster = open_raster(stream, most_pixels=LARGEST_WHOLE_SCENE)
                return raster is not None and not (may_be_photos and raster.is_8_bit)
        except (UnreadableImage, OSError):
            return False

    def stacked(self, job: Conversion) -> StackedScenes:
        names, bands = self._names(), self._bands
        numbers: dict[str, Sequence[int]] = {}
        for key, name in names.items():
            if tuple(files := self._files(key)) == bands:
                numbers[name] = array("q", files.values())
            elif missing := [band for band in bands if band not in files]:
                job.skip(Skip(name, "missing band", f"it has no file for {some(missing)}"))
            else:
                extra = some([band for band in files if band not in bands])
                job.skip(Skip(name, "other bands", f"it has {extra}, which most scenes lack"))
        kept, extras = self._without_extras(names)
        listed = some([printable(band) for band in bands], " ", most=16)
        job.facts.append(("stacked", f"{len(numbers):,} scenes of one file a band: {listed}"))
        if extras:
            job.notes.append(
                f"files beside a scene's bands, left out: {len(extras):,}, first "
                f"{printable(extras[0])}"
            )
        if len(numbers) > len(kept):
            stem = next(key[1] for key, name in names.items() if name in numbers)
            _name_rgb(rgb_bands(stem, bands), job)
        return StackedScenes(PackedStrings(sorted([*numbers, *kept])), self._paths, bands, numbers)

    def _names(self) -> dict[_Key, str]:
        """A scene with a folder of its own takes that folder's place, which is then no class."""
        counts = Counter(folder for folder, _, _ in self._scenes)
        are_alone = len(counts) == len(self._scenes)
        share_stem = len({stem for _, stem, _ in self._scenes}) == 1 < len(counts)
        names = {}
        for folder, stem, suffix in self._scenes:
            own = _INSIDE_PRODUCT.sub("", folder)
            last = own.rpartition("/")[2]
            # A class may have a single scene too, but its name seldom has a digit.
            is_id = any(map(str.isdigit, last)) and (are_alone or stem.startswith(last))
            is_own = own != folder or is_id or share_stem or last.startswith(stem)
            if own and is_own and counts[folder] == 1:
                name = own
            else:
                name = f"{own}/{stem or 'scene'}".removeprefix("/")
            names[folder, stem, suffix] = name + suffix
        uses = Counter(names.values())  # an older product has several granules
        return {
            key: name if uses[name] == 1 else f"{name.removesuffix(key[2])}_{key[1]}{key[2]}"
            for key, name in names.items()
        }

    def _without_extras(self, names: dict[_Key, str]) -> tuple[list[str], PackedStrings]:
        """Return the other images, and the scenes' quality masks and previews."""
        starts = {f"{folder}/{stem}".lstrip("/") for folder, stem, _ in names}
        starts |= {name.removesuffix(key[2]) for key, name in names.items()}
        kept, extras = list[str](), PackedStrings()
        for path in map(self._paths.__getitem__, self._others):
            is_extra = _PRODUCT_FOLDER.search(path) or not starts.isdisjoint(_starts(path))
            (extras if is_extra else kept).append(path)
        return kept, extras


def _starts(path: str) -> Iterable[str]:
    return (path[:end] for end, letter in enumerate(path) if letter in "-_./")


def _name_rgb(rgb: tuple[int, int, int] | None, job: Conversion) -> None:
    """Three chosen bands are red, green and blue, whatever they measure."""
    given = job.pixels
    is_kept = not given.bands or (len(given.bands) > 3 and set(rgb or ()) <= set(given.bands))
    if rgb and is_kept and not given.rgb:
        job.pixels = replace(given, rgb=rgb)
