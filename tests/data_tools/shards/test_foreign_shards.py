"""Tars that another tool wrote are used as they are."""

import json
import os
import re
import tarfile
import time

import numpy as np
import pytest

from outrigger.cli import embed
from outrigger.cli import eval as evaluate
from outrigger.cli.main import main
from outrigger.data.dataset import Dataset
from outrigger.evaluation.labels import read_labels
from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.shards import foreign_indexing, work_sharing
from outrigger_data.storage.access import Access
from support.foreign_tars import huge_png, images_of, picture, write_tar, write_tars
from support.labelled_sets import write_model
from support.sample_data import write_images
from support.small_runs import HEADS, SMALL, train

A, B, C = map(picture, range(3))


@pytest.fixture
def open_data(tmp_path):
    return lambda *sources, key=None: Dataset(sources, Access(key, tmp_path / "cache"))


@pytest.fixture
def command(tmp_path, capsys):
    def run(*words):
        code = main([*map(str, words), "--cache-dir", str(tmp_path / "cache")])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def scans(monkeypatch):
    """How many tars have been read through."""
    done, scan = [], foreign_indexing.scan
    monkeypatch.setattr(foreign_indexing, "scan", lambda *given: done.append(1) or scan(*given))
    return done


def keys_of(data):
    return [data.read(position).key for position in range(len(data))]


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


def test_every_spelling_is_the_same_set_and_is_indexed_once(tmp_path, open_data, scans):
    folder = tmp_path / "odd [name] {é,x}"
    images = write_tars(folder, shards=11, samples=2)
    for stray in ("0_stats.json", "0.parquet", "._0.tar", "README.md"):
        (folder / stray).write_text("stray")
    (folder / "index.json").write_text('{"shardlist": []}')
    before = snapshot(folder)
    spellings = [
        [folder],
        [f"{folder}/*.tar"],
        [f"{folder}/*"],
        [f"{folder}/{{0..10}}.tar"],
        [f"{folder}/{{0..4}}.tar", f"{folder}/{{[5-9],10}}.tar"],
        [folder.as_uri()],
        sorted(folder.iterdir()),  # as a shell expands `*`, with 10 before 2
    ]
    sets = [open_data(*spelling) for spelling in spellings]
    assert len({data.fingerprint() for data in sets}) == 1
    for data in sets:
        assert images_of(data) == images
        assert keys_of(data) == [f"{shard}.tar/{key}" for shard in range(11) for key in range(2)]
    assert len(scans) == 11
    assert snapshot(folder) == before


def test_gzipped_tars_give_what_plain_ones_do(tmp_path, open_data):
    for suffix in (".tar", ".tar.gz", ".tgz"):
        images = write_tars(tmp_path / f"as{suffix}.d", suffix=suffix)
    sets = [open_data(folder) for folder in tmp_path.glob("as*")]
    assert len({data.fingerprint() for data in sets}) == 1
    assert [images_of(data) for data in sets] == [images] * 3


@pytest.mark.parametrize(
    ("members", "key", "expected"),
    [
        ({"0.jpg": A, "0.txt": b"x", "1.JPEG": B, "2.webp": C}, None, {"0": A, "1": B, "2": C}),
        ({"./d.1/0.input.png": A, "./d.1/._0.input.png": b"x"}, None, {"d.1/0": A}),
        ({"0.input.png": A, "0.mask.png": B}, "input.png", {"0": A}),
        ({"0.input.png": A, "0.mask.png": B, "1.input.jpg": C}, "input", {"0": A, "1": C}),
        ({"0.png": A, "0.jpg": B, "1.png": C}, ".JPG;png", {"0": B, "1": C}),
        ({"0.image": A, "0.npy": b"x"}, "image", {"0": A}),
        ([("0.png", A), ("0.png", B), ("0.png", C)], None, {"0": A, "0.2": B, "0.3": C}),
        ({"caf\udce9.png": A, "x" * 200 + ".png": B}, None, {"caf\\xe9": A, "x" * 200: B}),
    ],
)
def test_the_image_is_found_by_its_extension_or_key(tmp_path, open_data, members, key, expected):
    data = open_data(write_tar(tmp_path / "a.tar", members), key=key)
    found = dict(zip(keys_of(data), images_of(data), strict=True))
    assert found == {f"a.tar/{name}": image for name, image in expected.items()}


