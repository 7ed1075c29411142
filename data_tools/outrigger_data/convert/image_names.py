"""Finding the image that a table's cell names."""

import re
from collections.abc import Sequence
from pathlib import Path

from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.text_tables import listed_path
from outrigger_data.images.volumes.file_kinds import kind_by_name, without_volume_suffix
from outrigger_data.shards.class_matching import class_name

_MOST_COMPARED = 100


class ImageNames:
    """Finds images by a name with or without its folders and its extension."""

    def __init__(self, root: Path, paths: Sequence[str]) -> None:
        self.paths = paths
        self._above = _key(str(root.absolute()))
        self._by_ending: dict[str, list[int]] = {}
        for number, path in enumerate(paths):
            parts = _key(path)
            for start in range(len(parts)):
                self._by_ending.setdefault("/".join(parts[start:]), []).append(number)

    def named(self, cell: str) -> tuple[list[int], int]:
        """Return those that fit best, and how many parts of the path agree."""
        parts = _key(cell)
        for start in range(len(parts)):
            found = self._by_ending.get("/".join(parts[start:]), [])
            if start:  # the name has more folders than the image has below the source
                found = [n for n in found if self.paths[n].count("/") == len(parts) - start - 1]
            if found:
                above = zip(reversed(parts[:start]), reversed(self._above), strict=False)
                agreeing = [one == other for one, other in above] + [False]
                return self._closest(found, cell), len(parts) - start + agreeing.index(False)
        return [], 0

    def _closest(self, found: list[int], cell: str) -> list[int]:
        """A key ignores case, extension and leading zeros, unless images differ only in those."""
        if len(found) == 1 or len(found) > _MOST_COMPARED:
            return found
        typed = class_name(listed_path(cell))
        whole = {n: class_name(self.paths[n]) for n in found}
        names = {n: path.rpartition("/")[2] for n, path in whole.items()}
        last = typed.rpartition("/")[2]
        for fits in (
            [n for n in found if typed in (whole[n], stem_of(whole[n])) and "/" in typed],
            [n for n in found if last in (names[n], stem_of(names[n]))],
            [n for n in found if last.casefold() == names[n].casefold()],
        ):
            found = [n for n in found if n in fits] or found
        exact = [n for n in found if typed in (whole[n], stem_of(whole[n]))]
        return exact or found


def stem_of(path: str) -> str:
    """Return it without an image's extension, which `.nii.gz` has two of and DICOM often none."""
    if kind_by_name(path):
        return without_volume_suffix(path)
    return path.rpartition(".")[0] if is_image_name(path) else path


def _key(name: str) -> list[str]:
    parts = stem_of(class_name(listed_path(name)).casefold()).split("/")
    if number := re.fullmatch(r"0*(\d+)(\.0)?", parts[-1]):  # a spreadsheet makes 7 of 007
        parts[-1] = number[1]
    return parts
