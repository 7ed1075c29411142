"""Text files that list images, one entry a line."""

import re
from pathlib import Path, PureWindowsPath

from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.label_values import integer
from outrigger_data.errors import UserError


def read_text(file: Path, what: str) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    if not text.strip():
        raise UserError(f"{file} is empty; it should list {what} on each line")
    return text


def read_lines(file: Path, what: str = "an image or a pair") -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, each with its number."""
    text = read_text(file, what)
    lines = enumerate((line.strip() for line in text.split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def split_at_spaces(line: str) -> list[str]:
    """Split `my photo.jpg golden retriever` after the image's name, and numbers at every space."""
    words = list(re.finditer(r'"[^"]*"|\S+', line))
    texts = [word[0].strip('"') for word in words]
    end = next((n + 1 for n, text in enumerate(texts) if is_image_name(text)), None)
    if end is None or len(words) < 2:
        return texts

    def joined(start: int, stop: int) -> str:
        return line[words[start].start() : words[stop - 1].end()].strip('"')

    if end == len(words):  # the label comes first
        return [texts[0], joined(1, end)]
    if all(integer(text) is not None for text in texts[end:]):
        return [joined(0, end), *texts[end:]]
    return [joined(0, end), joined(end, len(words))]


def listed_path(field: str) -> str:
    """Spell a path one way, whether it was typed with backslashes, `./` or spaces around it."""
    return PureWindowsPath(field.strip()).as_posix()
