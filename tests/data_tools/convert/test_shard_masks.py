from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image

from outrigger.cli.main import main
from outrigger_data.images.decoding import decode
from support.mask_samples import COLOURS, PHOTO, label_maps, palette, stripes, turned, voc
from support.shard_samples import contents, encoded, put, stock_samples


def shard(source, out, layout, *flags):
    return main(["shard", "masks", str(source), str(out), "--layout", layout, *map(str, flags)])


def sides(sample):
    return decode(sample["anchor.webp"]), decode(sample["nonanchor.webp"])


def anchor_columns(out):
    """Check that every pair splits PHOTO exactly, and return the columns that each anchor shows."""
    found = []
    for anchor, rest in map(sides, stock_samples(out)):
        assert np.array_equal(anchor + rest, PHOTO) and not np.minimum(anchor, rest).any()
        found.append(np.flatnonzero(anchor.any(axis=(0, 2))).tolist())
    return sorted(found)


def test_voc_takes_the_listed_ids_and_classes_1_to_20(tmp_path):
    voc(tmp_path / "VOCdevkit/VOC2012")
    assert shard(tmp_path, tmp_path / "out", "voc") == 0
    assert anchor_columns(tmp_path / "out") == [[0], [1]]


def test_a_voc_list_gives_the_same_shards_however_it_was_saved(tmp_path):
    shard(voc(tmp_path / "clean", b"a\nb\n"), tmp_path / "one", "voc")
    shard(voc(tmp_path / "messy", b"\xef\xbb\xbfa \r\n\r\n\tb.jpg\r\na"), tmp_path / "two", "voc")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_aug_reads_the_grey_masks_of_its_own_list(tmp_path):
    root = voc(tmp_path / "in")
    put(root / "SegmentationClassAug/b.png", encoded(stripes(0, 0, 5, 255)))
    line = b"/JPEGImages/b.jpg /SegmentationClassAug/b.png\n"
    put(root / "ImageSets/SegmentationAug/train_aug.txt", line)
    shard(root, tmp_path / "out", "voc", "--aug")
    assert anchor_columns(tmp_path / "out") == [[2]]


def test_coco_stuff_counts_0_as_a_class(tmp_path):
    put(tmp_path / "train2017/1.jpg", encoded(PHOTO))
    put(
        tmp_path / "stuffthingmaps_trainval2017/train2017/1.png", encoded(stripes(0, 181, 182, 255))
    )
    shard(tmp_path, tmp_path / "out", "coco-stuff")
    assert anchor_columns(tmp_path / "out") == [[0], [1]]


def test_ade20k_takes_the_visible_part_of_each_training_instance(tmp_path):
    for split in ("training", "validation"):
        stem = tmp_path / f"images/ADE/{split}/urban/street/ADE_1"
        put(stem.with_suffix(".jpg"), encoded(PHOTO))
        put(stem.with_name("ADE_1_seg.png"), encoded(PHOTO))
        put(stem / "instance_000_ADE_1.png", encoded(stripes(255, 128, 0)))
        put(stem / "instance_001_ADE_1.png", encoded(stripes(0, 255, 255, 0)))
    shard(tmp_path, tmp_path / "out", "ade20k")
    assert anchor_columns(tmp_path / "out") == [[0], [1, 2]]


def test_cityscapes_takes_its_19_classes_with_pole_groups_as_poles(tmp_path):
    for split in ("train", "val"):
        put(tmp_path / f"leftImg8bit/{split}/ulm/ulm_0_leftImg8bit.png", encoded(PHOTO))
        mask = stripes(*range(4, 34))
        for kind in ("labelIds", "instanceIds", "color"):
            put(tmp_path / f"gtFine/{split}/ulm/ulm_0_gtFine_{kind}.png", encoded(mask))
    assert shard(tmp_path, tmp_path / "out", "cityscapes", "--strict") == 0
    ids = [[column + 4 for column in columns] for columns in anchor_columns(tmp_path / "out")]
    assert ids == [
        [7],
        [8],
        [11],
        [12],
        [13],
        [17, 18],
        *([n] for n in (*range(19, 29), 31, 32, 33)),
    ]


CLEAR = np.array([[9, 99, 9, 0], [128, 0, 0, 255], [0, 0, 128, 255]], np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        stripes(1, 2, 2, 255, 0),
        palette(stripes(1, 2, 2, 255, 0)),
        stripes(256, 512, 512, 65535, 0, dtype=np.uint16),
        np.dstack([stripes(1, 2, 2, 255, 0)] * 3),
        COLOURS[stripes(1, 2, 2, 3, 0)],
        CLEAR[stripes(1, 2, 2, 0)],
    ],
    ids=["grey", "palette", "16-bit", "grey as RGB", "colours", "transparent"],
)
def test_every_kind_of_label_map_gives_the_same_pairs(tmp_path, mask):
    shard(label_maps(tmp_path, mask), tmp_path / "out", "label-maps")
    assert anchor_columns(tmp_path / "out") == [[0], [1, 2]]


