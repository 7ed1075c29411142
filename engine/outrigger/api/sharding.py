"""`outrigger.shard`: images of any source to WebDataset shards."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack

from pydantic import ByteSize, Field
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from outrigger.api.arguments import AnyPath, Count, Workers, checked
from outrigger_data.errors import UserError

Kind = Literal["folder", "parquet", "tsv", "segmentation", "masks", "pairs"]
Column = Annotated[str, Field(coerce_numbers_to_str=True)]


class ShardOptions(TypedDict, total=False):
    """The flags of `outrigger shard`, with underscores."""

    max_samples: Count
    max_size: Annotated[ByteSize, Field(ge=10_240)] | Annotated[int, Field(ge=10_240)]
    resize: Count | None
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    workers: Workers
    overwrite: bool
    strict: bool
    val_share: Annotated[float, Field(gt=0, lt=1)] | None
    val_out: AnyPath | None
    bands: tuple[Count, Count, Count] | None
    range: tuple[float, float] | None
    range_from: AnyPath | None
    nodata: float | None
    tile: Count | None
    keep_empty: bool
    labels: bool | Literal["auto", "integer", "text", "none"]
    label_table: AnyPath | None
    label_level: Count | None
    na_values: Sequence[Column] | None
    image_column: Column | None
    label_column: Column | None
    split: str | None
    layout: str | None
    aug: bool
    images: AnyPath | None
    masks: AnyPath | None
    ignore: Sequence[int | str] | None
    classes: AnyPath | None
    mask_orientation: Literal["upright", "stored"] | None
    min_area: Annotated[float, Field(ge=0, lt=1)]
    compact: bool
    dataset: Sequence[Literal["voc", "coco", "ade", "city"]]


_SHARED = "max_samples max_size resize seed workers overwrite strict val_share val_out "
_SHARED += "bands range range_from nodata"
_TABLE = "tile keep_empty labels image_column label_column na_values"
_MASKS = "split layout aug images masks ignore classes mask_orientation"
_OWN = {
    "folder": f"{_TABLE} split label_table label_level",
    "parquet": f"{_TABLE} split",
    "tsv": _TABLE,
    "segmentation": f"{_MASKS} tile keep_empty",
    "masks": f"{_MASKS} min_area compact",
    "pairs": "dataset",
}


@dataclass(frozen=True)
class Shards:
    """A data set that was written. It stands for its folder wherever a path is taken."""

    path: Path
    samples: int
    classes: list[str]
    scaling: dict[str, Any] | None
    """The `bands`, `range` and `nodata` that made 8-bit RGB of the images, if any did."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many inputs were left out, by cause."""
    notes: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    val: "Shards | None" = None

    def __fspath__(self) -> str:
        return str(self.path)


@checked
def shard(
    source: AnyPath | None,
    out: AnyPath,
    *,
    kind: Kind = "folder",
    progress: bool = True,
    **options: Unpack[ShardOptions],
) -> Shards:
    """Do as `outrigger shard KIND SOURCE OUT`. `progress` also lists skipped inputs."""
    from outrigger_data.progress import Observer
    from outrigger_data.terminal import TerminalObserver

    if foreign := sorted(options.keys() - f"{_SHARED} {_OWN[kind]}".split()):
        raise UserError(f"outrigger.shard: {foreign[0]} is no option of kind={kind!r}")
    convert, keywords = _converter(kind, source, dict(options))
    with TerminalObserver() if progress else nullcontext(Observer()) as observer:
        summary = convert(out=out, observer=observer, **keywords)
    train, val = (
        index
        and Shards(
            index.folder, index.samples, index.classes, index.scaling and index.scaling.to_dict()
        )
        for index in (summary.index, summary.val_index)
    )
    skipped = dict(summary.skipped.most_common())
    return replace(train, skipped=skipped, notes=summary.notes, facts=dict(summary.facts), val=val)


def _converter(kind: Kind, source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the kind's function, and its keywords."""
    from outrigger_data.convert import folder, masks, pairs, parquet, segmentation, tsv
    from outrigger_data.convert.given_scaling import given_scaling
    from outrigger_data.convert.tiling import Tiling

    asked = (options.pop(name, None) for name in ("bands", "range", "range_from", "nodata"))
    options["scaling"] = given_scaling(*asked)
    size, keep_empty = options.pop("tile", None), options.pop("keep_empty", False)
    if size:
        options["tiling"] = Tiling(size, keep_empty)
    elif keep_empty:
        raise UserError("--keep-empty is about tiles; add --tile SIZE")
    for flag, name in (("max_size", "max_bytes"), ("dataset", "datasets")):
        if flag in options:
            options[name] = options.pop(flag)
    if (labels := options.get("labels")) is not None:
        as_tsv = {True: "auto", False: "none"}.get(labels, labels)
        options["labels"] = as_tsv if kind == "tsv" else as_tsv != "none"
    if kind in ("segmentation", "masks"):
        source = _mask_source(source, options)
    elif source is None:
        raise UserError(f"outrigger.shard: kind={kind!r} needs a source")
    functions = {
        "folder": folder.shard_folder,
        "parquet": parquet.shard_parquet,
        "tsv": tsv.shard_tsv,
        "segmentation": segmentation.shard_segmentation,
        "masks": masks.shard_masks,
        "pairs": pairs.shard_pairs,
    }
    return functions[kind], {"source": source, **options}


def _mask_source(source: Path | None, options: dict[str, Any]) -> Any:
    """Take the options that describe the masks out of `options`."""
    from outrigger_data.convert.mask_survey import MaskSource
    from outrigger_data.convert.segmentation_layouts import LAYOUTS
    from outrigger_data.images.label_maps import parse_value

    options["orientation"] = options.pop("mask_orientation", None)
    given = {one.name: options.pop(one.name, None) for one in fields(MaskSource)}
    if given["layout"] not in (None, *LAYOUTS):
        raise UserError(f"layout is one of {', '.join(LAYOUTS)}")
    if given["ignore"]:
        try:
            given["ignore"] = [parse_value(str(value)) for value in given["ignore"]]
        except ValueError:
            raise UserError("ignore takes numbers, and colours such as '#804080'") from None
    return MaskSource(**{k: v for k, v in given.items() if v is not None}, source=source)
