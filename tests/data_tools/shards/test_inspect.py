import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from outrigger.cli.main import main
from outrigger.data.preview import GAP, HEADER
from outrigger_data.shards.writer import Sample, write_dataset
from support.shard_samples import encoded, noise, samples


@pytest.fixture
def data(tmp_path):
    write_dataset(samples(7), tmp_path / "data", classes=["[red]", "b", "c"], max_samples=4)
    return tmp_path / "data"


def inspect(*arguments):
    return main(["inspect", *map(str, arguments)])


def test_json_is_one_object_with_the_counts(data, capsys):
    assert inspect(data, "--verify", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {
        "kind": "images",
        "samples": 7,
        "shards": 2,
        "bytes": sum(tar.stat().st_size for tar in data.glob("*.tar")),
        "classes": ["[red]", "b", "c"],
        "channels": 3,
        "dtype": "uint8",
        "scaling": None,
        "class_counts": [0, 2, 2],
        "unlabelled": 3,
        "verified": True,
        "problems": [],
        "preview": None,
    }


def test_the_table_shows_names_as_they_are(data, capsys):
    assert inspect(data) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"images 7", "shards 2", "classes 3: [red], b, c", "unlabelled 3"} < set(rows)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "needs_verify", "message"),
    [
        ("tar", None, False, "No such file"),
        ("tar", lambda data: data[:-512], False, "and the index says"),
        ("offsets.npy", lambda data: flip(data, len(data) - 1), False, "differs from the table"),
        ("tar", lambda data: flip(data, data.index(b"IDAT") + 9), True, "000000004 (a.4.png)"),
        ("tar", lambda data: flip(data, 512), True, "has label 0, and its table says 1"),
        ("tar", lambda data: flip(data, 0), True, "damaged tar"),
        ("tar", lambda data: flip(data, data.index(b"000000005.cls")), True, "sample 000000005"),
    ],
    ids=["missing", "cut short", "table", "image", "label", "first header", "later header"],
)
def test_damage_is_found_and_named(data, capsys, name, damage, needs_verify, message):
    file = data / f"shard-000001.{name}"
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert inspect(data) == (0 if needs_verify else 1)
    capsys.readouterr()
    assert inspect(data, "--verify", "--json") == 1
    report = json.loads(capsys.readouterr().out)
    (problem,) = report["problems"]
    assert file.name in problem and message in problem and not report["verified"]


def test_verify_decodes_every_image_with_any_workers(tmp_path, capsys):
    good = encoded(noise(0))
    given = [Sample((good[:99] if n == 150 else good,), ("png",), None, str(n)) for n in range(200)]
    write_dataset(given, tmp_path, max_samples=100)
    assert inspect(tmp_path, "--verify", "-j", 2) == 1
    assert "sample 000000150 (150): damaged image" in capsys.readouterr().err


def test_verify_reads_with_webdataset_and_unpickles_nothing(tmp_path, monkeypatch, capsys):
    from webdataset import tariterators

    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    def group_by_keys(files, real=tariterators.group_by_keys):
        return (seen.append(sample) or sample for sample in real(files))

    seen, trap = [], pickle.dumps(Trap())
    monkeypatch.setattr(tariterators, "group_by_keys", group_by_keys)
    write_dataset([Sample((encoded(noise(0)),), ("png",), 0, "a")], tmp_path / "d", classes="a")
    with tarfile.open(file := next((tmp_path / "d").glob("*.tar"))) as tar:
        member = tar.getmember("000000000.json")
    member.name, member.size = "000000000.pyd", len(trap)
    with file.open("r+b") as stream:
        stream.seek(member.offset)
        stream.write(member.tobuf() + trap)
    assert inspect(tmp_path / "d", "--verify") == 1
    assert "its json or cls field is damaged" in capsys.readouterr().err
    assert [sample["pyd"] for sample in seen] == [trap] and not (tmp_path / "unpickled").exists()


def test_verify_finds_what_only_webdataset_refuses(data, capsys):
    with tarfile.open(file := data / "shard-000001.tar") as tar:
        member = tar.getmember("000000004.json")
    member.name = "000000004.PNG"  # the library ignores an extension's case
    with file.open("r+b") as stream:
        stream.seek(member.offset)
        stream.write(member.tobuf())
    assert inspect(data, "--verify") == 1
    assert "webdataset cannot read it: 000000004." in capsys.readouterr().err


def cells(file, cell):
    sheet = np.asarray(Image.open(file))
    return [
        [sheet[y : y + cell, x : x + cell] for x in range(GAP, sheet.shape[1], cell + GAP)]
        for y in range(HEADER, sheet.shape[0], cell + GAP)
    ]


def test_a_preview_has_a_row_a_sample_and_repeats(data, tmp_path):
    for name in ("one.png", "two.png"):
        assert inspect(data, "--preview", tmp_path / "new" / name, "--cropsize", 32) == 0
    assert (tmp_path / "new/one.png").read_bytes() == (tmp_path / "new/two.png").read_bytes()
    rows = cells(tmp_path / "new/one.png", 128)
    assert [len(row) for row in rows] == [3] * 7
    assert not any(np.array_equal(first, second) for _, first, second in rows)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_a_preview_replaces_only_an_earlier_sheet(data, tmp_path, capsys, name):
    file = tmp_path / name
    assert inspect(data, "--preview", file, "--cropsize", 32) == 0
    first = file.read_bytes()
    assert inspect(data, "--preview", file, "--cropsize", 32, "--seed", 1) == 0
    assert file.read_bytes() != first
    Image.new("RGB", (8, 8)).save(file)
    photo = file.read_bytes()
    assert inspect(data, "--preview", file) == 1
    assert file.read_bytes() == photo and "not a preview sheet" in capsys.readouterr().err


def test_a_preview_of_pairs_shows_both_sides_in_three_views(tmp_path):
    pair = encoded(np.full((20, 20, 3), 90, np.uint8)), encoded(np.zeros((20, 20, 3), np.uint8))
    write_dataset([Sample(pair, ("png", "png"), None, "")], tmp_path, kind="pairs")
    assert inspect(tmp_path, "--preview", tmp_path / "sheet.png") == 0
    (row,) = cells(tmp_path / "sheet.png", 224)
    assert [bool(tile.any()) for tile in row] == [True] * 4 + [False] * 4
    assert (row[0] == 90).all() and (row[1] == 90).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preview a.png --method semcl", "trains on pairs; for these images use mocov3 or seed"),
        ("--preview a.png --method dino", "dino is not a method"),
        ("--preview a.txt", "must end in .png"),
        ("--method seed", "add --preview"),
    ],
)
def test_a_mistake_is_named(data, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(data)
    assert inspect(data, *flags.split()) == 1
    assert message in capsys.readouterr().err
