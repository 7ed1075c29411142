import json

import numpy as np
import pytest
from PIL import Image

from outrigger.cli.main import main
from outrigger.data.dataset import Dataset
from outrigger.evaluation.labels import match_mask_classes
from outrigger_data.convert.class_names import read_class_names
from outrigger_data.errors import UserError
from outrigger_data.images.label_maps import parse_value
from outrigger_data.images.stored_masks import decode_classes
from outrigger_data.shards.index import read_index
from outrigger_data.shards.shard_sets import union
from support.mask_samples import COLOURS, PHOTO, label_maps, palette, stripes, turned, voc
from support.segmented_sets import write_scenes
from support.shard_samples import contents, encoded, put, stock_samples


def shard(*words):
    return main(["shard", "segmentation", *map(str, words)])


def columns(out, count=5):
    """Return, by photo, the class of each of the first columns; None where it is ignored."""
    names = [*read_index(out).classes, None]
    return {
        sample["source"]: [names[n] for n in decode_classes(sample["mask.png"])[0, :count]]
        for sample in stock_samples(out)
    }


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        (stripes(1, 2, 2, 255, 0), "soil\ncrop\nweed"),
        (palette(stripes(1, 2, 2, 255, 0)), "0 soil\n1 crop\n2 weed"),
        (stripes(256, 512, 512, 65535, 0, dtype=np.uint16), "soil,0\ncrop,256\nweed,512"),
        (COLOURS[stripes(1, 2, 2, 3, 0)], "0 0 0 soil\n128 0 0 crop\n0 0 128 weed"),
    ],
    ids=["grey", "palette", "16-bit", "colours"],
)
def test_every_kind_of_mask_gives_the_same_sample(tmp_path, mask, names):
    label_maps(tmp_path, mask), put(tmp_path / "names.txt", names.encode())
    folders = "--images", tmp_path / "images", "--masks", tmp_path / "masks"
    assert shard(*folders, tmp_path / "out", "--classes", tmp_path / "names.txt") == 0
    assert columns(tmp_path / "out") == {"images/a.png": ["crop", "weed", "weed", None, "soil"]}
    assert Dataset([tmp_path / "out"]).read(0).images == (encoded(PHOTO),)
    soil, crop, weed = np.asarray(mask)[0, [4, 0, 1]].tolist()
    assert read_index(tmp_path / "out").mask_values == [soil, crop, weed]


def test_mask_values_are_matched_by_name_in_a_union(tmp_path):
    def values(*sets):
        return union(Dataset([tmp_path / f"{name}.out" for name in sets]).sets).mask_values

    listed = {"a": "3 road\n7 car\n9 bus", "b": "7 sky\n3 Car", "c": "4 sky\n3 Car"}
    for name, lines in listed.items():
        root = label_maps(
            tmp_path / name, stripes(3, int(lines[0])) if name > "a" else stripes(3, 7)
        )
        put(root / "class_names.txt", lines.encode())
        assert shard(root, tmp_path / f"{name}.out") == 0
    assert (values("a"), values("a", "c"), values("a", "b")) == ([3, 7, 9], [3, 7, 9, 4], None)


@pytest.mark.parametrize(
    ("mask", "flags", "expected"),
    [
        (stripes(10, 2, 255, 0), [], ["10", "2", None, "0"]),
        (stripes(10, 2, 255, 0), ["--ignore", 0, 2], ["10", None, "255", None]),
        (stripes(255, 0), [], ["255", "0", "0", "0"]),
        (COLOURS[stripes(1, 3, 0)], [], ["#800000", None, "0", "0"]),
    ],
)
def test_without_names_a_class_is_called_by_its_value(tmp_path, mask, flags, expected):
    assert shard(label_maps(tmp_path, mask), tmp_path / "out", *flags) == 0
    assert columns(tmp_path / "out", 4) == {"images/a.png": expected}


def test_more_than_255_classes_are_stored_whole(tmp_path):
    mask = np.arange(600, dtype=np.uint16).reshape(20, 30)
    assert shard(label_maps(tmp_path, mask), tmp_path / "out", "--ignore", 599) == 0
    stored = decode_classes(Dataset([tmp_path / "out"]).read_mask(0))
    assert stored.flatten().tolist() == [*range(599), -1]


