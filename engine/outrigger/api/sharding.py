"""`outrigger.shard`: images of any source to WebDataset shards.

A source is a class here, named in the bases of `AnySource`. Its fields are its flags and its Python
keywords, and reach its converter as keywords. Its docstring opens its help.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrigger.api.python_functions import takes
from outrigger.settings.fields import SettingsGroup, setting
from outrigger.settings.pixels import PixelSettings
from outrigger.settings.value_types import (
    AnyPath,
    AnySize,
    Column,
    Count,
    CropSize,
    OneOrMore,
    Seed,
    Share,
    Workers,
)
from outrigger_data.convert import folder, pairs, parquet, segmentation, tsv
from outrigger_data.convert.mask_survey import NAME_FILES, MaskSource
from outrigger_data.convert.mask_values import VOID, Orientation
from outrigger_data.convert.masks import MIN_AREA, shard_masks
from outrigger_data.convert.pipeline import Summary
from outrigger_data.convert.segmentation_layouts import LAYOUTS
from outrigger_data.convert.tiling import Tiling
from outrigger_data.convert.volume_slices import Slicing
from outrigger_data.images.label_maps import format_value, parse_value
from outrigger_data.images.volumes.numpy_arrays import checked_letters
from outrigger_data.progress import Observer
from outrigger_data.shards.index import Index
from outrigger_data.shards.writer import MAX_BYTES, MAX_SAMPLES
from outrigger_data.terminal import TerminalObserver


def _mask_value(typed: object) -> int:
    try:
        return parse_value(str(typed))
    except ValueError:
        raise ValueError(
            "it is neither a number nor a colour such as '#804080' or 128,64,128; on the command "
            "line, put spaces between several, and OUT before the flag"
        ) from None


MaskValues = Annotated[list[Annotated[int | str, BeforeValidator(_mask_value)]], OneOrMore]
_IGNORE: dict[str, Any] = {"default": None, "several": "VALUE", "bare": ()}
_VALUES = "mask values or colours ('#804080', 128,64,128)"
_VOID = f"negative values, and {' '.join(map(format_value, VOID))} where void"
_COLUMN = "column, by title or by number from 1 (default: the one that fits)"


class Writing(SettingsGroup):
    help_heading = "shards"

    max_samples: Count = setting("the most samples in a shard", MAX_SAMPLES)
    max_size: AnySize = setting(
        "the largest shard, such as 500MB (default: 1GB)", MAX_BYTES, metavar="SIZE"
    )
    resize: Count | None = setting(
        "shrink images whose short side is longer than this (default: keep the bytes)",
        None,
        metavar="PX",
    )
    seed: Seed = setting("seeds the shuffle", 0)
    workers: Workers = setting("processes that read and decode", 0, also=("-j",))
    overwrite: bool = setting("replace a data set that is already there", False)
    strict: bool = setting("stop at an input that would be skipped", False)
    val_share: Share | None = setting(
        "hold out this share of each class for validation, such as 0.1", None, gt=0
    )
    val_out: AnyPath | None = setting("the folder for the validation shards", None, metavar="DIR")


class Source(PixelSettings, Writing):
    convert: ClassVar[Callable[..., Summary]]

    source: AnyPath = Field(description="the images' folder or file", kw_only=False)
    out: AnyPath = Field(description="the folder for the shards", kw_only=False)
    progress: bool = True


class Tiles(SettingsGroup):
    tile: CropSize | None = setting("cut each image into square tiles", None, metavar="SIZE")
    keep_empty: bool = setting("keep tiles of one flat colour, and blank slices", False)


class Volumes(SettingsGroup):
    axes: Annotated[str, BeforeValidator(checked_letters)] | None = setting(
        "the axes of .npy arrays and plain TIFF stacks, such as ZYX, CYX or YXZ: Y and X are an "
        "image's, C holds bands, and Z and T slices (default: by the shape)",
        None,
        metavar="LETTERS",
    )


class Split(SettingsGroup):
    split: str | None = setting(
        "the split to read, such as val or test, or `all` (default: train)", None, metavar="NAME"
    )


class Columns(SettingsGroup):
    image_column: Column | None = setting(f"the images' {_COLUMN}", None)
    label_column: Column | None = setting(f"the labels' {_COLUMN}", None)
    na_values: Annotated[list[str], OneOrMore] | None = setting(
        "the labels that mean no label (default: N/A, NaN, null, -1 and their like)",
        None,
        several="LABEL",
        bare=(),
    )


class WithMasks(Volumes, Split, Source):
    source: AnyPath | None = Field(  # type: ignore[assignment]
        description="the data set's folder; none with --images and --masks", kw_only=False
    )
    layout: Literal[tuple(LAYOUTS)] | None = setting(  # type: ignore[valid-type]
        "the data set's folder structure (default: the one that fits)", None
    )
    aug: bool = setting("voc: use SegmentationClassAug", False)
    images: AnyPath | None = setting("a folder of photos, in place of SOURCE", None, metavar="DIR")
    masks: AnyPath | None = setting(
        "their masks, named like a0.png or a0_mask.png", None, metavar="DIR"
    )
    classes: AnyPath | None = setting(
        "a class on each line: `road`, `3 road` or `128 64 128 road` "
        f"(default: SOURCE's {' or '.join(NAME_FILES)})",
        None,
        metavar="FILE",
    )
    mask_orientation: Orientation | None = setting(
        "whether masks were drawn after or before the photo's EXIF rotation, where their size "
        "fits both (default: as the other masks show)",
        None,
    )


class Folder(Columns, Tiles, Volumes, Split, Source):
    """Shard a folder of images or volumes (DICOM, NIfTI), a zip of one, or a list of paths.

    outrigger shard folder images/train shards/train
    """

    convert = staticmethod(folder.shard_folder)

    labels: bool = setting("take an image's folder, or a list's label column, as its class", True)
    label_level: Count | None = setting(
        "which folder of an image's path is its class, counted from 1 below SOURCE "
        "(default: the first that is not a split)",
        None,
    )
    label_table: AnyPath | None = setting("a CSV or TSV file that gives each image its class", None)


class Parquet(Columns, Tiles, Split, Source):
    """Shard a Parquet file, or a folder of them, as the Hugging Face hub stores images.

    outrigger shard parquet cifar10 shards/cifar10
    """

    convert = staticmethod(parquet.shard_parquet)

    labels: bool = setting("keep the labels", True)


class Tsv(Columns, Tiles, Source):
    """Shard a TSV file with rows of key, label and base64 image.

    outrigger shard tsv train.tsv shards/train
    """

    convert = staticmethod(tsv.shard_tsv)

    labels: Annotated[
        tsv.Labels,
        BeforeValidator(lambda kept: ("none", "auto")[kept] if isinstance(kept, bool) else kept),
    ] = setting("how to read the labels", "auto")


class Segmentation(Tiles, WithMasks):
    """Shard photos with their segmentation masks, for `eval dense`.

    outrigger shard segmentation VOCdevkit shards/voc-val --split val
    outrigger shard segmentation shards/train --images photos --masks masks
    """

    convert = staticmethod(segmentation.shard_segmentation)

    ignore: MaskValues | None = setting(
        f"{_VALUES} to leave unscored (default: {_VOID})", **_IGNORE
    )


class Masks(WithMasks):
    """Shard photos with segmentation masks as SemCL's contrastive pairs.

    outrigger shard masks VOCdevkit shards/voc --compact
    """

    convert = staticmethod(shard_masks)

    ignore: MaskValues | None = setting(
        f"{_VALUES} that make no anchor (default, unless the layout fixes them: 0, {_VOID})",
        **_IGNORE,
    )
    min_area: Share = setting(
        "a region must cover more than this share of the photo", MIN_AREA, metavar="SHARE"
    )
    compact: bool = setting("store the photo and a mask, in place of two lossless images", False)


class Pairs(Source):
    """Shard ready-made SemCL pairs, from a folder with VOC_ImgList.txt or its like.

    outrigger shard pairs ContrastivePairs shards/pairs
    """

    convert = staticmethod(pairs.shard_pairs)

    dataset: Annotated[list[Literal[tuple(pairs.LISTS)]], OneOrMore] | None = setting(  # type: ignore[valid-type]
        "the lists to read (default: every one present)", None, several="|".join(pairs.LISTS)
    )


class AnySource(Folder, Parquet, Tsv, Segmentation, Masks, Pairs):  # type: ignore[misc]
    """Turn images into WebDataset shards.

    outrigger shard folder images/train shards/train
    """

    source: AnyPath | None = Field(  # type: ignore[assignment]
        description="the images' folder or file; None with --images and --masks", kw_only=False
    )
    kind: str = setting(
        "'folder', or another KIND of `outrigger shard`, whose options it takes", "folder"
    )
    labels: bool | tsv.Labels = setting("keep the labels; for a TSV, how to read them", True)  # type: ignore[assignment]


@dataclass(frozen=True)
class Shards:
    """A data set that was written. It stands for its folder wherever a path is taken."""

    path: Path
    samples: int
    classes: list[str]
    scaling: dict[str, Any] | None
    """The `bands`, `range` and `nodata` of its 16-bit, float or multispectral images, if any."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many inputs were left out, by cause."""
    notes: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    val: "Shards | None" = None

    def __fspath__(self) -> str:
        return str(self.path)


