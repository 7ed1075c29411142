"""When two class names are one, and when they only look it."""

import unicodedata
from collections.abc import Iterable

from outrigger_data.errors import some


def class_name(text: str) -> str:
    """macOS stores é as e and an accent, and a spreadsheet as one character."""
    return unicodedata.normalize("NFC", text)


def lookalikes(classes: Iterable[str]) -> list[str]:
    """Return a warning, if some names differ only in case, spaces or a trailing dot."""
    groups: dict[str, dict[str, None]] = {}
    for name in classes:
        groups.setdefault("".join(name.casefold().split()).rstrip("."), {})[name] = None
    alike = [" and ".join(map(repr, names)) for names in groups.values() if len(names) > 1]
    if not alike:
        return []
    return [
        "warning: these names differ only in case, spaces or a trailing dot, and count as "
        f"different classes: {some(alike, '; ')}"
    ]
