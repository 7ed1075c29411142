"""Where each input's mask goes: under its stem, and never over another's."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from outrigger_data.convert.image_names import stem_of
from outrigger_data.storage.redaction import without_secrets

LONGEST_NAME = 230
"""In bytes. File systems take 255, and a suffix follows."""
_FRAGMENT = re.compile(r"(.*?)(#(?:slice|time|xywh)=.*)?", re.DOTALL)


def mask_names(paths: Sequence[str]) -> list[str]:
    """Return relative paths without a suffix.

    Inputs with equal stems keep the folders that tell them apart, and failing that their extension.
    """
    parts = [_parts(path) for path in paths]
    names = [own[-1] for own, _ in parts]
    if clashing := _clashing(names):
        shared = len(os.path.commonprefix([own[:-1] for own, _ in parts]))  # noqa: RUF071
        for number in clashing:
            names[number] = "/".join(parts[number][0][shared:])
    for number in _clashing(names):
        names[number] += parts[number][1]
    clashing = _clashing(names)
    taken, copies = set(map(_key, names)), Counter[str]()
    for number in clashing:
        name, key = names[number], _key(names[number])
        while _key(names[number]) in taken:
            copies[key] += 1
            names[number] = f"{name}~{copies[key]}"
        taken.add(_key(names[number]))
    return names


def _parts(path: str) -> tuple[list[str], str]:
    """Return the folders and the stem, and the extension. Shards may hold any text as a path."""
    match = _FRAGMENT.fullmatch(without_secrets(path) if "://" in path else path)
    assert match
    stem = stem_of(match[1])
    words = (stem + (match[2] or "")).replace("\0", "").split("/")
    kept = [word for word in words if word not in ("", ".", "..")] or ["mask"]
    short = [os.fsdecode(os.fsencode(word)[:LONGEST_NAME]) for word in kept]
    return short, match[1].removeprefix(stem)


def _clashing(names: Sequence[str]) -> list[int]:
    uses = Counter(map(_key, names))
    return [number for number, name in enumerate(names) if uses[_key(name)] > 1]


def _key(name: str) -> str:
    """As macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()
