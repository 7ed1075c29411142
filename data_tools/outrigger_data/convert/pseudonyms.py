"""Keeping patients' names and IDs out of the paths that shards record as `source`."""

import re
from collections.abc import Iterable

from outrigger_data.escaping import printable

_BETWEEN_NAMES = re.compile(r"(/|#| \()")
"""In a sample's source: folders, a slice's fragment, and the mask that a pair names."""
_SUFFIX = re.compile(r"\.(nii(\.gz)?|dcm|dicom|ima|npy|png|tiff?)$", re.IGNORECASE)


class Pseudonyms:
    """A folder or file that is named after a patient becomes `anonymous-N`, and so its mask."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def learn(self, path: str, identifiers: Iterable[str]) -> None:
        words = [printable(word).casefold() for word in identifiers]
        for name in _BETWEEN_NAMES.split(printable(path)):
            if any(word in name.casefold() for word in words):
                self._numbers.setdefault(_SUFFIX.sub("", name), len(self._numbers) + 1)

    def applied(self, source: str) -> str:
        return "".join(map(self._for, _BETWEEN_NAMES.split(source))) if self._numbers else source

    def _for(self, name: str) -> str:
        number = self._numbers.get(stem := _SUFFIX.sub("", name))
        return f"anonymous-{number}{name.removeprefix(stem)}" if number else name
