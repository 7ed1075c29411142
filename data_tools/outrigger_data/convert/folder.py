"""Images and volumes to shards: a folder, flat, nested or one folder a class; a zip; a list."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Unpack

from outrigger_data.convert.band_files import StackedScenes, content_of, stack_band_files
from outrigger_data.convert.class_folders import read_class_folders
from outrigger_data.convert.image_files import SYSTEM_FOLDERS, Content, is_image_name, open_file
from outrigger_data.convert.label_tables import Labelled, LabelTable, read_label_table
from outrigger_data.convert.mask_pairing import is_mask_name
from outrigger_data.convert.packed_strings import PackedStrings
from outrigger_data.convert.path_lists import read_path_list
from outrigger_data.convert.pipeline import Conversion, Options, Summary
from outrigger_data.convert.single_images import Entry, write_images
from outrigger_data.convert.splits import chosen_split, shared_levels, splits_of_images
from outrigger_data.convert.tiling import Tiling
from outrigger_data.convert.volume_files import format_of, without_stray_arrays
from outrigger_data.convert.volume_patients import are_patients
from outrigger_data.convert.volume_slices import Samples, Slicing, cut_volumes
from outrigger_data.convert.zip_archives import Archive, is_zip
from outrigger_data.errors import UserError, some
from outrigger_data.escaping import printable
from outrigger_data.images.volumes.file_kinds import is_unnamed_dicom
from outrigger_data.progress import Skip
from outrigger_data.shards.index import NO_LABEL

MOST_LISTED = 100
_RUN_FILES = {"config.yaml", "train.log"}
"""By these a run folder is known, whose plots are no data."""


def shard_folder(
    source: Path,
    out: Path,
    *,
    split: str | None = None,
    labels: bool = True,
    label_level: int | None = None,
    label_table: Path | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    na_values: Sequence[str] | None = None,
    tiling: Tiling | None = None,
    slicing: Slicing = Slicing(),  # noqa: B008
    **options: Unpack[Options],
) -> Summary:
    """With `labels` and no table, an image's folder is its class."""
    is_one = source.is_file() and _is_image(source)
    no_folder = UserError(
        f"{source} is not a folder; give the folder that holds the images, a zip of it, a "
        "text file that lists them, one volume, or one scene with --tile"
    )
    if not source.exists() or (is_one and not tiling and not format_of(source.name)):
        raise no_folder
    if ((label_table or label_level) and not labels) or (label_table and label_level):
        raise UserError("give only one of --no-labels, --label-table and --label-level")
    described = bool(image_column or label_column or na_values is not None)
    job = Conversion(out, **options)
    if source.resolve() in (folder.resolve() for folder in job.outs):
        raise UserError(f"{source} is the source itself; give another folder for the shards")

    with ExitStack() as stack:
        others, archive, root, has_columns = Counter[str](), None, source, False
        found: Sequence[str] | Iterator[str]
        if source.is_dir():
            found = find_images(source, job, others)
        elif is_one:
            root, found = source.parent, [source.name]
        elif is_zip(source):
            archive = stack.enter_context(Archive(source, others))
            root, found = source.with_suffix("") / archive.top, list(archive.members)
        else:
            root, found, has_columns = read_path_list(source, job)
        paths: Sequence[str] = PackedStrings(job.observer.track(found, None, "finding images"))
        if (kept := without_stray_arrays(paths, others)) is not paths:
            paths = PackedStrings(kept)
        if others:
            kinds = ", ".join(f"{printable(kind)} ({n:,})" for kind, n in others.most_common(5))
            job.notes.append(f"passed over files that are not named as images: {kinds}")
        if not paths:
            notes = "".join(f"; {note}" for note in job.notes)
            raise UserError(f"found no image files under {source}{notes}; check the path")

        file_at = archive.content if archive else root.joinpath
        is_listed = not (source.is_dir() or archive)  # a list names the images themselves
        scenes = StackedScenes(paths) if is_listed else stack_band_files(paths, file_at, job)
        paths = scenes.paths

        table = Labelled([], [], None)
        if file := label_table or (source if has_columns else None):
            flags = LabelTable(file, image_column, label_column, na_values, not label_table)
            table = read_label_table(flags, root, paths, job, labels and not label_level)
        elif described:
            raise UserError(
                "--image-column, --label-column and --na-values describe a --label-table; give one"
            )
        in_paths = splits_of_images(paths)
        classes, numbers = table.classes, table.labels
        if chosen := chosen_split(table.splits or in_paths, split, source, job):
            paths = PackedStrings(map(paths.__getitem__, chosen))
            numbers = [numbers[n] for n in chosen] if classes else []
        if classes:
            _check_unlabelled(label_table or source, paths, numbers, job)

        def content(path: str) -> Content:
            return content_of(path, scenes.files_of(path), file_at)

        if samples := cut_volumes(paths, content, job, slicing):
            _note_masks(paths, job)
            paths = PackedStrings(map(paths.__getitem__, samples.files))
            numbers = [numbers[n] for n in samples.files] if classes else []
        elif is_one and not tiling:
            raise no_folder
        own: Sequence[int] = numbers
        if labels and not classes:
            classes, own = _classes(paths, bool(in_paths), label_level, samples, job)

        def entry(number: int) -> Entry:
            if samples:
                return Entry(samples.image(number), samples.names[number])
            return Entry(content(paths[number]), paths[number])

        own = own if classes else [NO_LABEL] * len(paths)
        return write_images(job, entry, own, classes, tiling, samples.groups if samples else None)


