"""`Dataset.split`: a validation share of any data."""

import gzip

import pytest

from outrigger.data.dataset import Dataset
from outrigger.evaluation.labels import read_labels
from outrigger.runtime.distributed.datasets import open_on_ranks
from outrigger_data.convert.folder import shard_folder
from outrigger_data.errors import UserError
from outrigger_data.shards.writer import Sample, write_dataset
from outrigger_data.storage.access import Access
from support.shard_samples import encoded, noise, put, stock_samples
from support.volume_samples import series, voxels


@pytest.fixture
def access(tmp_path):
    return Access(cache_dir=tmp_path / "cache")


def keys(data):
    return [data.read(position).key for position in range(len(data))]


def fingerprints(folder, access):
    return [part.fingerprint() for part in open_on_ranks([folder], access).split(0.2)]


def test_each_class_gives_its_share_on_any_ranks(tmp_path, access, ranks):
    labels = [0] * 20 + [1] * 10 + [2, None]
    samples = (Sample((encoded(noise(n)),), ("png",), x, f"#{n}") for n, x in enumerate(labels))
    write_dataset(samples, out := tmp_path / "out", classes="abc", max_samples=3)
    train, val = (whole := Dataset([out], access)).split(0.2)
    assert sorted(keys(train) + keys(val)) == keys(whole)
    assert read_labels(val).values.tolist() == [0] * 4 + [1] * 2
    assert read_labels(val).classes == read_labels(train).classes == ["a", "b", "c"]
    assert val.read(0).images == whole.read(int(val.read(0).key)).images
    train.check_files()
    assert ranks(2)(fingerprints, out, access) == [[train.fingerprint(), val.fingerprint()]] * 2
    with pytest.raises(UserError, match=r"too small to hold out 1% .*--val-data"):
        whole.split(0.01)


def test_tiles_and_copies_stay_together_in_a_mix(tmp_path, access):
    def tiles(scenes):
        for n in range(4 * scenes):
            yield Sample((encoded(noise(n)),), ("png",), None, f"{n // 4}.tif#xywh={n},0,8,8")

    write_dataset(tiles(6), tmp_path / "a", max_samples=5)
    write_dataset(tiles(6), tmp_path / "b")
    train, val = Dataset([tmp_path / "a", tmp_path / "b"], access, repeats=[1, 2]).split(0.34)
    scenes = [{int(key[2:]) // 4 for key in keys(part)} for part in (train, val)]
    assert (len(val), len(scenes[1]), scenes[0] & scenes[1]) == (16, 2, set())
    assert train.order(1, 0).samples == 16 * 3


def test_gzipped_tars_are_split_through_the_cache(tmp_path, access):
    tiles = (Sample((encoded(noise(n)),), ("png",), None, f"{n // 2}#slice={n}") for n in range(8))
    tar = tmp_path / "out" / write_dataset(tiles, tmp_path / "out").shards[0].name
    put(tmp_path / "a.tgz", gzip.compress(tar.read_bytes()))
    _, val = Dataset([tmp_path / "a.tgz"], access).split(0.25)
    val.check_cache(1, 2)
    assert [int(key[-9:]) // 2 for key in keys(val)] in [[n, n] for n in range(4)]


def test_a_set_with_nothing_held_out_keeps_its_classes(tmp_path, access):
    for name, count in (("a", 4), ("b", 1)):
        images = (encoded(noise(n + 10 * count)) for n in range(count))
        write_dataset(
            (Sample((x,), ("png",), 0, "") for x in images), tmp_path / name, classes=name
        )
    _, val = Dataset([tmp_path / "a", tmp_path / "b"], access).split(0.25)
    assert (read_labels(val).classes, read_labels(val).values.tolist()) == (["a", "b"], [0])


def test_a_patient_s_series_stay_together_though_no_path_tells(tmp_path, access):
    for n in range(8):
        tags = {"PatientID": f"p{n % 4}", "SeriesInstanceUID": f"1.2.{n}"}
        for name, data in series(voxels(n, (3, 12, 10)), f"scan{n}", **tags).items():
            put(tmp_path / "in" / name, data)
    shard_folder(tmp_path / "in", tmp_path / "out")
    scans = {one["__key__"]: int(one["source"][4]) for one in stock_samples(tmp_path / "out")}
    _, val = Dataset([tmp_path / "in"], access).split(0.25)
    assert (len(val), len({scans[key] % 4 for key in keys(val)})) == (6, 1)
