"""However labels and splits are spelt, a class is one class and no split leaks into another."""

import base64
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

import outrigger
from outrigger_data.errors import UserError
from support.shard_samples import encoded, labels_by_source, noise, put

IMAGES = [encoded(noise(n)) for n in range(30)]


def shard(source, **options):
    out = source.parent / "out"
    return outrigger.shard(source, out, overwrite=True, progress=False, **options)


def labels(source, **options):
    """Return each image's class, or False, in the order of the images' names."""
    found = labels_by_source(shard(source, **options).path)
    return [found[name] for name in sorted(found)]


def folder_of(folder, names):
    for name, image in zip(names, IMAGES, strict=False):
        put(folder / name, image)
    return folder


def write_parquet(file, names, **columns):
    images = [{"bytes": data, "path": name} for name, data in zip(names, IMAGES, strict=False)]
    file.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"image": images, **columns}), file)
    return file


@pytest.fixture(params=["table", "list", "tsv", "parquet"])
def labelled(request, tmp_path):
    """Return a function from the cells of a label column to the images' classes."""

    def read(cells, **options):
        names, file = [f"a{n:02}.png" for n in range(len(cells))], tmp_path / "labels"
        if request.param == "parquet":
            return labels(write_parquet(file, names, label=cells), kind="parquet", **options)
        if request.param == "tsv":
            rows = zip(names, cells, map(base64.b64encode, IMAGES), strict=False)
            put(file, "".join(f"{a}\t{b}\t{c.decode()}\n" for a, b, c in rows).encode())
            return labels(file, kind="tsv", **options)
        images = folder_of(tmp_path / f"in{len(cells)}", names)
        rows = (f"{images.name}/{a},{b}\n" for a, b in zip(names, cells, strict=True))
        put(file, "".join(["file,label\n", *rows]).encode())
        if request.param == "list":
            return labels(file, **options)
        return labels(images, label_table=file, **options)

    return read


def test_a_missing_value_is_no_class(labelled):
    missing = ["", "NA", "N/A", "#N/A", "<NA>", "nan", "NULL", "-", "?", "#DIV/0!", "#NV"]
    missing += ["-1", "-9999"]
    for classes in (["0", "1"], ["cat", "dog"]):
        assert labelled([*classes, *missing]) == [*classes, *[False] * len(missing)]
    assert labelled(["0", "1", "None", "unknown", "-1.0"]) == ["0", "1", False, False, False]


def test_minus_one_is_a_class_beside_one_alone_or_on_a_scale(labelled):
    assert labelled(["-1", "+1", "NA"]) == ["-1", "1", False]
    assert labelled(["-2", "-1", "0", "1", "-99"]) == ["-2", "-1", "0", "1", False]
    assert labelled(["+", "-", "n/a"]) == ["+", "-", False]
    assert labelled(["-1", "0", "1"], na_values=[]) == ["-1", "0", "1"]
    assert labelled(["9.0", "0", "1"], na_values=[9]) == [False, "0", "1"]


def test_a_word_that_may_be_a_class_or_missing_needs_na_values(labelled):
    with pytest.raises(UserError, match="`na_values='None'`"):
        labelled(["scratch", "None", ""])
    assert labelled(["scratch", "None", ""], na_values=[]) == ["scratch", "None", False]
    assert labelled(["scratch", "None", ""], na_values=["none"]) == ["scratch", False, False]


def test_the_spellings_of_a_name_are_one_class(labelled):
    spellings = ["sea cat", "Sea Cat", "SEA_CAT", "sea\xa0 cat.", "\uff53eacat\u200b", "sea cat"]
    others = ["B", "B-", "type 1 11", "type 11 1"]
    assert labelled(spellings + others) == ["sea cat"] * 6 + others
    with pytest.raises(UserError, match="'A' and 'a' may be one class or two"):
        labelled(["a", "A"])


def test_parquets_numbers_have_the_same_missing_values(tmp_path):
    for cells, expected in (([-1, 1], ["-1", "1"]), ([-1.0, 0, 1, None], [False, "0", "1", False])):
        file = write_parquet(tmp_path / "a.parquet", "abcd"[: len(cells)], label=cells)
        assert labels(file, kind="parquet") == expected


NAMES = ["a 0.png", "a1.png", "a2.png"]
FORMS = {
    "a 0.png 1\na1.png  0\na2.png 1\n": ["1", "0", "1"],
    'file label\n"a 0.png" sea cat\na1.png dog\na2.png sea cat\n': ["sea cat", "dog", "sea cat"],
    "1 a 0.png\n0 a1.png\n1 a2.png\n": ["1", "0", "1"],
    "a 0.png 0 0 1\na1.png 1 0 0\na2.png 0 1 0\n": ["2", "0", "1"],
    "image,MEL,NV,UNK\na 0.png,0.0,1.0,0.0\na1.png,1.0,0.0,0.0\na2.png,0,0,0": ["NV", "MEL", False],
    ",id,cat,dog\n0,a 0.png,True,False\n1,a1.png,,x\n2,a2.png,FALSE,TRUE": ["cat", "dog", "dog"],
}


def test_lines_with_spaces_and_one_hot_columns_are_labels(tmp_path):
    images = folder_of(tmp_path / "in", NAMES)
    for text, expected in FORMS.items():
        put(file := images / "labels.txt", text.encode())
        assert labels(images, label_table=file) == expected, text
        assert labels(file) == expected, text
    assert labels(file, labels=False) == [False] * 3


def test_a_lists_remarks_are_no_labels(tmp_path):
    file = folder_of(tmp_path / "in", NAMES) / "list.txt"
    for text in ("a 0.png\na1.png,blurred\na2.png", "a 0.png,an owl\na1.png,a cat\na2.png,a dog"):
        put(file, text.encode())
        assert labels(file) == [False] * 3