def test_labels_are_read_wherever_they_lie_and_what_is_left_out_is_counted(
    tmp_path, open_data, caplog
):
    members = {"b.cls": b"\xef\xbb\xbf2\r\n", "a.png": A, "b.png": B, "c.png": C, "a.cls": b"0"}
    write_tar(tmp_path / "d/0.tar", members | {"c.cls": b"cat", "lost.txt": b"no image"})
    write_tar(tmp_path / "d/1.tar", {})
    data = open_data(tmp_path / "d")
    classes, values = read_labels(data)
    assert dict(zip(images_of(data), values.tolist(), strict=True)) == {A: 0, B: 2, C: -1}
    assert classes == ["0", "1", "2"]
    for said in ("no image are left out: 1", "no samples are left out: 1", "1,000,000: 1"):
        assert said in caplog.text


def test_pairs_and_hard_links(tmp_path, open_data, command):
    file = write_tar(
        tmp_path / "a.tar", {"0.nonanchor.png": B, "0.anchor.jpg": A, "1.anchor.png": C}
    )
    with tarfile.open(file, "a") as tar:
        link = tarfile.TarInfo("1.nonanchor.png")
        link.type, link.linkname = tarfile.LNKTYPE, "0.nonanchor.png"
        tar.addfile(link)
    data = open_data(file)
    assert (data.kind, data.read(0).images, data.read(1).images) == ("pairs", (A, B), (C, B))
    assert images_of(open_data(file, key="anchor")) == [A, C]
    assert command("inspect", file, "--verify")[0] == 0


def test_keys_differ_between_folders_and_sets(tmp_path, open_data):
    for name in ("a", "b"):
        write_tars(tmp_path / "d" / name, shards=1, samples=1)
    own = write_images(tmp_path / "own", [1])
    keys = keys_of(open_data(own, f"{tmp_path}/d/**/*.tar"))
    assert keys == ["0/000000000", "1/a/0.tar/0", "1/b/0.tar/0"]


def test_a_glob_leaves_out_no_data_and_takes_no_strays(tmp_path, open_data, command):
    write_tars(tmp_path / "d", shards=1)
    assert command("index", tmp_path / "d")[0] == 0
    assert len(open_data(*(tmp_path / "d").iterdir())) == 4
    write_tars(tmp_path / "d/more", shards=1, seed=1)
    (tmp_path / "d/logs").mkdir()
    for pattern in ("*", "**", "{0.tar,more}"):
        assert len(open_data(f"{tmp_path}/d/{pattern}")) == 8


