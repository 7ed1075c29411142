"""`outrigger shard`: a folder, Parquet, a TSV, photos with masks or pairs to WebDataset shards."""

import argparse
from typing import get_args

from outrigger.api.sharding import Kind, shard
from outrigger.cli.parser import Parser
from outrigger_data import flag_types
from outrigger_data.convert import masks, tsv
from outrigger_data.convert.mask_survey import NAME_FILES
from outrigger_data.convert.mask_values import VOID, Orientation
from outrigger_data.convert.pairs import LISTS
from outrigger_data.convert.segmentation_layouts import LAYOUTS
from outrigger_data.escaping import escaped
from outrigger_data.images import label_maps
from outrigger_data.shards import writer
from outrigger_data.shards.index import read_index
from outrigger_data.terminal import plain_console, print_dataset

SWITCH = argparse.BooleanOptionalAction


def main(argv: list[str]) -> None:
    has_folders = any(word.partition("=")[0] in ("--images", "--masks") for word in argv)
    written = shard(**vars(_parser(has_folders).parse_args(argv)))
    skipped = [("skipped", f"{n:,}: {cause}") for cause, n in written.skipped.items()]
    print_dataset(read_index(written.path), [*written.facts.items(), *skipped])
    if written.val:
        print_dataset(read_index(written.val.path))
    for note in written.notes:
        plain_console().print(escaped(f"note: {note}"))


def _parser(has_folders: bool) -> Parser:
    """SOURCE is optional only beside `--images`, or no flag could stand between it and OUT."""
    parser = Parser(prog="outrigger shard", description="Turn images into WebDataset shards.")
    kinds = parser.add_subparsers(required=True, metavar=f"{{{','.join(get_args(Kind))}}}")

    def kind(name: str, text: str, source: str, optional: bool = False) -> Parser:
        sub = kinds.add_parser(name, help=text, description=f"Shard {text}.")
        nargs = "?" if optional else None
        sub.add_argument("source", nargs=nargs, metavar="SOURCE", help=source)
        sub.add_argument("out", metavar="OUT", help="the folder for the shards")
        sub.set_defaults(kind=name)
        _add_shared_flags(sub)
        _add_scaling_flags(sub, tiles=name not in ("masks", "pairs"))
        return sub

    sub = kind("folder", "a folder of images", "a folder, a zip of one, or a list of paths")
    sub.add_argument(
        "--labels",
        action=SWITCH,
        default=True,
        help="take an image's folder, or a list's label column, as its class (default: on)",
    )
    sub.add_argument(
        "--label-level",
        type=flag_types.integer(1),
        metavar="N",
        help="which folder of an image's path is its class, counted from 1 below SOURCE "
        "(default: the first that is not a split)",
    )
    sub.add_argument(
        "--label-table",
        metavar="TABLE",
        help="a CSV or TSV file that gives each image its class",
    )
    _add_split_flag(sub)
    _add_column_flags(sub)

    sub = kind("parquet", "images as the Hugging Face hub stores them", "a file, or a folder")
    _add_split_flag(sub)
    sub.add_argument("--labels", action=SWITCH, default=True, help="keep the labels (default: on)")
    _add_column_flags(sub)

    root = "the data set's folder; leave it out with --images and --masks"
    void = f"negative values, and {' '.join(map(label_maps.format_value, VOID))} where void"
    sub = kind("segmentation", "photos with their masks, for `eval dense`", root, has_folders)
    _add_mask_flags(sub, f"are not scored (default: {void})")

    sub = kind("masks", "photos with segmentation masks, as SemCL pairs", root, has_folders)
    _add_mask_flags(sub, f"make no anchor (default, unless the layout fixes them: 0, {void})")
    sub.add_argument(
        "--min-area",
        type=flag_types.share,
        default=masks.MIN_AREA,
        metavar="SHARE",
        help="a region must cover more than this share of the photo (default: %(default)s)",
    )
    sub.add_argument(
        "--compact",
        action=SWITCH,
        default=False,
        help="store the photo and a mask, in place of two lossless images",
    )

    sub = kind("pairs", "ready-made SemCL pairs", "a folder with VOC_ImgList.txt or its like")
    sub.add_argument(
        "--dataset",
        nargs="+",
        choices=LISTS,
        default=(),
        help="the lists to read (default: every one present)",
    )

    sub = kind("tsv", "a TSV of base64 images", "a file with rows of key, label and image")
    _add_column_flags(sub)
    sub.add_argument(
        "--labels",
        choices=get_args(tsv.Labels),
        default="auto",
        help="how to read the labels (default: auto)",
    )
    return parser


