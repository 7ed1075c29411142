"""The band that a file's name gives: `_B8A`, `_VV`, `_ch1`, `_red`, as instruments write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_GAP = "-_. "
_BEFORE, _AFTER = r"(?<![^-_. ])", r"(?![^-_. ])"
_RESOLUTION = re.compile(r"_([126]0)m$")
_RESOLUTION_FOLDER = re.compile(r"(^|/)R[126]0m$")
_SENTINEL_1_NUMBER = re.compile(r"^(s1[a-d]-.*)-\d{3}$")
_PRODUCT = re.compile(r"T\d\d[A-Z]{3}_\d{8}T|L[COTEM]0[1-9]_L[12]|L[COTEM][1-9]\d{13}|S2[A-D]_")
_LANDSAT_4_TO_7 = re.compile(r"L[TE]0?[457]")
_PLATE = re.compile(r"(?i:plate|well)|_w\d")
_WELL = re.compile(rf"(?i){_BEFORE}[A-P]\d\d?{_AFTER}")


class BandName(NamedTuple):
    folder: str
    stem: str
    """The name without its band, which the files of a scene share."""
    suffix: str
    band: str
    metres: int
    """Sentinel-2 has most bands at several resolutions."""


@dataclass(frozen=True)
class Naming:
    """One way to name bands."""

    pattern: re.Pattern[str]
    words: tuple[str, ...] = ()
    """The bands in order, unless they are numbered."""
    most: int = 8
    """More than these are a series of something else."""

    def parse(self, path: str) -> BandName | None:
        folder, _, name = path.rpartition("/")
        stem, dot, suffix = name.rpartition(".")
        if not (found := [*self.pattern.finditer(stem)]) or folder.endswith("QI_DATA"):
            return None
        before, after, metres = stem[: found[-1].start()], stem[found[-1].end() :], 0
        if resolution := _RESOLUTION.search(after):
            after, metres = after[: resolution.start()], int(resolution[1])
            folder = _RESOLUTION_FOLDER.sub("", folder)
        stem = _SENTINEL_1_NUMBER.sub(r"\1", (before.rstrip(_GAP) + after).strip(_GAP))
        return BandName(folder, stem, dot + suffix, found[-1]["band"], metres)

    def order(self, band: str) -> tuple[int, str]:
        """Sentinel-2's B8A lies between B08 and B09."""
        if self.words:
            return self.words.index(band.lower()), ""
        number, rest = re.split(r"(\d+)", band, maxsplit=1)[1:]
        return int(number), rest


def _words(*words: str) -> Naming:
    return Naming(re.compile(rf"(?i){_BEFORE}(?P<band>{'|'.join(words)}){_AFTER}"), words)


NAMINGS = (
    _words("vv", "vh", "hh", "hv"),
    _words("red", "green", "blue", "yellow", "nir"),
    # MetaMorph adds the filter's name or a GUID to `w1`, and Opera further counters to `ch1`.
    Naming(re.compile(rf"(?<=[-_])(?P<band>w\d)(?:[0-9A-F-]{{36}}|[A-Za-z ][^_]*)?{_AFTER}")),
    Naming(re.compile(rf"{_BEFORE}(?P<band>(?i:ch|channel)_?\d{{1,3}})(?=sk\d|{_AFTER})"), most=99),
    Naming(re.compile(rf"(?<=[-_])(?P<band>c\d{{1,3}}){_AFTER}")),
    # Last, since `B02` in a name that has a channel too is a plate's well.
    Naming(
        re.compile(
            rf"{_BEFORE}(?:(?i:s[rt]|refl)_)?"
            rf"(?P<band>B8A|B6_VCID_[12]|B\d\d?|b\d\d|(?i:band)_?\d{{1,3}}){_AFTER}"
        ),
        most=1000,
    ),
)


def is_product(stem: str) -> bool:
    """Whether it is named as Sentinel-2 or Landsat name their scenes."""
    return bool(_PRODUCT.match(stem))


def are_vague(bands: Sequence[str]) -> bool:
    """Whether cameras and batches are numbered so too, as in `IMG_B01` and `person_c1`."""
    return all(re.fullmatch(r"[Bbc]\d+", band) for band in bands)


def are_wells(bands: Sequence[str], scene_files: Sequence[str], others: Sequence[str]) -> bool:
    """Whether the B of `x_B02` is a plate's row, by its name or by a file such as `x_A01`."""
    if "B8A" in bands or not all(map(_WELL.fullmatch, bands)):
        return False
    if _PLATE.search(scene_files[0].rpartition("/")[2]):
        return True
    plates = {_WELL.sub("", path.rpartition("/")[2]) for path in scene_files}
    names = (path.rpartition("/")[2] for path in others)
    return any(_WELL.search(name) and _WELL.sub("", name) in plates for name in names)


def rgb_bands(stem: str, bands: Sequence[str]) -> tuple[int, int, int] | None:
    """Return the places of red, green and blue, counted from 1, if the satellite is known."""
    if _LANDSAT_4_TO_7.match(stem) and is_product(stem):
        wanted = 3, 2, 1
    elif not stem.startswith("LM") and (is_product(stem) or "B8A" in bands):
        wanted = 4, 3, 2
    else:
        return None
    places = {re.sub(r"^\D+0*", "", band): n for n, band in enumerate(bands, 1)}
    red, green, blue = (places.get(str(number), 0) for number in wanted)
    return (red, green, blue) if red and green and blue else None