def test_columns_that_are_not_one_hot_are_refused(tmp_path):
    images, file = folder_of(tmp_path / "in", NAMES), tmp_path / "labels.csv"
    put(file, b"id,cat,dog\na1,1,0\na2,1,1\n")
    with pytest.raises(UserError, match=r"line 3 is not one-hot.* label_column"):
        shard(images, label_table=file)
    put(file, b"id,age,cat,dog\na1,7,1,0\na2,9,0,1\n")
    with pytest.raises(UserError, match="several one-hot ones as A,B,C"):
        shard(images, label_table=file)
    assert labels(images, label_table=file, label_column="cat,dog") == [False, "cat", "dog"]


def test_a_tables_split_column_chooses_the_images(tmp_path):
    images, file = folder_of(tmp_path / "in", NAMES), tmp_path / "labels.csv"
    put(file, b"id,set,kind\na 0,Train.,cat\na1,dev,owl\na2,train,dog\n")
    assert labels(images, label_table=file, strict=True) == ["cat", "dog"]
    assert labels(images, label_table=file, split="val") == ["owl"]


@pytest.mark.parametrize(
    "form",
    [
        "{split}/{label}/{n}.png",
        "pets/seg_{split}/seg_{split}/{label}/{n}.png",
        "{label}/{split}2017/{n}.png",
        "{label}/{split}_{n}.png",
    ],
)
def test_a_folders_splits_stay_apart_and_are_no_classes(tmp_path, form):
    parts = {"Training": ["cat", "dog"], "dev": ["dog"], "eval": ["cat", "owl"]}
    names = [form.format(split=s, label=x, n=0) for s, own in parts.items() for x in own]
    images = folder_of(tmp_path / "in", names)
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for name in names:
            archive.write(images / name, name)
    for source in (images, tmp_path / "in.zip"):
        for split, expected in zip((None, "val", "test"), parts.values(), strict=True):
            assert labels(source, split=split) == expected
    assert sorted(labels(images, split="all")) == ["cat", "cat", "dog", "dog", "owl"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("bus/a car/a tank/a test_tube/a train/a", "bus car tank test_tube train"),
        ("bus/test_1 bus/train_1 train/train_1", "bus train"),
        ("invalid/a valid/a", "invalid valid"),
        ("logo train/cat/a train/dog/a unlabeled/a", "- cat dog -"),
        ("cat/images/a dog/images/a", "cat dog"),
        ("train/a train/b test/a", "- -"),
    ],
)
def test_the_classes_are_the_folders_that_tell_images_apart(tmp_path, names, expected):
    images = folder_of(tmp_path / "in", [f"{name}.png" for name in names.split()])
    assert " ".join(label or "-" for label in labels(images)) == expected


def test_two_levels_that_could_be_the_classes_need_label_level(tmp_path):
    images = folder_of(tmp_path / "in", [f"{a}/{b}/0.png" for a in "xy" for b in ("bad", "ok")])
    with pytest.raises(UserError, match="label_level=1 for x, y, label_level=2 for bad, ok"):
        shard(images)
    assert labels(images, label_level=2) == ["bad", "ok"] * 2
    with pytest.raises(UserError, match="has no splits"):
        shard(images, label_level=1, split="test")


def test_parquets_splits_follow_the_hubs_rule(tmp_path):
    forms = "{}.parquet data/{}-00000-of-00001.parquet {}/data-00000-of-00001.parquet"
    forms += " default/{}/0000.parquet pets_{}_1.parquet split={}/part-0.parquet"
    for number, form in enumerate(forms.split()):
        hub = tmp_path / str(number)
        for name in ("training", "dev", "eval"):
            write_parquet(hub / form.format(name), [name], label=[name])
        for split, name in {None: "training", "dev": "dev", "val": "dev", "test": "eval"}.items():
            assert labels(hub, kind="parquet", split=split) == [name], form
    for size in ("full", "small"):
        write_parquet(tmp_path / f"two/{size}/train-00000-of-00001.parquet", ["a"])
    with pytest.raises(UserError, match="the configurations full, small"):
        shard(tmp_path / "two", kind="parquet")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("folder", {}), ("folder", {"tile": 8}), ("segmentation", {}), ("masks", {})],
)
def test_copies_of_an_image_stay_on_one_side(tmp_path, kind, options):
    for n in range(6):
        for format in ("PNG", "TIFF", "BMP"):
            put(tmp_path / f"in/images/{n}-{format}.png", encoded(noise(n), format))
            put(tmp_path / f"in/masks/{n}-{format}.png", encoded(noise(0)[..., 0] // 99))
    source = tmp_path / ("in/images" if kind == "folder" else "in")
    written = shard(source, kind=kind, val_share=0.5, val_out=tmp_path / "val", **options)
    train, val = (
        {name.partition("-")[0] for name in labels_by_source(x.path)}
        for x in (written, written.val)
    )
    assert len(train) == len(val) == 3 and not train & val


def test_one_scenes_tiles_make_no_validation_set(tmp_path):
    put(tmp_path / "in/a.png", encoded(noise(0, (32, 32))))
    with pytest.raises(UserError, match="leaves none for validation"):
        shard(tmp_path / "in", tile=8, val_share=0.25, val_out=tmp_path / "val")


def test_a_list_of_urls_is_refused_without_its_password(tmp_path):
    put(tmp_path / "list.txt", b"https://me:hunter2@example.invalid/a.png 0\n")
    with pytest.raises(UserError, match="lists URLs") as caught:
        shard(tmp_path / "list.txt")
    assert "hunter2" not in str(caught.value)