def _add_shared_flags(parser: Parser) -> None:
    add = parser.add_argument_group("shards").add_argument
    add(
        "--max-samples",
        type=flag_types.integer(1),
        default=writer.MAX_SAMPLES,
        metavar="N",
        help="the most samples in a shard (default: %(default)s)",
    )
    add(
        "--max-size",
        type=flag_types.byte_size,
        default=writer.MAX_BYTES,
        metavar="SIZE",
        help="the largest shard, such as 500MB or 2GiB (default: 1GB)",
    )
    add(
        "--resize",
        type=flag_types.integer(1),
        metavar="PX",
        help="shrink images whose short side is longer than this (default: keep the bytes)",
    )
    add("--seed", type=flag_types.seed, default=0, help="of the shuffle (default: 0)")
    add(
        "-j",
        "--workers",
        type=flag_types.workers,
        default=flag_types.default_workers(),
        metavar="N",
        help="processes that read and decode (default: %(default)s)",
    )
    add("--overwrite", action=SWITCH, default=False, help="replace the data set in OUT")
    add("--strict", action=SWITCH, default=False, help="stop at an input that would be skipped")
    add(
        "--val-share",
        type=flag_types.share,
        metavar="SHARE",
        help="hold out this share of each class, such as 0.1",
    )
    add("--val-out", metavar="DIR", help="the folder for those shards")


def _add_scaling_flags(parser: Parser, tiles: bool) -> None:
    add = parser.add_argument_group("deep, multi-band and large images").add_argument
    add(
        "--bands",
        type=flag_types.integer(1),
        nargs=3,
        metavar=("I", "J", "K"),
        help="the bands to show as red, green and blue, counted from 1",
    )
    add(
        "--range",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the values of images deeper than 8 bits that become black and white "
        "(default: for each band, percentiles of the whole set)",
    )
    add(
        "--range-from",
        metavar="DIR",
        help="take the range and bands of other shards, such as the training set, or of an export",
    )
    add("--nodata", type=float, metavar="VALUE", help="the fill value (default: each file's own)")
    if tiles:
        add("--tile", type=flag_types.cropsize, metavar="SIZE", help="cut each image into squares")
        add("--keep-empty", action=SWITCH, default=False, help="keep tiles of one flat colour")


def _add_column_flags(parser: Parser) -> None:
    for name in ("image", "label"):
        help = f"the {name}s' column, by title or by number from 1 (default: the one that fits)"
        parser.add_argument(f"--{name}-column", metavar="COLUMN", help=help)
    parser.add_argument(
        "--na-values",
        nargs="*",
        metavar="LABEL",
        help="the labels that mean no label (default: N/A, NaN, null, -1 and their like)",
    )


def _add_split_flag(parser: Parser) -> None:
    help = "of a source that has several, such as val or test; or `all` (default: train)"
    parser.add_argument("--split", metavar="NAME", help=help)


def _add_mask_flags(parser: Parser, what_ignored_do: str) -> None:
    add = parser.add_argument
    add("--layout", choices=LAYOUTS, help="of SOURCE (default: the one that fits)")
    _add_split_flag(parser)
    add("--aug", action=SWITCH, default=False, help="voc: use SegmentationClassAug")
    add("--images", metavar="DIR", help="a folder of photos, in place of SOURCE")
    add("--masks", metavar="DIR", help="their masks, named like a0.png or a0_mask.png")
    add(
        "--ignore",
        nargs="*",
        type=flag_types.mask_value,
        metavar="VALUE",
        help=f"values or colours ('#804080', 128,64,128) that {what_ignored_do}",
    )
    add(
        "--classes",
        metavar="FILE",
        help="a class on each line: `road`, `3 road` or `128 64 128 road` "
        f"(default: SOURCE's {' or '.join(NAME_FILES)})",
    )
    add(
        "--mask-orientation",
        choices=get_args(Orientation),
        help="whether masks were drawn after or before the photo's EXIF turn, where their size "
        "fits both (default: as the other masks show)",
    )
