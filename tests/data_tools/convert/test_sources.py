"""Zips, lists of paths, label tables and Parquet give what a plain folder gives."""

import json
import zipfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

import outrigger
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, labels_by_source, noise, put, stock_samples

NAMES = ["cat/a.png", "cat/b, c.png", "café/007.png", "dog/d.1.PNG"]
IMAGES = {name: encoded(noise(n)) for n, name in enumerate(NAMES)}
LABELS = {name: name.partition("/")[0] for name in NAMES}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in IMAGES.items():
        put(tmp_path / "train" / name, data)
    outrigger.shard("train", "clean")
    return tmp_path


def shard(*arguments, kind="folder"):
    return outrigger.main(["shard", kind, *arguments])


@pytest.mark.parametrize("top", ["", "pets/train/"])
def test_a_zip_gives_its_folders_shards(here, top):
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in reversed(IMAGES.items()):
            archive.writestr(top + name, data)
        archive.writestr(f"__MACOSX/{top}cat/._a.png", b"metadata")
        archive.writestr("README.txt", b"about")
    assert shard("a.zip", "out", "--strict") == 0
    assert contents(here / "out") == contents(here / "clean")


def test_damage_in_a_zip_is_named(here, capsys):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, data in IMAGES.items():
            archive.writestr(name, data)
    data = (here / "a.zip").read_bytes()
    put(here / "rotten.zip", data.replace(IMAGES["cat/a.png"], IMAGES["cat/a.png"][::-1]))
    put(here / "cut.zip", data[:-200])
    assert shard("rotten.zip", "out") == 0 and read_index(here / "out").samples == 3
    assert "cat/a.png: unreadable image: damaged in the zip" in capsys.readouterr().err
    assert shard("cut.zip", "other") == 1 and "not a whole zip" in capsys.readouterr().err


def lines(row, names=NAMES):
    return "".join(
        row.format(path=n, file=(f := n.partition("/")[2]), stem=f[:-4], label=LABELS[n], n=k)
        for k, n in enumerate(names)
    )


@pytest.mark.parametrize(
    "text",
    [
        lines("train/{path}\n", NAMES[::-1]),
        "\ufeffMy images\r\n\r\n" + lines('"./train/{path}"\r\n;;\r\n'),
        "path;note\n" + lines("train/{path};seen\n"),
        lines('{n},"train/{path}"\n'),
        lines(" train/{path} \n").replace("/", "\\"),
        lines("HERE/train/{path}\n"),
    ],
)
@pytest.mark.parametrize("place", ["list.txt", "lists/list.txt"])
def test_a_list_gives_the_same_shards_however_it_was_saved(here, text, place):
    put(here / place, text.replace("HERE", str(here)).encode())
    assert shard(place, "out", "--strict") == 0
    assert contents(here / "out") == contents(here / "clean")


@pytest.mark.parametrize("row", ["{}\n", '"{}",seen\n', "{}\tseen\n"])
def test_commas_and_spaces_in_every_listed_path_are_no_delimiters(here, row):
    (here / "train").rename("May, by hand")
    put(here / "list.txt", "".join(row.format(f"May, by hand/{n}") for n in NAMES).encode())
    assert shard("list.txt", "out", "--strict") == 0
    assert contents(here / "out") == contents(here / "clean")


def test_a_lists_wrong_lines_are_named_and_move_no_class(here, capsys):
    put(
        here / "list.txt",
        (lines("train/{path}\n") + "/gone/x.png\nnonsense\ntrain/cat/a.png").encode(),
    )
    assert shard("list.txt", "out") == 0
    assert labels_by_source(here / "out") == LABELS
    assert read_index(here / "out").classes == read_index(here / "clean").classes
    printed = capsys.readouterr().err
    assert all(x in printed for x in ("x.png: missing", "line 6: bad row", "line 7: repeated"))
    put(here / "list.txt", lines("{path}\n").encode())
    assert shard("list.txt", "other") == 1 and "do not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n" + lines('"{path}",{label}\n'),
        lines("{label}\t{file}\n"),
        "\ufeffsep=;\r\nimage;species\r\n" + lines("{stem};{label}\r\n;\r\n\r\n"),
        "Labels, as of May,,\n,,\n,id,class\n"
        + lines('{n},"{stem}", {label} \n').replace("007", "7"),
        "site;Label;Photo\n" + lines('x;"{label}";C:\\data\\train\\{path}\n').replace("/", "\\"),
        "name;kind\n" + lines("{stem}.jpg;{label}\n").replace("é", "e\u0301").replace("\n", "\r"),
        "name;kind\n" + lines("val/{path};other\n") + lines("train/{path};{label}\n"),
    ],
)
def test_a_table_gives_the_same_shards_however_it_was_saved(here, text):
    put(here / "labels.csv", text.encode())
    assert shard("train", "out", "--label-table", "labels.csv", "--strict") == 0
    assert contents(here / "out") == contents(here / "clean")


