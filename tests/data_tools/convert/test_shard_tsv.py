import base64
import gzip
import tracemalloc

import pytest

from outrigger.cli.main import main
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, labels_by_source, noise, stock_samples

IMAGES = [encoded(noise(n)) for n in range(4)]
BASE64 = [base64.b64encode(image).decode() for image in IMAGES]


def table(labels=(2, 0, 10, 2), row="{}\t{}\t{}\n"):
    return "".join(row.format(f"k{n}", label, BASE64[n]) for n, label in enumerate(labels))


def shard(folder, text, *flags, out="out"):
    (folder / "train.tsv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return main(["shard", "tsv", str(folder / "train.tsv"), str(folder / out), *flags])


@pytest.mark.parametrize(
    ("text", "flags", "labels", "classes"),
    [
        (table(), [], [2, 0, 10, 2], [str(n) for n in range(11)]),
        (table(["dog", "é cat", "dog", "ant"]), [], [1, 2, 1, 0], ["ant", "dog", "é cat"]),
        (table(["1.0", "", -1, "0.000e+00"]), [], [1, None, None, 0], ["0", "1"]),
        (table([20_000_000, 3_000_000] * 2), [], [1, 0, 1, 0], ["3000000", "20000000"]),
        (table([747, "bus", 747, "bus"]), ["--labels=text"], [0, 1, 0, 1], ["747", "bus"]),
        (table([1, "n/a", 0, 0]), ["--labels=integer"], [1, None, 0, 0], ["0", "1"]),
        (table(), ["--labels=none"], [None] * 4, []),
        (table(row="{0}\t{2}\n"), [], [None] * 4, []),
    ],
    ids=["integer", "text", "gaps", "identifiers", "as text", "as integers", "as none", "absent"],
)
def test_each_row_keeps_its_image_and_label(tmp_path, text, flags, labels, classes):
    assert shard(tmp_path, text, "--strict", *flags) == 0
    samples = sorted(stock_samples(tmp_path / "out"), key=lambda sample: sample["source"])
    assert [sample["png"] for sample in samples] == IMAGES
    assert [int(sample["cls"]) if "cls" in sample else None for sample in samples] == labels
    assert read_index(tmp_path / "out").classes == classes


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + table().replace("\n", "\r\n"),
        "key\tlabel\timage\n" + table(),
        table(row="\n{} \t {}\t {}\t\n\t\t\n"),
        table(row='"{}"\t"{}"\t"{}"\n').rstrip(),
        table(row="{}\t{}\tmore\tb'{}'\n"),
        table(row="{}\t{}\tdata:image/png;base64,{}\n"),
        table().replace("+", "-").replace("/", "_").replace("=", ""),
        table(row="{2}\t{0}\t{1}\n"),
        table(row="{2}\t{1}\t{0}\n"),
        table(row="{0}\t{2}\t{1}\n"),
        table(row="{0}\t{1}\t{2}\ta caption that is longer than the shortest image is\n"),
        "id\twidth\timage\tclass\n" + table(row="{0}\t12\t{2}\t{1}\n"),
    ],
    ids=[
        "Windows",
        "header",
        "blanks",
        "quotes",
        "repr",
        "data URI",
        "URL-safe",
        "image first",
        "label before key",
        "label last",
        "caption",
        "titles",
    ],
)
def test_a_file_gives_the_same_shards_however_it_was_saved(tmp_path, text):
    shard(tmp_path, table(), out="clean")
    (tmp_path / "train.lineidx").write_text("0\n17\n")  # stale
    assert shard(tmp_path, text, "--strict") == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "clean")


def test_beside_an_image_alone_a_column_that_repeats_is_the_label(tmp_path):
    assert shard(tmp_path, table(["é", "e\u0301", "b", "b"], row="{2}\t{1}\n"), "--strict") == 0
    assert read_index(tmp_path / "out").classes == ["b", "é"]
    assert shard(tmp_path, table(row="{2}\t{0}\n"), "--strict", out="keys") == 0
    assert labels_by_source(tmp_path / "keys") == {f"k{n}": False for n in range(4)}


def test_only_the_first_row_can_be_a_header(tmp_path, capsys):
    text = "\nkey\tlabel\timage\na\tcat\tshort\n" + table()
    assert shard(tmp_path, text) == 0
    printed = capsys.readouterr()
    assert printed.out.count("as a header") == 1 and "line 3: bad row" in printed.err
    assert shard(tmp_path, text, "--strict", out="strict") == 1


def test_a_bad_row_is_named_by_its_line(tmp_path, capsys):
    bad = ["a\t1\tshort", f"b\t1\t{'!' * 40}", "", f"c\t1\t{BASE64[0][:200]}", "stray"]
    assert shard(tmp_path, bad[0] + "\n" + table() + "\n".join(bad[1:])) == 0
    assert read_index(tmp_path / "out").samples == 4
    named = sorted(line.split(": ")[:2] for line in capsys.readouterr().err.splitlines())
    causes = {1: "bad row", 6: "bad row", 8: "unreadable image", 9: "bad row"}
    assert named == [[f"skipped train.tsv line {n}", cause] for n, cause in causes.items()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table([0, 1, "l", 1]), "('l' on line 3)"),
        (table().replace("\t", ","), "has no tabs"),
        (table().replace("\n", "\r"), "CR alone"),
        (table().encode("utf-16"), "not UTF-8"),
        (gzip.compress(table().encode(), mtime=0), "unpack it"),
        ("key\tlabel\timage\n", "no row with a base64 image"),
    ],
    ids=["mixed labels", "commas", "CR", "UTF-16", "gzip", "header only"],
)
def test_an_ambiguous_or_unusable_file_is_an_error(tmp_path, capsys, text, message):
    assert shard(tmp_path, text) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_class_sorted_file_is_mixed_without_being_held(tmp_path):
    image = base64.b64encode(encoded(noise(0, (128, 128)), "BMP")).decode()
    with (tmp_path / "train.tsv").open("w") as file:
        file.writelines(f"{n}\t{n // 100}\t{image}\n" for n in range(400))  # 26 MB
    tracemalloc.start()
    main(["shard", "tsv", str(tmp_path / "train.tsv"), str(tmp_path / "out"), "-j", "0"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
    labels = [sample["cls"] for sample in stock_samples(tmp_path / "out")]
    assert [len(set(labels[at : at + 50])) for at in range(0, 400, 50)] == [4] * 8