@pytest.mark.parametrize("mask", [stripes(255, 0), stripes(1, 0, dtype=bool)])
def test_white_is_the_region_of_a_black_and_white_mask(tmp_path, mask):
    shard(label_maps(tmp_path, mask), tmp_path / "out", "label-maps")
    assert anchor_columns(tmp_path / "out") == [[0]]


@pytest.mark.parametrize(
    "masks",
    [
        [stripes(255, 255, 0)] * 4 + [stripes(255, 255, 128, 0)],
        [stripes(255, 255, 128, 0)] * 2,
        [stripes(255, 255, 0)] + [stripes(1, 1, 0)] * 4,
    ],
    ids=["one soft edge", "all soft edges", "0/1 and 0/255"],
)
def test_white_that_may_be_region_or_void_needs_ignore(tmp_path, capsys, masks):
    for name, mask in enumerate(masks):
        label_maps(tmp_path, mask, name)
    assert shard(tmp_path, tmp_path / "out", "label-maps") == 1
    error = capsys.readouterr().err
    assert "masks/0.png" in error and "--ignore" in error
    assert shard(tmp_path, tmp_path / "out", "label-maps", "--ignore", 0, 128) == 0
    assert anchor_columns(tmp_path / "out") == [[0, 1]] * len(masks)


def test_wide_void_and_a_mask_of_void_alone_leave_255_as_void(tmp_path):
    for name, mask in enumerate([stripes(1, 255, 255, 0), stripes(150, 255, 0), stripes(255, 0)]):
        label_maps(tmp_path, mask, name)
    assert shard(tmp_path, tmp_path / "out", "label-maps") == 0
    assert anchor_columns(tmp_path / "out") == [[0], [0]]


@pytest.mark.parametrize(
    ("flags", "columns"),
    [
        ([], [[0], [0], [1], [1]]),
        (["--ignore", "#000000", "#000080"], [[0], [0], [2], [2]]),
    ],
)
def test_colours_are_looked_up_in_each_palette(tmp_path, capsys, flags, columns):
    for name, order in (("a", [1, 0, 3, 2]), ("b", [2, 3, 1, 0])):
        mask = Image.fromarray(stripes(*map(order.index, (1, 2, 3, 0))))
        mask.putpalette(COLOURS[order].tobytes())
        label_maps(tmp_path, mask, name)
    shard(tmp_path, tmp_path / "out", "label-maps", *flags)
    assert anchor_columns(tmp_path / "out") == columns
    assert "no mask" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "mask",
    [
        np.dstack([stripes(1, 2, 2, 65535, 0, dtype=np.uint16)] * 3),
        np.dstack([stripes(1, 2, 2, 0), stripes(0), stripes(0)]),
    ],
    ids=["grey", "one channel"],
)
def test_a_16_bit_rgb_mask_keeps_its_small_ids(tmp_path, mask):
    label_maps(tmp_path, stripes(0))
    cv2.imwrite(str(tmp_path / "masks/a.png"), mask.astype(np.uint16))
    shard(tmp_path, tmp_path / "out", "label-maps")
    assert anchor_columns(tmp_path / "out") == [[0], [1, 2]]


def test_ignore_replaces_the_defaults_and_takes_colours(tmp_path, capsys):
    label_maps(tmp_path, COLOURS[stripes(0, 1, 2, 3)])
    shard(tmp_path, tmp_path / "out", "label-maps", "--ignore", "#800000", "224,224,192", 77)
    assert anchor_columns(tmp_path / "out") == [[0], [2]]
    assert "occur in no mask: 77" in capsys.readouterr().out


def test_a_region_must_cover_more_than_the_minimum(tmp_path):
    mask = stripes(0)
    mask[:6, 0], mask[:7, 1], mask[:, 2] = 1, 2, 3  # 1% is 6 pixels
    shard(label_maps(tmp_path, mask), tmp_path / "default", "label-maps")
    shard(tmp_path, tmp_path / "larger", "label-maps", "--min-area", "2%")
    assert anchor_columns(tmp_path / "default") == [[1], [2]]
    assert anchor_columns(tmp_path / "larger") == [[2]]


@pytest.mark.parametrize(
    ("orientation", "mask", "flags"),
    [
        (6, encoded(stripes(1, 0)), []),
        (6, encoded(np.rot90(stripes(1, 0))), []),
        (3, turned(stripes(1, 0), 3), []),
        (6, turned(stripes(1, 0), 6, "TIFF"), []),
        (3, encoded(stripes(1, 0)), ["--mask-orientation", "upright"]),
        (3, encoded(np.rot90(stripes(1, 0), 2)), ["--mask-orientation", "stored"]),
    ],
    ids=["upright", "stored", "own EXIF", "own TIFF tag", "doubtful", "told"],
)
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_a_mask_stays_aligned_with_a_rotated_photo(
    tmp_path, capsys, format, orientation, mask, flags
):
    put(tmp_path / f"images/a.{format}", turned(PHOTO, orientation, format))
    put(tmp_path / "masks/a.png", mask)
    if flags:
        assert shard(tmp_path, tmp_path / "out", "label-maps") == 1
        assert "--mask-orientation" in capsys.readouterr().err
    shard(tmp_path, tmp_path / "out", "label-maps", *flags)
    assert anchor_columns(tmp_path / "out") == [[0]]