def test_rows_and_images_without_a_partner_are_counted_and_listed(here, capsys):
    put(here / "labels.csv", b"id,grade\nlost,1\na,10.0\n007,2\nd.1,\n")
    assert shard("train", "out", "--label-table", "labels.csv") == 0
    assert labels_by_source(here / "out") == dict(
        zip(NAMES, ["10", False, "2", False], strict=True)
    )
    assert read_index(here / "out").classes == ["2", "10"]
    printed = capsys.readouterr()
    assert "line 2: row without an image: 'lost'" in printed.err
    assert "kept: 2: cat/b, c.png, dog/d.1.PNG" in printed.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "id,age,sex\na,3,f\n",
            "'age', 'sex' could each hold the labels; choose one with --label-column",
        ),
        ("left,right,label\na,007,x\n007,a,y\n", "choose one with --image-column"),
        ("a,x\na.png,y\n", "'x' on line 1 and 'y' on line 2"),
        ("id,label\nnone,x\n", "no column of labels.csv names the images"),
        ("id,label\na,cat, big\n007,dog\n", "line 2 has more cells than the header"),
        ('id,label\na,"cat\n007,dog\nd.1,dog\n', "line 2 is not CSV"),
        ("id,label,age\na,,3\n007,,4\n", "gives an image a label in 'label'"),
        ("a\n", "has one column"),
        ("id,label\na,x\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_an_ambiguous_table_names_the_cause(here, capsys, text, message):
    put(here / "labels.csv", text if isinstance(text, bytes) else text.encode())
    assert shard("train", "out", "--label-table", "labels.csv") == 1
    assert message in capsys.readouterr().err and not (here / "out").exists()


def test_numbered_images_are_not_matched_with_row_numbers_or_labels(tmp_path):
    for name in ("0", "1", "2", "more/2"):
        put(tmp_path / f"in/{name}.png", IMAGES["cat/a.png"])
    put(table := tmp_path / "t.csv", b",label,id,age\n0,1,2,9\n1,2,0,9\n2,0,1,8\n3,0,more/2,7\n")
    written = outrigger.shard(tmp_path / "in", tmp_path / "out", label_table=table)
    expected = {"2.png": "1", "0.png": "2", "1.png": "0", "more/2.png": "0"}
    assert labels_by_source(written.path) == expected
    written = outrigger.shard(tmp_path / "in", tmp_path / "ages", label_table=table, label_column=4)
    assert written.classes == ["7", "8", "9"]


def write_parquet(file, columns, features=None):
    table = pa.table(columns)
    if features:
        table = table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, file, row_group_size=1)


HUB_IMAGES = [{"bytes": data, "path": name} for name, data in IMAGES.items()]
CLASS_LABEL = {"_type": "ClassLabel", "names": ["cafe\u0301", "cat", "dog"]}


def test_the_hubs_parquet_gives_one_split_with_its_class_names(here, capsys):
    features = {"img": {"_type": "Image"}, "animal": CLASS_LABEL}
    parts = {
        "train-00000-of-00002": (0, 3),
        "train-00001-of-00002": (3, 4),
        "test-00000-of-00001": (0, 1),
    }
    for name, (start, end) in parts.items():
        labels = [-1] if "test" in name else [1, 1, 0, 2][start:end]
        write_parquet(
            here / f"hub/data/{name}.parquet",
            {"animal": labels, "img": HUB_IMAGES[start:end]},
            features,
        )
    assert shard("hub", "out", kind="parquet") == 0 and "and not test" in capsys.readouterr().out
    assert labels_by_source(here / "out") == LABELS
    assert {s["source"]: s["png"] for s in stock_samples(here / "out")} == IMAGES
    assert shard("hub", "test", "--split", "test", kind="parquet") == 0
    assert labels_by_source(here / "test") == {NAMES[0]: False}
    assert read_index(here / "test").classes == ["café", "cat", "dog"]