def _classes(
    paths: Sequence[str],
    has_splits: bool,
    level: int | None,
    samples: Samples | None,
    job: Conversion,
) -> tuple[list[str], Sequence[int]]:
    """Return the classes that the folders name, unless those are patients' or series'."""
    if level or not samples or 2 * samples.slices < len(paths):
        return read_class_folders(paths, has_splits, level, job)
    start = shared_levels({path.rpartition("/")[0] for path in paths})
    outermost = (path.split("/")[:-1][start : start + 1] for path in paths)
    # Before too, since series that every patient has would look like a second choice of classes.
    if not are_patients(map(tuple, outermost), samples.groups):
        noted = len(job.notes)
        classes, numbers = read_class_folders(paths, has_splits, level, job)
        if not are_patients(numbers, samples.groups):
            return classes, numbers
        del job.notes[noted:]
    if any("/" in path for path in paths):
        job.facts.append(("labels", "none, as a folder holds one patient; see --label-level"))
    return [], []


def _note_masks(paths: Sequence[str], job: Conversion) -> None:
    """BraTS, KiTS and their like keep each case's mask beside its images."""
    if count := sum(format_of(path) == "nifti" and is_mask_name(path) for path in paths):
        job.notes.append(
            f"volumes that are named as masks, kept as images: {count:,}; to leave them out, "
            "give a list of the other files"
        )


def _is_image(file: Path) -> bool:
    return is_image_name(file.name) or is_unnamed_dicom(file.name, partial(open_file, file))


def _check_unlabelled(
    table: Path, paths: Sequence[str], labels: Sequence[int], job: Conversion
) -> None:
    without = [printable(paths[n]) for n, label in enumerate(labels) if label == NO_LABEL]
    if len(without) == len(paths):
        raise UserError(f"{table} labels only images of other splits; choose one with --split")
    if listed := some(without, most=MOST_LISTED):
        if job.strict:
            raise UserError(f"{table} has no label for {listed}; fix it, or leave out --strict")
        job.notes.append(f"images without a label in the table, kept: {len(without):,}: {listed}")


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
        if prefix and _RUN_FILES.issubset(entry.name for entry in entries):
            return
        for entry in entries:
            path = prefix + entry.name
            # DirEntry.is_dir raises on a link that points at itself.
            if not (Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()):
                if is_image_name(entry.name) or _is_image(Path(entry)):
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
