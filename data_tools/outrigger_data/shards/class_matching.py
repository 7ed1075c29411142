"""Normalising class names, so that the spellings of one class compare equal."""

import re
import unicodedata
from functools import lru_cache

_SPACING = re.compile(r"(?<=\d)[\s_]+(?=\d)|([\s_]+)")


def class_name(text: str) -> str:
    """macOS stores é as e and an accent, and a spreadsheet as one character."""
    return unicodedata.normalize("NFC", text).strip()


@lru_cache(1 << 13)  # a score looks up each of a mask's classes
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
