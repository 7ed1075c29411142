"""A text file that lists the images to shard, one path a line."""

import csv
import os
import re
from pathlib import Path

from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.image_lists import listed_path, read_lines, split_at_spaces
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.errors import UserError, shortened
from outrigger_data.paths import is_url
from outrigger_data.progress import Skip
from outrigger_data.storage.redaction import without_secrets

_TRIED = 200
_OTHER_ARCHIVES = (".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar", ".zst")


def read_path_list(file: Path, job: Conversion) -> tuple[Path, list[str], bool]:
    """Return the images' innermost common folder, their paths in it, and if there are columns."""
    if file.suffix.lower() in _OTHER_ARCHIVES:
        raise UserError(f"{file} is an archive other than a zip; unpack it, and shard the folder")
    if file.suffix.lower() == ".parquet":
        raise UserError(f"{file} is a Parquet file; use `outrigger shard parquet`")
    lines = [(n, line) for n, line in read_lines(file, "an image's path") if line.strip(',;\t "')]
    base, separator = _reading(file, [line for _, line in lines[:_TRIED]])
    listed: dict[Path, None] = {}
    with_columns = 0
    for number, line in lines:
        fields = _fields(line, separator)
        names = [field for field in fields if is_image_name(field.rpartition("/")[2])]
        where = f"{file.name} line {number}"
        if len(names) == 1 and not line.startswith("# "):
            if (path := _located(base, names[0])) in listed:
                job.skip(Skip(where, "repeated row", names[0]))
            elif not os.path.lexists(path):  # it must not move the root, or make a class
                job.skip(Skip(without_secrets(names[0]), "missing image", "no such file"))
            else:
                listed[path] = None
            with_columns += len(fields) > 1
        elif listed and not line.startswith("#"):
            job.skip(Skip(where, "bad row", f"expected one image's path, found {line[:100]!r}"))
        elif not listed:
            job.notes.append(f"took line {number} as a title: {shortened(line, 60)!r}")
    if not listed:
        raise UserError(f"{file} has several images on a line; give one path on each")
    root = Path(os.path.commonpath({path.parent for path in listed}))
    paths = (os.path.relpath(path, root) for path in listed)
    ordered = sorted(paths, key=lambda path: path.split("/"))  # as a folder is walked
    return root, ordered, 2 * with_columns > len(listed)


def _reading(file: Path, lines: list[str]) -> tuple[Path, str | None]:
    """Return the folder that paths start from and the columns' separator, by which files exist."""

    def found(reading: tuple[Path, str | None]) -> int:
        fields = (field for line in lines for field in _fields(line, reading[1]))
        paths = (_located(reading[0], field) for field in fields if is_image_name(field))
        return sum(map(os.path.isfile, paths))

    readings = [(base, gap) for base in (file.parent, Path()) for gap in (None, *"\t,; ")]
    if not found(best := max(readings, key=found)):
        words = (word for line in lines for word in re.split(r"""[\s,;"']+""", line))
        if any("://" in word and is_url(word) for word in words):
            raise UserError(f"{file} lists URLs; fetch the images, and give their folder")
        example = next((line for line in lines if is_image_name(line.strip('",;'))), None)
        if example is None:
            raise UserError(f"{file} lists no image that exists; give one path on each line")
        raise UserError(
            f"the images in {file}, such as {shortened(example, 100)}, do not exist; paths start "
            "from the list's folder, or else from the current one"
        )
    return best


def _fields(line: str, separator: str | None) -> list[str]:
    fields = [line.strip(",;\t")]
    if separator == " ":
        fields = split_at_spaces(line)
    elif separator:
        try:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return []
    return [field for one in fields if (field := one.strip().strip("\"'"))]


def _located(base: Path, name: str) -> Path:
    path = os.path.expanduser(listed_path(name))  # noqa: PTH111
    return Path(os.path.abspath(base / path))  # noqa: PTH100
