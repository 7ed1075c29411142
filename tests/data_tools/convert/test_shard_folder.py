import os
import subprocess
import sys

import numpy as np
import pytest
import webdataset
from PIL import Image

from outrigger.cli.main import main
from outrigger_data.images.decoding import decode
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, noise, put, stock_samples
from support.shard_samples import labels_by_source as labels


def shard(*arguments):
    return main(["shard", "folder", *map(str, arguments)])


def make(folder, names):
    for seed, name in enumerate(names):
        put(folder / name, encoded(noise(seed)))
    return folder


def test_awkward_names_survive_with_their_bytes(tmp_path):
    names = ["a.1.png", "a.2.png", "a.PNG", "a.JPEG", "two words.png", "é猫.png", ".dot.png"]
    source = make(tmp_path / "in", [*names, "._a.png", ".DS_Store", ".git/x.png", "__MACOSX/y.png"])
    assert shard(source, tmp_path / "out") == 0
    stored = {sample["source"]: sample["png"] for sample in stock_samples(tmp_path / "out")}
    assert stored == {name: (source / name).read_bytes() for name in names}
    assert read_index(tmp_path / "out").classes == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_spelt_out(tmp_path, capsys):
    source = make(tmp_path / "in", [os.fsdecode(b"caf\xe9/\xff.png")])
    put(source / os.fsdecode(b"\xfe.png"), b"")
    assert shard(source, tmp_path / "out") == 0
    assert labels(tmp_path / "out") == {r"caf\xe9/\xff.png": r"caf\xe9"}
    assert r"skipped \xfe.png" in capsys.readouterr().err


def test_top_folders_are_classes_and_loose_images_have_none(tmp_path, capsys):
    source = make(tmp_path / "in", ["dog/a.png", "cat/deep/a.png", "loose.png", "docs/a.txt"])
    shard(source, tmp_path / "out")
    assert read_index(tmp_path / "out").classes == ["cat", "dog"]
    expected = {"dog/a.png": "dog", "cat/deep/a.png": "cat", "loose.png": False}
    assert labels(tmp_path / "out") == expected
    printed = capsys.readouterr().out
    assert "have no label: 1" in printed and ".txt (1)" in printed
    shard(source, tmp_path / "plain", "--no-labels")
    assert labels(tmp_path / "plain") == dict.fromkeys(expected, False)


def test_the_shuffle_spans_shards_and_depends_on_the_seed_alone(tmp_path):
    source = make(tmp_path / "in", [f"{c}/{n}.png" for c in "ab" for n in range(30)])
    put(source / "a/bad.png", b"bad")
    for out, flags in {"one": ["-j", 0], "two": ["-j", 2], "other": ["-j", 0, "--seed", 1]}.items():
        assert shard(source, tmp_path / out, "--max-samples", 15, *flags) == 0
    assert contents(tmp_path / "one") == contents(tmp_path / "two") != contents(tmp_path / "other")
    order = [sample["cls"] for sample in stock_samples(tmp_path / "one")]
    assert [set(order[at : at + 15]) for at in range(0, 60, 15)] == [{b"0", b"1"}] * 4


def test_unreadable_files_are_skipped_and_listed_by_their_names(tmp_path, capsys):
    source = make(tmp_path / "in", ["[red]/good.png"])
    put(source / "[red]/[/bold]:cat:.png", encoded(noise(0))[:100])
    (source / "gone.png").symlink_to("nowhere")
    os.mkfifo(source / "pipe.png")
    assert shard(source, tmp_path / "out") == 0
    printed = capsys.readouterr()
    assert "skipped [red]/[/bold]:cat:.png: unreadable image" in printed.err
    assert "gone.png: missing image" in printed.err and "pipe.png: unreadable" in printed.err
    assert "2: unreadable image" in printed.out and "1: [red]" in printed.out
    assert labels(tmp_path / "out") == {"[red]/good.png": "[red]"}
    assert shard(source, tmp_path / "strict", "--strict") == 1
    assert not (tmp_path / "strict").exists()