def test_palettes_in_different_orders_go_by_colour(tmp_path):
    for name, order in (("a", [1, 0, 3, 2]), ("b", [2, 3, 1, 0])):
        mask = Image.fromarray(stripes(*map(order.index, (1, 2, 3, 0))))
        mask.putpalette(COLOURS[order].tobytes())
        label_maps(tmp_path, mask, name)
    assert shard(tmp_path, tmp_path / "out") == 0
    assert (
        list(columns(tmp_path / "out", 4).values()) == [["#800000", "#000080", None, "#000000"]] * 2
    )


def test_voc_is_recognised_and_has_its_splits_and_names(tmp_path):
    root = voc(tmp_path / "VOCdevkit/VOC2012")
    put(root / "ImageSets/Segmentation/val.txt", b"b\n")
    assert shard(tmp_path, "--split", "val", tmp_path / "out") == 0
    expected = ["aeroplane", "tvmonitor", None, None, "background"]
    assert columns(tmp_path / "out") == {"JPEGImages/b.jpg": expected}
    (root / "ImageSets/Segmentation/train.txt").unlink()  # then val must not pass for train
    assert shard(tmp_path, tmp_path / "other") == 1


@pytest.mark.parametrize("folder", ["SegmentationClass", "SegmentationClassPNG"])
def test_labelmes_export_needs_no_lists(tmp_path, capsys, folder):
    put(tmp_path / "JPEGImages/a.jpg", encoded(PHOTO))
    put(tmp_path / "SegmentationClass/a.npy", b"")
    put(tmp_path / f"{folder}/a.png", encoded(palette(stripes(22, 1, 255, 0))))
    put(
        tmp_path / "class_names.txt",
        "\n".join(["_background_", *"abcdefghijklmnopqrstuv"]).encode(),
    )
    assert shard(tmp_path, tmp_path / "out", "--strict") == 0
    assert columns(tmp_path / "out", 4) == {"JPEGImages/a.jpg": ["v", "a", None, "_background_"]}
    assert main(["shard", "masks", str(tmp_path), str(tmp_path / "pairs"), "--layout", "voc"]) == 0
    assert "1 (a): 1; 22 (v): 1" in capsys.readouterr().out


def test_cityscapes_scores_its_19_classes(tmp_path):
    put(tmp_path / "leftImg8bit/val/ulm/0_leftImg8bit.png", encoded(PHOTO))
    put(tmp_path / "gtFine/val/ulm/0_gtFine_labelIds.png", encoded(stripes(7, 9, 17, 18, 33)))
    assert shard(tmp_path, tmp_path / "out", "--split", "val") == 0
    assert list(columns(tmp_path / "out").values()) == [["road", None, "pole", None, "bicycle"]]
    assert len(read_index(tmp_path / "out").classes) == 19


def test_ade20ks_classes_are_in_red_and_green(tmp_path):
    put(tmp_path / "images/ADE/training/x/1.jpg", encoded(PHOTO))
    colours = np.array([[0, 0, 0], [20, 7, 1], [20, 7, 2], [10, 10, 10]], np.uint8)
    put(tmp_path / "images/ADE/training/x/1_seg.png", encoded(colours[stripes(0, 1, 2, 3)]))
    assert shard(tmp_path, tmp_path / "out") == 0
    assert list(columns(tmp_path / "out", 4).values()) == [[None, "519", "519", "266"]]


@pytest.mark.parametrize("mask", [stripes(*[1] * 10, 0), np.rot90(stripes(*[1] * 10, 0))])
def test_a_mask_follows_its_photos_turn_and_shrinking(tmp_path, mask):
    put(tmp_path / "images/a.jpg", turned(PHOTO, 6, "JPEG"))
    put(tmp_path / "masks/a.png", encoded(mask))
    for out, flags, width in ((tmp_path / "a", [], 10), (tmp_path / "b", ["--resize", 10], 5)):
        assert shard(tmp_path, out, *flags) == 0
        assert columns(out, 30) == {"images/a.jpg": ["1"] * width + ["0"] * 2 * width}
        assert main(["inspect", str(out), "--verify", "--preview", str(out / "views.png")]) == 0