def test_a_doubtful_mask_follows_those_whose_size_shows_their_orientation(tmp_path):
    for name, orientation, quarters in (("a", 6, 1), ("b", 3, 2)):
        put(tmp_path / f"images/{name}.png", turned(PHOTO, orientation))
        put(tmp_path / f"masks/{name}.png", encoded(np.rot90(stripes(1, 0), quarters)))
    shard(tmp_path, tmp_path / "out", "label-maps")
    assert anchor_columns(tmp_path / "out") == [[0], [0]]


def test_what_makes_no_pair_is_named_and_counted(tmp_path, capsys):
    for name in ("good", "nomask", "nophoto", "twin", "jpeg"):
        label_maps(tmp_path, stripes(1, 0), name)
    label_maps(tmp_path, stripes(1, 0)[:10], "small")
    label_maps(tmp_path, stripes(1), "full")
    (tmp_path / "masks/nomask.png").unlink()
    (tmp_path / "images/nophoto.png").unlink()
    put(tmp_path / "images/twin.jpg", encoded(PHOTO))
    put(tmp_path / "masks/jpeg.png", encoded(stripes(1, 0), "JPEG"))
    assert shard(tmp_path, tmp_path / "out", "label-maps") == 0
    assert anchor_columns(tmp_path / "out") == [[0]]
    printed = capsys.readouterr()
    for name, cause in {
        "images/nomask.png": "missing mask",
        "masks/nophoto.png": "missing image",
        "images/twin.jpg": "ambiguous name",
        "masks/jpeg.png": "lossy mask",
        "masks/small.png": "size mismatch",
        "masks/full.png": "region covers the whole image",
    }.items():
        assert f"{name}: {cause}" in printed.err and f"1: {cause}" in printed.out


def test_resize_keeps_the_two_sides_apart(tmp_path):
    label_maps(tmp_path, stripes(*[1] * 10, 0))
    shard(tmp_path, tmp_path / "out", "label-maps", "--resize", 10)
    ((anchor, rest),) = map(sides, stock_samples(tmp_path / "out"))
    assert anchor.shape == (10, 15, 3)
    assert anchor[:, :5].all() and rest[:, 5:].all()
    assert not anchor[:, 5:].any() and not rest[:, :5].any()


def test_the_pairs_of_one_photo_spread_over_the_set_with_any_workers(tmp_path):
    for name in "ab":
        label_maps(tmp_path, stripes(*range(17)), name)
    for workers in (0, 2):
        shard(tmp_path, tmp_path / f"out{workers}", "label-maps", "-j", workers)
    assert contents(tmp_path / "out0") == contents(tmp_path / "out2")
    photos = [sample["source"].split()[0] for sample in stock_samples(tmp_path / "out0")]
    assert len(photos) == 32 and min(Counter(photos[:16]).values()) in range(4, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["coco-stuff"], "has no train2017"),
        (["label-maps", "--aug"], "leave it out with --layout label-maps"),
        (["label-maps", "--min-area", "0.5"], "more than 50% of its photo"),
        (["label-maps", "--min-area", "5"], "'5', but it should be a share"),
        (["label-maps", "--ignore", "0,255"], "put spaces between several"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, arguments, message):
    assert shard(label_maps(tmp_path, stripes(1, 0)), tmp_path / "out", *arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folder", "layout", "pairs"),
    [("VOCdevkit/VOC2007", "voc", 32), ("coco_stuff", "coco-stuff", 74)],
)
def test_real_pairs_rebuild_their_photos(shared_data, tmp_path, folder, layout, pairs):
    root = shared_data / "segmentation" / folder
    assert shard(root, tmp_path, layout, "--strict", "-j", 0) == 0
    samples = stock_samples(tmp_path)
    assert len(samples) == pairs
    for sample in samples:
        anchor, rest = sides(sample)
        photo = decode((root / sample["source"].split()[0]).read_bytes())
        assert np.array_equal(anchor + rest, photo) and not np.minimum(anchor, rest).any()


def test_real_ade20k_gives_36_pairs(shared_data, tmp_path):
    root = shared_data / "segmentation/ADE20K_2021_17_01"
    assert shard(root, tmp_path, "ade20k", "--strict", "--resize", 64, "-j", 0) == 0
    assert len(stock_samples(tmp_path)) == 36
