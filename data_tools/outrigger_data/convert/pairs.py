"""A ContrastivePairs folder, as SemCL's authors' tool writes it, to shards."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

from outrigger_data.convert.image_files import (
    Preparation,
    Probe,
    for_shard,
    is_image_name,
    open_picture,
)
from outrigger_data.convert.pipeline import Conversion, Inputs, Options, Summary
from outrigger_data.convert.text_tables import listed_path, read_rows
from outrigger_data.convert.validation_split import groups_of
from outrigger_data.errors import UserError, some
from outrigger_data.progress import Skip
from outrigger_data.shards.writer import Sample

LISTS = {
    "voc": "VOC_ImgList",
    "coco": "COCO_ImgList",
    "ade": "ADE_ImgList",
    "city": "Cityscapes_ImgList",
}


def shard_pairs(
    source: Path, out: Path, *, datasets: Sequence[str] = (), **options: Unpack[Options]
) -> Summary:
    """Shard the pairs of the named `LISTS`, or of every one that `source` holds."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder; give the folder that holds the *_ImgList files")
    job = Conversion(out, **options)
    seen: dict[tuple[str, str], None] = {}
    for file in _find_lists(source, datasets):
        before = len(seen)
        for number, pair in _read_list(file, job):
            if pair in seen:
                job.skip(Skip(f"{file.name} line {number}", "repeated row", pair[0]))
            seen[pair] = None
        if len(seen) == before:
            raise UserError(
                f"{file} lists no pair of its own; a line should read like "
                "voc/X_anchor0.jpg,voc/X_Nanchor0.jpg, or leave the list out with --dataset"
            )
    pairs = list(seen)
    # The names of one photo's pairs differ only from `_anchor` on.
    scenes = groups_of(anchor.partition("_anchor")[0] for anchor, _ in pairs)
    inputs = Inputs(
        pairs.__getitem__, len(pairs), lambda pair: Probe(source / pair[1]), groups=scenes
    )
    return job.write(partial(_read_pair, source), inputs, kind="pairs")


def _find_lists(source: Path, datasets: Sequence[str]) -> list[Path]:
    files = []
    named = {file.name.lower(): file for file in sorted(source.iterdir())}
    for name, stem in LISTS.items():
        if datasets and name not in datasets:
            continue
        present = [file for end in (".txt", ".csv") if (file := named.get(stem.lower() + end))]
        if datasets and not present:
            raise UserError(f"{source} has no {stem}.txt or .csv; take {name} out of --dataset")
        if len({frozenset(_listed_pairs(file)) for file in present}) > 1:
            raise UserError(f"{some(list(map(str, present)))} list different pairs; remove one")
        files += present[:1]
    if not files:
        names = ", ".join(f"{stem}.txt" for stem in LISTS.values())
        raise UserError(
            f"{source} has none of {names}; to make pairs from masks, use `outrigger shard masks`"
        )
    return files


def _listed_pairs(file: Path) -> Iterator[frozenset[str]]:
    rows = read_rows(file, "a pair")
    return (frozenset(paths) for _, cells in rows if (paths := _image_paths(cells)))


def _read_list(file: Path, job: Conversion) -> Iterator[tuple[int, tuple[str, str]]]:
    started = False
    for number, cells in read_rows(file, "a pair"):
        paths = _image_paths(cells)
        if len(paths) == 2:
            started = True
            anchor, rest = paths
            swapped = "_Nanchor" in anchor and "_anchor" in rest
            yield number, (rest, anchor) if swapped else (anchor, rest)
        elif paths or started:  # else it is a header
            detail = f"expected two image paths, found {','.join(cells)[:100]!r}"
            job.skip(Skip(f"{file.name} line {number}", "bad row", detail))


def _image_paths(cells: list[str]) -> list[str]:
    """Spreadsheets and pandas add columns."""
    return [listed_path(cell) for cell in cells if is_image_name(cell)]


def _read_pair(root: Path, preparation: Preparation, pair: tuple[str, str]) -> Sample:
    photos = [open_picture(root / path, path, preparation) for path in pair]
    sizes = [photo.size for photo in photos]
    if sizes[0] != sizes[1]:
        detail = "it is {}×{}, and {} is {}×{}".format(*sizes[0], pair[1], *sizes[1])
        raise Skip(pair[0], "size mismatch", detail)
    stored = (for_shard(photo, preparation, pair[0]) for photo in photos)
    images, extensions, remarks = zip(*stored, strict=True)
    return Sample(images, extensions, None, pair[0], tuple(dict.fromkeys(remarks[0] + remarks[1])))