def test_a_missing_mask_and_a_size_mismatch_are_named_even_with_masks_among_the_images(
    tmp_path, capsys
):
    for name in "abc":
        put(tmp_path / f"in/{name}.png", encoded(PHOTO))
    put(tmp_path / "in/labels/a.png", encoded(stripes(1, 0)))
    put(tmp_path / "in/labels/b.png", encoded(stripes(1, 0)[:10]))
    assert (
        shard(tmp_path / "out", "--images", tmp_path / "in", "--masks", tmp_path / "in/labels") == 0
    )
    assert capsys.readouterr().err.splitlines() == [
        "skipped in/c.png: missing mask: no file in/labels/c.*",
        "skipped in/labels/b.png: size mismatch: it is 30×10, and in/b.png is 30×20",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (". out --classes names.txt", "masks/a.png has the value 2, which the list of classes"),
        (". out --ignore 1 2", "have 1 classes (0)"),
        (". out --split val --layout label-maps", "has no splits"),
        ("images out", "give --images DIR --masks DIR"),
        ("out --images images", "both --images DIR and --masks DIR"),
        (". out --images images --masks masks", "either SOURCE or both"),
        ("out --images images --masks images", "give the masks their own folder"),
        ("out --images images --masks gone", "--masks gone is not a folder"),
        ("--images images --masks masks --ignore 2 out", "OUT before the flag"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(label_maps(tmp_path, stripes(1, 2, 0)))
    put(tmp_path / "names.txt", b"soil\ncrop\n")
    assert shard(*words.split()) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_only_the_new_kinds_need_a_new_release(tmp_path):
    label_maps(tmp_path, stripes(1, 0))
    for number, words in enumerate([["masks"], ["masks", "--compact"], ["segmentation"]]):
        assert main(["shard", *words, str(tmp_path), str(out := tmp_path / f"out{number}")]) == 0
        assert json.loads(contents(out)["index.json"])["version"] == min(number + 1, 2)


ROAD, SKY = parse_value("#804080"), parse_value("#4682b4")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffgrade 1\r\n\r\n grade 2 \r\n", {0: "grade 1", 1: "grade 2"}),
        ("__ignore__\n_background_\n2 wheeler", {0: "_background_", 1: "2 wheeler"}),
        ("# ours\n3: main road\n7\tsky", {3: "main road", 7: "sky"}),
        ('id;name\n3;"road"\n4;road\n;\n', {3: "road", 4: "road"}),
        ("name, value\nroad, 3\nsky, 7", {3: "road", 7: "sky"}),
        ("128 64 128\troad\n#4682b4 sky", {ROAD: "road", SKY: "sky"}),
        ("name,r,g,b\nroad,128,64,128\nsky, 70, 130, 180", {ROAD: "road", SKY: "sky"}),
        ("# label:color_rgb:parts:actions\nroad:128,64,128::", {ROAD: "road"}),
        ("B,Name,R,G,Remarks,\n180,sky,70,130,checked,", {SKY: "sky"}),
        ('label,name\n3,"road, paved"', {3: "road, paved"}),
        ("id,label,r,g,b\n3,road,128,64,128", {3: "road", ROAD: "road"}),
    ],
)
def test_class_names_as_tools_save_them(tmp_path, text, expected):
    put(tmp_path / "names", text.encode())
    assert read_class_names(tmp_path / "names") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"0 soil\n1 crop\nweed", r"line 3 \(weed\) is not a class with"),
        (b"0 soil\n0 crop", "line 2 calls 0 'crop', but it is 'soil'"),
        (b"id,name\n0.0,soil\n1.0,crop", "line 2"),
        (b"road,n/a,64\nsky,70,130", "line 2"),
        (b"70000 0 0 soil\n0 0 0 crop", "line 1"),
        ("soil\ncrop".encode("utf-16"), "save it as UTF-8"),
        (b"1 " * 1000, "not a list of classes"),
    ],
)
def test_class_names_that_are_unclear_are_refused(tmp_path, text, message):
    put(tmp_path / "names", text)
    with pytest.raises(UserError, match=message):
        read_class_names(tmp_path / "names")


@pytest.mark.parametrize(
    ("folder", "images"), [("VOCdevkit", 20), ("coco_stuff", 13), ("ADE20K_2021_17_01", 3)]
)
def test_real_data_sets_are_recognised(shared_data, tmp_path, folder, images):
    source = shared_data / "segmentation" / folder
    assert shard(source, tmp_path, "--strict", "--resize", 64, "-j", 0) == 0
    assert read_index(tmp_path).samples == images


def test_two_sets_that_spell_a_class_differently_share_it(tmp_path):
    for name, classes in (("train", "sky tree road car"), ("val", "sky tree road Car")):
        write_scenes(tmp_path / name, 1, classes=classes.split())
    sets = Dataset([tmp_path / "train"]), Dataset([tmp_path / "val"])
    assert match_mask_classes(*sets) == ["sky", "tree", "road", "car"]
