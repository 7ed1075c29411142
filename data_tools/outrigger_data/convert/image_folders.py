"""A folder of images that is given as DATA: what it holds, and sharding it with no flags."""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from outrigger_data.convert.class_folders import UnclearClasses
from outrigger_data.convert.folder import find_images, shard_folder
from outrigger_data.convert.mask_survey import NAME_FILES, MaskSource
from outrigger_data.convert.packed_strings import PackedStrings
from outrigger_data.convert.pipeline import Conversion, Options, Summary
from outrigger_data.convert.segmentation import shard_segmentation
from outrigger_data.convert.segmentation_layouts import layouts_among
from outrigger_data.convert.splits import ALL, splits_of_images
from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.progress import Observer
from outrigger_data.shards.tar_listing import check_no_deeper_tars

_IMAGES_A_WORKER, _BYTES_A_WORKER = 500, 32 << 20
"""With less of both, starting it takes longer than its work."""
_FLAG_OF_SHARD = re.compile(r"(?<![\w/-])--(?!(bands|rgb|scale|range|range-from|nodata)\b)[a-z]")


@dataclass(frozen=True)
class FolderContents:
    root: Path
    stamp: str
    """A digest of the names, sizes, modification times and permissions of its files."""
    images: int
    bytes: int
    has_masks: bool
    split: str | None
    """The one to read, if it has splits and that is not `train`."""

    def shard(self, out: Path, pixels: PixelChoices, cores: int, observer: Observer) -> Summary:
        """Where the classes are ambiguous, there are none: pretraining does without."""
        workers = min(cores, max(self.images // _IMAGES_A_WORKER, self.bytes // _BYTES_A_WORKER))
        options = Options(pixels=pixels, workers=workers, observer=observer)
        if self.has_masks:
            source = MaskSource(self.root, split=self.split)
            return shard_segmentation(source, out, paths_from=self.root, **options)
        try:
            return shard_folder(self.root, out, split=self.split, **options)
        except UnclearClasses as error:
            summary = shard_folder(self.root, out, split=self.split, labels=False, **options)
            summary.notes.append(f"it has no labels: {error}")
            return summary

    def advice_on(self, message: str) -> str:
        """Return what to add to a message that names a flag which only `shard` has."""
        command = f"`outrigger shard {'segmentation' if self.has_masks else 'folder'}`"
        advice = f"; such flags belong to {command}, whose output is DATA too"
        return advice if _FLAG_OF_SHARD.search(message) else ""


def look_through(root: Path, split: str | None, cache: Path, observer: Observer) -> FolderContents:
    """`split` is the one wanted of a folder that has several. No image is opened."""
    others, digest, size = Counter[str](), hashlib.sha256(), 0
    job = Conversion(cache)
    paths = PackedStrings()

    def stamp(path: str) -> int:
        digest.update(ascii(path).encode())
        with suppress(OSError):
            status = (root / path).stat()
            digest.update(ascii((status.st_size, status.st_mtime_ns, status.st_mode)).encode())
            return status.st_size
        return 0

    for path in observer.track(find_images(root, job, others), None, "finding images"):
        paths.append(path)
        size += stamp(path)
    if not paths or any(suffix.endswith(("tar", "gz")) for suffix in others):
        check_no_deeper_tars(root, larger_than=size)
    if not paths:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in others.most_common(5))
        why = job.first_skip or (f"it has {kinds}" if kinds else "it is empty")
        raise UserError(
            f"{root} has no images, no tars and no index.json ({why}); check the path, or convert "
            "other files with `outrigger shard`"
        )

    layouts = layouts_among(root, {path.rpartition("/")[0] for path in paths})
    prefixes = tuple(prefix for prefix, _ in layouts)
    has_masks = 2 * sum(path.startswith(prefixes) for path in paths) > len(paths)
    for prefix in prefixes:
        lists = sorted((root / prefix).glob("ImageSets/*/*.txt"))
        for name in chain(NAME_FILES, (str(file.relative_to(root / prefix)) for file in lists)):
            stamp(prefix + name)
    is_published = has_masks and any(name != "label-maps" for _, name in layouts)
    if split and not (split != ALL if is_published else splits_of_images(paths)):
        split = None
    return FolderContents(root, digest.hexdigest(), len(paths), size, has_masks, split)