def test_links_are_followed_but_not_in_circles(tmp_path, capsys):
    source = make(tmp_path / "in", ["cat/a.png"])
    (source / "dog").symlink_to(make(tmp_path / "elsewhere", ["b.png"]))
    (source / "cat/up").symlink_to(source)
    (source / "self").symlink_to("self")
    assert shard(source, tmp_path / "out") == 0
    assert labels(tmp_path / "out") == {"cat/a.png": "cat", "dog/b.png": "dog"}
    assert "cat/up: link loop" in capsys.readouterr().err


def test_an_output_inside_the_source_is_not_read(tmp_path):
    source = make(tmp_path, ["cat/a.png"])
    shard(source, source / "shards")
    make(source / "shards", ["preview.png"])
    assert shard(source, source / "shards", "--overwrite") == 0
    assert labels(source / "shards") == {"cat/a.png": "cat"}


def test_stock_webdataset_decodes_each_format_by_its_field(tmp_path):
    for format in ("JPEG", "MPO", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"):
        second = {"save_all": True, "append_images": [Image.new("RGB", (12, 8))]}
        data = encoded(noise(0), format, **(second if format == "MPO" else {}))
        put(tmp_path / "in" / f"{format}.JPEG", data)
    shard(tmp_path / "in", tmp_path / "out")
    stock = webdataset.WebDataset(str(tmp_path / "out/shard-000000.tar"), shardshuffle=False)
    fields = [k for s in stock.decode("pil") for k, v in s.items() if isinstance(v, Image.Image)]
    assert sorted(fields) == ["bmp", "gif", "jpg", "jpg", "png", "ppm", "tif", "webp"]


def test_resize_shrinks_upright_and_leaves_small_images_alone(tmp_path):
    pixels = np.zeros((40, 80, 3), np.uint8)
    pixels[:, :40] = 255  # the left half, which orientation 6 turns to the top
    exif = Image.Exif()
    exif[274] = 6
    put(tmp_path / "in/large.jpg", encoded(pixels, "JPEG", exif=exif))
    put(tmp_path / "in/small.jpg", small := encoded(noise(0), "JPEG"))
    shard(tmp_path / "in", tmp_path / "out", "--resize", 16)
    stored = {sample["source"]: sample["jpg"] for sample in stock_samples(tmp_path / "out")}
    large = decode(stored["large.jpg"])
    assert large.shape == (32, 16, 3) and large[:8].min() == 255 and large[24:].max() == 0
    assert stored["small.jpg"] == small


def test_max_size_takes_units(tmp_path):
    shard(
        make(tmp_path / "in", [f"{n}.png" for n in range(12)]), tmp_path / "out", "--max-size=20KiB"
    )
    shards = read_index(tmp_path / "out").shards  # 2 KiB a sample, and 1 KiB to end a tar
    assert [(shard.samples, shard.bytes) for shard in shards] == [(9, 20480), (3, 10240)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent out", "absent is not a folder"),
        ("text out", "found no image files under text"),
        ("in in", "is the source itself"),
        ("in in/a.png", "is a file"),
        ("in out --max-size lots", "'lots', but it should be a size"),
        ("in out --max-size 500", "give a unit"),
        ("in out --max-samples 0", "'0', but it should be greater than or equal to 1"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(make(tmp_path, ["in/a.png", "text/a.txt"]))
    assert shard(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_the_data_commands_start_without_torch():
    code = (
        "import sys, outrigger.cli.shard, outrigger.cli.inspect; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_real_awkward_images_keep_their_bytes_unless_over_8_bits(shared_data, tmp_path):
    assert shard(shared_data / "awkward", tmp_path) == 0
    stored = stock_samples(tmp_path)
    assert len(stored) == 21
    for sample in stored:
        file = shared_data / "awkward" / sample["source"]
        assert (file.read_bytes() in sample.values()) != Image.open(file).mode.startswith("I")
