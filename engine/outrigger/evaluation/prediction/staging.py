"""Publishing predictions only once they are whole, and over nothing unasked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outrigger_data.errors import UserError
from outrigger_data.shards.staging import needing_room

PARTIAL = ".outrigger-partial-"


def check_output(out: Path, is_folder: bool, overwrite: bool) -> None:
    if is_folder and (out.is_file() or (out.suffix.lower() == ".csv" and not out.is_dir())):
        raise UserError(f"a segmenter writes masks, so --output should be a folder, unlike {out}")
    if not is_folder and (out.is_dir() or out.suffix.lower() != ".csv"):
        raise UserError(
            f"a classifier writes a table, so --output should be a .csv file, unlike {out}"
        )
    names = (entry.name for entry in out.iterdir()) if out.is_dir() else ()
    is_taken = out.is_file() or any(not name.startswith((".", "lost+found")) for name in names)
    if is_taken and not overwrite:
        what = "is not empty" if is_folder else "exists"
        raise UserError(f"{out} {what}; choose another --output, or add --overwrite")


@contextmanager
def staged(out: Path, is_folder: bool, overwrite: bool) -> Iterator[Path]:
    """Give a hidden path to write, which then becomes `out`.

    A folder that exists stays, with whatever it holds under other names.
    """
    target = out.resolve()
    home = target if target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    with needing_room(out), tempfile.TemporaryDirectory(dir=home, prefix=PARTIAL) as scratch:
        yield (new := Path(scratch) / "new")
        check_output(out, is_folder, overwrite)  # it may have appeared in the meantime
        if not target.is_dir():
            new.replace(target)
            return
        for folder, _, names in os.walk(new):
            (place := target / Path(folder).relative_to(new)).mkdir(exist_ok=True)
            for name in names:
                Path(folder, name).replace(place / name)