@takes(AnySource)
def shard(options: Source) -> Shards:
    """Turn images into WebDataset shards, as `outrigger shard KIND` does.

        shards = outrigger.shard("images", "shards", val_share=0.1, val_out="shards-val")

    With `progress`, it shows a progress bar and lists the inputs that it skips.
    """
    return write_shards(options)


def write_shards(options: Source) -> Shards:
    keywords = _converter_keywords(options)
    with TerminalObserver() if options.progress else nullcontext(Observer()) as observer:
        summary = type(options).convert(observer=observer, **keywords)
    return replace(
        _shards_of(summary.index),
        skipped=dict(summary.skipped.most_common()),
        notes=summary.notes,
        facts=dict(summary.facts),
        val=_shards_of(summary.val_index) if summary.val_index else None,
    )


def _shards_of(index: Index) -> Shards:
    scaling = index.pixels.scaling() if index.pixels else None
    return Shards(index.folder, index.samples, index.classes, scaling)


def _converter_keywords(options: Source) -> dict[str, Any]:
    """The fields, of which some go together into one keyword."""
    renamed = {"max_size": "max_bytes", "dataset": "datasets", "mask_orientation": "orientation"}
    given = {renamed.get(name, name): value for name, value in options if value is not None}
    del given["progress"]
    given = {name: value for name, value in given.items() if name not in PixelSettings.model_fields}
    given["pixels"] = options.pixel_choices()
    slicing = Slicing(given.pop("axes", None), given.pop("keep_empty", False), "tile" in given)
    if "tile" in given:
        given["tiling"] = Tiling(given.pop("tile"), slicing.keep_empty)
    if isinstance(options, Volumes):
        given["slicing"] = slicing
    else:
        slicing.check_unused()
    if isinstance(options, WithMasks):
        about = {one.name: given.pop(one.name) for one in fields(MaskSource) if one.name in given}
        given["source"] = MaskSource(**about)
    return given
