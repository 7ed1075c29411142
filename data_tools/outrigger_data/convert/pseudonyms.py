"""Keeping patients' names and IDs out of the paths that shards record as `source`."""

import re
from collections.abc import Iterable

from outrigger_data.escaping import printable
from outrigger_data.images.volumes.dicom import is_named_after

_BETWEEN_NAMES = re.compile(r"(/|#| \()")
"""In a sample's source: folders, a slice's fragment, and the mask that a pair names."""
_SUFFIX = re.compile(r"\.(nii(\.gz)?|dcm|dicom|ima|npy|png|tiff?)$", re.IGNORECASE)


class Pseudonyms:
    """A folder or file that is named after a patient becomes `anonymous-N`, and so its mask."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._shared: set[str] = set()
        """Folders that hold a patient after whom they are not named."""

    def learn(self, path: str, identifiers: Iterable[str]) -> None:
        words, path = list(map(printable, identifiers)), printable(path)
        for name in _BETWEEN_NAMES.split(path):
            if any(is_named_after(name, word) for word in words):
                self._numbers.setdefault(_SUFFIX.sub("", name), len(self._numbers) + 1)
            elif f"{name}/" in path:
                self._shared.add(name)

    def for_class(self, name: str) -> str:
        """`normal` stays, though one of its patients is called Norma."""
        return "/".join(x if x in self._shared else self.applied(x) for x in name.split("/"))

    def applied(self, source: str) -> str:
        return "".join(map(self._for, _BETWEEN_NAMES.split(source))) if self._numbers else source

    def _for(self, name: str) -> str:
        number = self._numbers.get(stem := _SUFFIX.sub("", name))
        return f"anonymous-{number}{name.removeprefix(stem)}" if number else name