def test_without_metadata_the_image_column_is_found_by_its_type(here, capsys):
    write_parquet(
        here / "a.parquet",
        {"id": list("abc"), "jpg": [IMAGES[NAMES[0]], None, b"x"], "label": [7, 7, 9]},
    )
    assert shard("a.parquet", "out", kind="parquet") == 0
    assert labels_by_source(here / "out") == {"a.parquet row 0": "7"}
    assert "row 1: missing image" in capsys.readouterr().err


def test_a_mistake_with_parquet_names_its_cause(here, capsys):
    two = {"fine": [0] * 4, "coarse": [1] * 4, "image": HUB_IMAGES}
    write_parquet(here / "two.parquet", two, {"fine": CLASS_LABEL, "coarse": CLASS_LABEL})
    write_parquet(here / "pair.parquet", {"left": HUB_IMAGES, "right": HUB_IMAGES})
    write_parquet(here / "urls.parquet", {"url": ["https://example.com/a.jpg"]})
    put(here / "lfs.parquet", b"version https://git-lfs.github.com/spec/v1\n")
    put(here / "cut.parquet", (here / "two.parquet").read_bytes()[:-9])
    causes = {
        "two": "--label-column",
        "pair": "--image-column",
        "urls": "no image bytes",
        "lfs": "git lfs pull",
        "cut": "not a whole Parquet",
    }
    for name, cause in causes.items():
        assert shard(f"{name}.parquet", "out", kind="parquet") == 1
        assert cause in capsys.readouterr().err
    assert shard("two.parquet", "out", "--label-column", "coarse", kind="parquet") == 0
    assert set(labels_by_source(here / "out").values()) == {"cat"}


def test_a_validation_set_has_its_share_of_each_class_by_the_seed(tmp_path):
    sizes = {"a/": 50, "b/": 20, "c/": 1, "": 10}
    names = (f"{folder}{n}.png" for folder, size in sizes.items() for n in range(size))
    for seed, name in enumerate(names):
        put(tmp_path / "in" / name, encoded(noise(seed)))

    def split(name, **options):
        out = tmp_path / name
        written = outrigger.shard(
            tmp_path / "in", out, val_share=0.1, val_out=out / "val", **options
        )
        assert written.classes == written.val.classes and "validation image: c" in str(
            written.notes
        )
        return labels_by_source(written.path), labels_by_source(written.val.path)

    train, val = split("one")
    assert Counter(val.values()) == {"a": 5, "b": 2}
    assert len(train) == 74 and not train.keys() & val.keys()
    assert split("again")[1] == val != split("other", seed=1)[1]


def test_a_scenes_tiles_stay_on_one_side(tmp_path):
    for n in range(5):
        put(tmp_path / f"in/{n}.png", encoded(noise(n, (32, 32))))
    written = outrigger.shard(
        tmp_path / "in", tmp_path / "out", tile=16, val_share=0.4, val_out=tmp_path / "val"
    )
    train, val = (
        {s.partition("#")[0] for s in labels_by_source(x.path)} for x in (written, written.val)
    )
    assert (len(train), len(val), len(train | val), written.val.samples) == (3, 2, 5, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--val-share 0.5", "go together"),
        ("--val-share 0.5 --val-out out", "its own folder"),
        ("--val-share 0.5 --val-out clean", "already holds a data set"),
        ("--val-share 0.01 --val-out val", "leaves none for validation"),
    ],
)
def test_a_split_that_cannot_be_made_writes_nothing(here, capsys, flags, message):
    assert shard("train", "out", *flags.split()) == 1
    assert message in capsys.readouterr().err and not (here / "out").exists()


def test_folders_that_are_spelt_alike_are_one_class(here, capsys):
    for folder in ("cafe\u0301", "Cat", "dog."):
        put(here / "train" / folder / "z.png", IMAGES["cat/a.png"])
    assert shard("train", "out") == 0
    assert read_index(here / "out").classes == ["café", "cat", "dog"]
    capsys.readouterr()
    index = here / "clean/index.json"  # as a release that kept a Mac's spelling wrote it
    index.write_text(index.read_text().replace("\\u00e9", "e\\u0301"))
    assert outrigger.main(["inspect", "clean", "out", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert dict(zip(report["classes"], report["class_counts"], strict=True))["café"] == 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_tiles_names_the_output(here, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: Path("/dev/full").open("r+b"))  # noqa: SIM115
    assert shard("train", "out", "--tile", "8") == 1
    assert "out could not be written: No space left" in capsys.readouterr().err