def keep(count):
    return lambda data: data[:count]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".tar", keep(1600), "is cut short, after 1,600 bytes"),
        (".tar", keep(2048), "is cut short, after 2,048 bytes"),
        (".tar", keep(2100), "is cut short, after 2,100 bytes"),
        (".tar", keep(0), "is empty"),
        (".tar", lambda data: data[:2048] + b"?" + data[2049:], "is damaged near byte 2,560"),
        (".tar", lambda data: data[:2048] + bytes(1024) + data[3072:], "is damaged near byte"),
        (".tar", lambda data: b"version https://git-lfs" * 40, "is not a tar"),
        (".tgz", keep(-4), "is cut short"),
        (".tgz", keep(700), "is cut short"),
        (".tgz", lambda data: data[:-8] + bytes(4) + data[-4:], "is damaged"),
    ],
)
def test_every_damaged_tar_is_named_at_once(tmp_path, command, suffix, damage, message):
    write_tars(tmp_path / "d", suffix=suffix)
    files = [tmp_path / "d" / f"{n}{suffix}" for n in (0, 2)]
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    code, _, said = command("index", tmp_path / "d")
    assert code == 1 and all(f"{file} {message}" in said for file in files)
    assert not (tmp_path / "d/index.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("d/{0..4}.tar", r"2 of the 5 shards .* are missing: \S*d/3.tar, \S*d/4.tar"),
        ("d/*.tgz", "matches nothing"),
        ("d/{0..2.tar", "a brace without its partner"),
        ("d/{0..99999999999}.tar", "more than the limit of 1,000,000 shards"),
        ("d d/1.tar", "1.tar is listed twice"),
        ("absent", "absent is not a folder"),
        ("deep", r"only in its subfolders.*deep/\*\*/\*.tar"),
        ("text.tar", "text.tar has no sample with an image field. Its fields are json, txt"),
        ("d --image-key jpg", "has no sample with the field jpg. Its fields are cls, png"),
        ("two.tar", r"several images in sample 0 \(mask.png, png\); .* --image-key"),
        ("a.tar.zst", "something other than gzip"),
        ("d/0.tar::d/1.tar", "give them as separate words"),
        ("notes.txt", "names no tar"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, command, words, message):
    monkeypatch.chdir(tmp_path)
    write_tars(tmp_path / "d")
    write_tars(tmp_path / "deep/train", shards=1)
    write_tar(tmp_path / "text.tar", {"0.txt": b"x", "0.json": b"{}"})
    write_tar(tmp_path / "two.tar", {"0.png": A, "0.mask.png": B})
    (tmp_path / "notes.txt").touch()
    code, _, said = command("inspect", *words.split())
    assert code == 1 and re.search(f"error: .*{message}", said)


@pytest.mark.parametrize("where", ["cache", "beside", "output"])
def test_a_changed_tar_is_indexed_again(tmp_path, open_data, command, scans, where):
    folder = source = tmp_path / "d"
    images = write_tars(folder)
    if where == "output":
        source = tmp_path / "index"
        assert command("index", folder, "--output", source)[0] == 0
    elif where == "beside":
        assert command("index", folder)[0] == 0
    before = open_data(source).fingerprint()
    # The same size and time, as an archiver that keeps times would leave it.
    old = (folder / "0.tar").stat()
    images[:4] = write_tars(folder, shards=1, seed=1)
    os.utime(folder / "0.tar", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert (folder / "0.tar").stat().st_size == old.st_size
    data = open_data(source)
    assert images_of(data) == images and data.fingerprint() != before
    assert len(scans) == 4


def test_an_index_beside_the_tars_serves_other_users_and_follows_the_folder(
    tmp_path, command, scans
):
    images = write_tars(tmp_path / "d")
    assert command("index", *(tmp_path / "d").iterdir())[0] == 0
    folder, other = (tmp_path / "d").rename(tmp_path / "moved"), Access(None, tmp_path / "other")
    assert images_of(Dataset([folder], other)) == images
    assert images_of(Dataset([f"{folder}/[01].tar"], other)) == images[:8]
    assert len(scans) == 3
    write_tar(folder / "3.tar", {"0.png": A})
    assert images_of(Dataset([folder], other)) == [*images, A]
    (folder / "1.tar").unlink()
    code, _, said = command("inspect", folder)
    assert code == 1 and f"is missing: {folder}/1.tar" in said
    assert command("index", folder)[0] == 0
    assert json.loads(command("inspect", folder, "--json")[1])["samples"] == 9


@pytest.mark.parametrize("edit", [('"images"', '"Images"'), ('"classes": 2', '"classes": 2.0')])
def test_an_edited_index_is_refused_and_can_be_written_again(tmp_path, command, edit):
    write_tars(tmp_path / "d")
    assert command("index", tmp_path / "d")[0] == 0
    file = tmp_path / "d/index.json"
    file.write_text(file.read_text().replace(*edit))
    code, _, said = command("inspect", tmp_path / "d")
    assert code == 1 and f"{file} is damaged" in said and "0.tar has the" in said
    assert command("index", f"{tmp_path}/d/*.tar")[0] == command("inspect", tmp_path / "d")[0] == 0


def test_index_writes_nowhere_that_is_not_its_own(tmp_path, open_data, command, scans):
    write_tars(tmp_path / "d")
    own = write_images(tmp_path / "own", [2])
    (tmp_path / "d").chmod(0o555)
    before = snapshot(tmp_path / "d"), snapshot(own)
    assert command("index", tmp_path / "d")[0] == command("index", own)[0] == 0
    code, _, said = command("index", tmp_path / "d", "--output", own)
    assert code == 1 and "was not written by `outrigger index`" in said
    assert (snapshot(tmp_path / "d"), snapshot(own)) == before
    assert len(open_data(tmp_path / "d")) == 12 and len(scans) == 3


def test_bytes_that_rot_unseen_are_a_corrupt_sample(tmp_path, open_data, command):
    images = write_tars(tmp_path / "d", shards=1, samples=3, side=128)
    data, file = open_data(tmp_path / "d"), tmp_path / "d/0.tar"
    old = file.stat()
    file.write_bytes(file.read_bytes().replace(images[2], images[1]))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    with pytest.raises(UnreadableImage):
        data.read(2)
    code, _, said = command("inspect", file, "--verify")
    assert code == 1 and f"{file}: sample 2: differs from the bytes that were indexed" in said


def test_large_sets_are_indexed_by_processes(tmp_path, monkeypatch, command, open_data, scans):
    monkeypatch.setattr(foreign_indexing, "WORTH_PROCESSES", 0)
    images = write_tars(tmp_path / "d", suffix=".tgz")
    assert command("index", tmp_path / "d", "-j", 2)[0] == 0
    assert images_of(open_data(tmp_path / "d")) == images and not scans


def open_as_a_host(sources, homes, slow_rank=None):
    """Each rank has a cache of its own. Returns what it scanned, read, and waited at most."""
    from unittest import mock

    rank, scanned, waits = collectives.rank(), [], []
    scan, gather = foreign_indexing.scan, collectives.all_gather_objects

    def slow_scan(*given):
        time.sleep(1.5 * (rank == slow_rank))
        scanned.append(1)
        return scan(*given)

    def timed(value):
        started, values = time.monotonic(), gather(value)
        waits.append(time.monotonic() - started)
        return values

    collectives.barrier()
    with (
        mock.patch.object(foreign_indexing, "scan", slow_scan),
        mock.patch.object(work_sharing, "ROUND_SECONDS", 0.05),
        mock.patch.object(collectives, "all_gather_objects", timed),
    ):
        data = open_on_ranks([sources[rank]], Access(None, homes[rank]))
    return len(scanned), (data.fingerprint(), images_of(data)), max(waits)


def test_hosts_share_the_indexing_and_never_wait_long_in_a_collective(ranks, tmp_path, open_data):
    images = write_tars(folder := tmp_path / "d", shards=5)
    expected = open_data(folder).fingerprint(), images
    first, second = ranks(2)(open_as_a_host, [folder] * 2, [tmp_path / "a", tmp_path / "b"], 1)
    assert (first[:2], second[:2]) == ((3, expected), (2, expected))
    assert first[2] < 1
    for result in ranks(2)(open_as_a_host, [folder] * 2, [tmp_path / "new", tmp_path / "b"]):
        assert result[:2] == (0, expected)
    with pytest.raises(UserError, match=r"rank 1 finds other shards .*\(2 tars .* against 5\)"):
        ranks(2)(open_as_a_host, [folder, f"{folder}/[01].tar"], [tmp_path / "a"] * 2)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_run_replaces_corrupt_and_oversized_images_alike_and_repeats(ranks, tmp_path):
    write_tars(tmp_path / "d", shards=2, samples=11)
    write_tar(tmp_path / "d/2.tgz", {"cut.png": A[:99], "huge.png": huge_png()})
    write_tars(tmp_path / "val", shards=2, seed=1)
    values = SMALL | HEADS | {"iters": 2, "log_keys": True, "cache_dir": tmp_path / "cache"}
    values |= {"data": f"{tmp_path}/d/*", "val_data": f"{tmp_path}/val/{{0,1}}.tar"}
    ranks(1)(train, values | {"output_dir": tmp_path / "one"})
    saved = resolve({}, tmp_path / "one/config.yaml").model_dump()
    ranks(2)(train, saved | {"output_dir": tmp_path / "two", "workers": 1})
    one, two = metrics(tmp_path / "one"), metrics(tmp_path / "two")
    assert [line["keys"] for line in one] == [line["keys"] for line in two]
    assert len({key for line in one for key in line["keys"]}) == 22
    assert sum(line.get("substituted", 0) for line in two) == 2
    log = (tmp_path / "two/train.log").read_text()
    assert f"sample cut of {tmp_path}/d/2.tgz is corrupt (damaged image" in log
    assert f"sample huge of {tmp_path}/d/2.tgz is corrupt (over the limit of 120,000,000" in log
    assert (tmp_path / "two/knn.jsonl").exists()


def test_an_oversized_image_is_refused_from_its_header(tmp_path, command, capsys):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/huge.png").write_bytes(huge_png())
    assert main(["shard", "folder", str(tmp_path / "photos"), str(tmp_path / "o"), "--strict"]) == 1
    assert "over the limit of 120,000,000 pixels" in capsys.readouterr().err
    code, _, said = command(
        "inspect", write_tar(tmp_path / "a.tar", {"0.png": huge_png()}), "--verify"
    )
    assert code == 1 and "a.tar: sample 0: over the limit of 120,000,000 pixels" in said


def test_eval_and_embed_take_foreign_tars(ranks, tmp_path):
    write_model(tmp_path / "model")
    write_tars(tmp_path / "d", shards=2, samples=2, suffix=".tgz")
    write_tar(tmp_path / "d/2.tar", {"0.png": A, "0.cls": b"1", "0.json": b'{"url": "u"}'})
    flags = [
        str(tmp_path / "model"),
        "--cache-dir",
        str(tmp_path / "c"),
        "--cropsize",
        "32",
        "-j",
        "0",
    ]
    tars, file = sorted(map(str, (tmp_path / "d").iterdir())), tmp_path / "f.npz"
    ranks(2)(embed.run, embed.parse([*flags, "--output", str(file), "--data", *tars]))
    stored = np.load(file)
    assert stored["keys"].tolist() == ["0.tgz/0", "0.tgz/1", "1.tgz/0", "1.tgz/1", "2.tar/0"]
    assert stored["sources"].tolist() == ["", "", "", "", "u"]
    assert stored["classes"][stored["labels"]].tolist() == list("01011")
    argv = ["knn", *flags, "--json", "--train-data", str(tmp_path / "d"), "--val-data", tars[0]]
    result = json.loads(ranks(2)(evaluate.run, evaluate.parse(argv))[0])
    assert (result["train_samples"], result["val_samples"], result["classes"]) == (5, 2, 2)


def test_real_shards_train_as_they_are(ranks, shared_data, tmp_path, open_data):
    folder = shared_data / "foreign_shards"
    patterns = ("cc12m-*.tar", "image{1..4}.tar", "sample.tgz")
    assert [len(open_data(f"{folder}/{pattern}")) for pattern in patterns] == [32, 11, 90]
    values = {"data": folder, "cache_dir": tmp_path / "cache", "output_dir": tmp_path / "run"}
    ranks(1)(train, SMALL | HEADS | values | {"batch_size": 133, "iters": 1, "log_keys": True})
    (step,) = metrics(tmp_path / "run")
    assert len(set(step["keys"])) == 133 and np.isfinite(step["loss"])
