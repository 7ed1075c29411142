"""Text files that list images, one entry a line."""

from pathlib import Path, PureWindowsPath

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


def listed_path(field: str) -> str:
    """Spell a path one way, whether it was typed with backslashes, `./` or spaces around it."""
    return PureWindowsPath(field.strip()).as_posix()
