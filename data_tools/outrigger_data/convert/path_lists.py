"""A text file that lists the images to shard, one path a line."""

import os
import re
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from outrigger_data.convert.image_files import is_image_name
from outrigger_data.convert.pipeline import Conversion
from outrigger_data.convert.text_tables import Row, listed_path, read_lines, read_rows
from outrigger_data.errors import UserError, shortened
from outrigger_data.paths import is_url
from outrigger_data.progress import Skip
from outrigger_data.storage.redaction import without_secrets

_SAMPLED_LINES = 200
_ENTRY = "an image's path"
_OTHER_ARCHIVES = (".tar", ".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar", ".zst")


def read_path_list(file: Path, job: Conversion) -> tuple[Path, list[str], bool]:
    """Return the images' innermost common folder, their paths in it, and if there are columns."""
    if file.suffix.lower() in _OTHER_ARCHIVES:
        raise UserError(f"{file} is an archive other than a zip; unpack it, and shard the folder")
    if file.suffix.lower() == ".parquet":
        raise UserError(f"{file} is a Parquet file; use `outrigger shard parquet`")
    lines = {n: line for n, line in read_lines(file, _ENTRY) if line.strip(',;\t "')}
    base, is_table = _base_and_form(file, lines)
    listed: dict[Path, None] = {}
    with_columns = 0
    for number, cells in _rows(file, lines, is_table):
        names = [cell for cell in cells if is_image_name(cell.rpartition("/")[2])]
        line = lines[number]
        where = f"{file.name} line {number}"
        if len(names) == 1 and not line.startswith("# "):
            if (path := _located(base, names[0])) in listed:
                job.skip(Skip(where, "repeated row", names[0]))
            elif not os.path.lexists(path):  # it must not move the root, or make a class
                job.skip(Skip(without_secrets(names[0]), "missing image", "no such file"))
            else:
                listed[path] = None
            with_columns += len(cells) > 1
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


def _base_and_form(file: Path, lines: dict[int, str]) -> tuple[Path, bool]:
    """Return the folder that paths start from, and whether lines have columns.

    A path may hold commas and spaces, so the reading under which most files exist wins.
    """

    def found(base: Path, is_table: bool) -> int:
        rows = islice(_rows(file, lines, is_table), _SAMPLED_LINES)
        names = (cell for row in rows for cell in row.cells if is_image_name(cell))
        return sum(os.path.isfile(_located(base, name)) for name in names)  # noqa: PTH113

    counts = {one: found(*one) for one in product((file.parent, Path()), (False, True))}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    sample = list(islice(lines.values(), _SAMPLED_LINES))
    words = (word for line in sample for word in re.split(r"""[\s,;"']+""", line))
    if any("://" in word and is_url(word) for word in words):
        raise UserError(f"{file} lists URLs; fetch the images, and give their folder")
    example = next((line for line in sample if is_image_name(line.strip('",;'))), None)
    if example is None:
        raise UserError(f"{file} lists no image that exists; give one path on each line")
    raise UserError(
        f"the images in {file}, such as {shortened(example, 100)}, do not exist; paths start "
        "from the list's folder, or else from the current one"
    )


def _rows(file: Path, lines: dict[int, str], is_table: bool) -> Iterator[Row]:
    whole = (Row(number, [line.strip(",;\t ")]) for number, line in lines.items())
    for number, cells in read_rows(file, _ENTRY) if is_table else whole:
        if number in lines:
            yield Row(number, [bare for cell in cells if (bare := cell.strip("\"'"))])


def _located(base: Path, name: str) -> Path:
    path = os.path.expanduser(listed_path(name))  # noqa: PTH111
    return Path(os.path.abspath(base / path))  # noqa: PTH100
