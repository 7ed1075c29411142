"""When two class names are one, and when they only look it."""

import re
import unicodedata
from collections.abc import Iterable

from outrigger_data.errors import some

_SPACING = re.compile(r"(?<=\d)[\s_]+(?=\d)|([\s_]+)")


def class_name(text: str) -> str:
    """macOS stores é as e and an accent, and a spreadsheet as one character."""
    return unicodedata.normalize("NFC", text).strip()


def class_key(name: str) -> str:
    """Return what the spellings of one class have in common.

    They may differ in case, width, spaces, underscores, invisible characters and a trailing dot.
    A single letter keeps its case, which is what character recognition tells apart.
    """
    plain = "".join(
        c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf"
    )
    plain = _SPACING.sub(lambda gap: "" if gap[1] else " ", plain).rstrip(".") or name
    return plain if len(plain) == 1 else plain.casefold()


def lookalikes(classes: Iterable[str]) -> list[str]:
    """Return a warning, if some names differ only in case, spaces or a trailing dot."""
    groups: dict[str, dict[str, None]] = {}
    for name in classes:
        groups.setdefault(class_key(name), {})[name] = None
    alike = [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]
    if not alike:
        return []
    return [
        "warning: these names differ only in case, spaces or a trailing dot, and count as "
        f"different classes: {some(alike, '; ')}"
    ]
