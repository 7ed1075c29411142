"""Image files to shards: a folder, flat, nested or one subfolder a class; a zip; or a list."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from outrigger_data.convert.image_files import SYSTEM_FOLDERS, is_image_name
from outrigger_data.convert.label_tables import read_label_table
from outrigger_data.convert.path_lists import read_path_list
from outrigger_data.convert.pipeline import Conversion, Options, Summary
from outrigger_data.convert.single_images import Entry, write_images
from outrigger_data.convert.tiling import Tiling
from outrigger_data.convert.zip_archives import Archive, is_zip
from outrigger_data.errors import UserError
from outrigger_data.escaping import printable
from outrigger_data.progress import Skip
from outrigger_data.shards.class_matching import class_name
from outrigger_data.shards.index import NO_LABEL


class _Paths(Sequence[str]):
    """One buffer for all paths takes a third of the memory of a list of strings."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("Q", [0])

    def append(self, path: str) -> None:
        self._text += os.fsencode(path)
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: Any) -> Any:
        return os.fsdecode(bytes(self._text[self._ends[number] : self._ends[number + 1]]))


def shard_folder(
    source: Path,
    out: Path,
    *,
    labels: bool = True,
    label_table: Path | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    tiling: Tiling | None = None,
    **options: Unpack[Options],
) -> Summary:
    """With `labels` and no table, an image's top-level folder is its class."""
    if not source.exists() or (source.is_file() and is_image_name(source.name) and not tiling):
        raise UserError(
            f"{source} is not a folder; give the folder that holds the images, a zip of it, a "
            "text file that lists them, or one scene with --tile"
        )
    if label_table is None and (image_column or label_column):
        raise UserError("--image-column and --label-column describe a --label-table; give one")
    if label_table and not labels:
        raise UserError("--no-labels contradicts --label-table; give one of them")
    job = Conversion(out, **options)
    if source.resolve() in (folder.resolve() for folder in job.outs):
        raise UserError(f"{source} is the source itself; give another folder for the shards")

    with ExitStack() as stack:
        others, archive, root = Counter[str](), None, source
        found: Sequence[str] | Iterator[str]
        if source.is_dir():
            found = find_images(source, job, others)
        elif is_image_name(source.name):
            root, found = source.parent, [source.name]
        elif is_zip(source):
            archive = stack.enter_context(Archive(source, others))
            root, found = source.with_suffix("") / archive.top, list(archive.members)
        else:
            root, found = read_path_list(source, job)
        paths = _Paths()
        for path in job.observer.track(found, None, "finding images"):
            paths.append(path)
        if others:
            kinds = ", ".join(f"{printable(kind)} ({n:,})" for kind, n in others.most_common(5))
            job.notes.append(f"passed over files that are not named as images: {kinds}")
        if not paths:
            notes = "".join(f"; {note}" for note in job.notes)
            raise UserError(f"found no image files under {source}{notes}; check the path")

        if label_table:
            columns = image_column, label_column
            classes, numbers = read_label_table(label_table, *columns, root, paths, job)
        else:
            classes, numbers = _by_folder(paths, job) if labels else ([], [NO_LABEL] * len(paths))

        def entry(number: int) -> Entry:
            path = paths[number]
            return Entry(archive.content(path) if archive else root / path, path)

        return write_images(job, entry, numbers, classes, tiling)


def _by_folder(paths: Sequence[str], job: Conversion) -> tuple[list[str], Sequence[int]]:
    depths = Counter(path.count("/") for path in paths)
    folders = {path.partition("/")[0] for path in paths if "/" in path}
    places = {name: label for label, name in enumerate(sorted(set(map(class_name, folders))))}
    if folders and depths[0]:
        job.notes.append(f"images outside any class folder have no label: {depths[0]:,}")
    if max(depths) > 1:
        job.notes.append(
            "the classes are the top-level folders, though images lie deeper; "
            "if those are splits or dates, shard one of them, or pass --no-labels"
        )
    labels = {folder: places[class_name(folder)] for folder in folders}
    numbers = array("i", (labels.get(path.partition("/")[0], NO_LABEL) for path in paths))
    return [printable(name) for name in places], numbers


def find_images(root: Path, job: Conversion, others: Counter[str] | None = None) -> Iterator[str]:
    """Yield the images' paths relative to `root`, in an order that depends on names alone.

    Files that are not named as images are counted in `others`, by extension.
    """
    outs = [out.resolve() for out in job.outs]

    def walk(prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(root / prefix), key=lambda entry: entry.name)
        except OSError as error:
            job.skip(Skip(prefix or str(root), "unreadable folder", str(error.strerror)))
            return
        for entry in entries:
            path = prefix + entry.name
            # DirEntry.is_dir raises on a link that points at itself.
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                if is_image_name(entry.name):
                    yield path
                elif entry.is_symlink() and not Path(entry).exists():
                    job.skip(Skip(path, "broken link", f"{Path(entry).readlink()} is missing"))
                elif others is not None and not entry.name.startswith("."):
                    others[Path(entry).suffix.lower() or "no extension"] += 1
            elif entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            elif (real := Path(entry).resolve()) not in outs:
                if any(ancestor.is_relative_to(real) for ancestor in ancestors):
                    job.skip(Skip(path, "link loop", f"it leads back up to {real}"))
                else:
                    yield from walk(path + "/", (*ancestors, real))

    return walk("", (root.resolve(),))
