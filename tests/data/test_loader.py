"""The cluster does not change what a step sees."""

import multiprocessing
import shutil
import time
from collections import Counter

import numpy as np
import pytest
import torch

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.loader_workers import in_workers, pixel_buffer
from outrigger.methods.registry import default_views
from outrigger_data.errors import UserError
from support.sample_data import write_images

CPU = torch.device("cpu")


def load(folders, layout, steps, workers=0, method="mocov3", repeats=None):
    """Return each step's keys, views and substitutes, put together from all of the ranks."""
    data, views = Dataset(folders, repeats=repeats), default_views(method, 16)
    shares = []
    for rank in range(layout.ranks):
        loader = Loader(data, data.order(layout.effective, 5), views, layout, rank)
        with loader.batches(steps, workers, CPU) as batches:
            shares.append(list(batches))
    places = layout.in_batch_order(torch.arange(layout.effective).view(layout.ranks, -1))
    return [
        (
            np.concatenate([batch.keys for batch in step])[places].tolist(),
            torch.cat([torch.stack(batch.views, dim=1) for batch in step])[places],
            sum(batch.substituted for batch in step),
        )
        for step in zip(*shares, strict=True)
    ]


@pytest.mark.parametrize(
    ("sizes", "kind", "method"),
    [([108], "images", "mocov3"), ([100, 7, 1], "images", "mocov3"), ([90], "pairs", "semcl")],
)
def test_samples_and_pixels_are_the_same_for_any_ranks_workers_and_start(
    two_threads, tmp_path, sizes, kind, method
):
    folders = [write_images(tmp_path / "data", sizes, kind)]
    assert Dataset(folders).shard_sizes == sizes
    alone = load(folders, BatchLayout(40, 1, 1), range(5), method=method)
    spread = load(folders, BatchLayout(10, 2, 2), range(1, 5), workers=2, method=method)
    for (keys, pixels, _), expected in zip(spread, alone[1:], strict=True):
        assert keys == expected[0]
        assert torch.equal(pixels, expected[1])
    assert alone[0][1].shape == (40, 6 if kind == "pairs" else 2, 16, 16, 3)


def test_a_sample_gets_new_views_in_each_epoch(tmp_path):
    folders = [write_images(tmp_path / "data", [8])]
    first, second = load(folders, BatchLayout(8, 1, 1), range(2))
    for key, views in zip(*first[:2], strict=True):
        assert not torch.equal(views, second[1][second[0].index(key)])
        assert not torch.equal(views[0], views[1])


def test_a_mix_has_each_sample_as_often_as_asked_with_new_views_on_any_ranks(tmp_path):
    folders = [write_images(tmp_path / name, [size]) for name, size in (("a", 24), ("b", 2))]
    alone = load(folders, BatchLayout(6, 1, 1), range(8), repeats=[0.25, 9])
    spread = load(folders, BatchLayout(2, 1, 3), range(3, 8), repeats=[0.25, 9])
    for (keys, pixels, _), expected in zip(spread, alone[3:], strict=True):
        assert keys == expected[0] and torch.equal(pixels, expected[1])
    first, second = (Counter(k for step in alone[n : n + 4] for k in step[0]) for n in (0, 4))
    assert sorted(first.values()) == sorted(second.values()) == [1] * 6 + [9, 9]
    assert first.keys() & second.keys() == {"1/000000000", "1/000000001"}
    assert len({views.numpy().tobytes() for step in alone for views in step[1]}) == 48


def test_a_union_has_every_sample_of_each_set_under_its_own_key(tmp_path):
    folders = [write_images(tmp_path / name, [size]) for name, size in (("a", 5), ("b", 7))]
    keys = [key for step in load(folders, BatchLayout(4, 1, 1), range(3)) for key in step[0]]
    assert sorted(keys) == [f"{n}/{k:09d}" for n, size in enumerate((5, 7)) for k in range(size)]


def test_a_union_refuses_mixed_kinds_and_repeats(tmp_path):
    images, pairs = (write_images(tmp_path / kind, [2], kind) for kind in ("images", "pairs"))
    with pytest.raises(UserError, match="a run takes one kind"):
        Dataset([images, pairs])
    with pytest.raises(UserError, match="is listed twice"):
        Dataset([images, pairs / ".." / "images"])


def rot(folder, rows):
    offsets = np.load(folder / "0.npy")["offset"][rows, 0]
    with (folder / "0.tar").open("r+b") as tar:
        for offset in offsets:
            tar.seek(int(offset) + 60)
            tar.write(b"rot")


def test_a_corrupt_sample_is_replaced_alike_everywhere_and_named(tmp_path, caplog):
    folders = [write_images(tmp_path / "data", [24])]
    rot(folders[0], [3])
    alone = load(folders, BatchLayout(8, 1, 1), range(3))
    spread = load(folders, BatchLayout(4, 1, 2), range(3), workers=1)
    assert [step[0] for step in alone] == [step[0] for step in spread]
    assert sum(step[2] for step in spread) == 1
    assert all(len(set(keys)) == 8 and "000000003" not in keys for keys, _, _ in alone)
    assert f"sample 000000003 of {folders[0] / '0.tar'} is corrupt" in caplog.text


def test_a_long_stretch_of_damage_gets_stand_ins_from_other_lanes(tmp_path):
    folders = [write_images(tmp_path / "data", [96])]
    rot(folders[0], slice(30))
    steps = load(folders, BatchLayout(8, 1, 1), range(12))
    assert sum(substituted for _, _, substituted in steps) == 30
    assert all(int(key) >= 30 for keys, _, _ in steps for key in keys)


def test_a_workers_error_arrives_as_one_line(tmp_path):
    folders = [write_images(tmp_path / "data", [8])]
    rot(folders[0], [3])
    with pytest.raises(UserError, match=r"^sample 000000003 .* no sound sample could stand in.*$"):
        load(folders, BatchLayout(8, 1, 1), range(1), workers=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "1.tar").unlink(), "1.tar is in the index but is missing"),
        (lambda folder: (folder / "1.tar").write_bytes(b"x"), "1.tar has 1 bytes and the index"),
        (lambda folder: shutil.copy(folder / "0.npy", folder / "1.npy"), "1.npy has changed"),
    ],
)
def test_a_damaged_shard_is_named_before_any_step(tmp_path, damage, message):
    folder = write_images(tmp_path / "data", [4, 2])
    damage(folder)
    with pytest.raises(UserError, match=message):
        Dataset([folder]).check_files()


def read_cluster(folder, layout, steps):
    """Return the bytes that every rank's loader asks of the system."""

    def read_so_far():
        with open("/proc/thread-self/io") as counters:  # noqa: PTH123
            return int(counters.readline().split()[1])

    load([folder], layout, range(1))  # so that no import is counted
    before = read_so_far()
    load([folder], layout, steps)
    return read_so_far() - before


def test_a_cluster_reads_each_sample_once_an_epoch(tmp_path):
    def noise(random):
        return random.integers(0, 256, (100, 100, 3), dtype=np.uint8)

    folder = write_images(tmp_path / "data", [200, 56], picture=noise)
    size = sum(tar.stat().st_size for tar in folder.glob("*.tar"))
    assert 0.8 < read_cluster(folder, BatchLayout(2, 1, 32), range(4)) / size < 1.25


def test_full_shared_memory_is_an_error_and_not_a_hang(tmp_path, monkeypatch):
    def refuse(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)  # forked workers inherit it
    with pytest.raises(UserError, match="enlarge /dev/shm"):
        load([write_images(tmp_path / "data", [8])], BatchLayout(8, 1, 1), range(1), workers=1)


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_use_their_memory_again_but_never_while_it_is_held(workers):
    started = multiprocessing.Array("b", 40)

    def fill(task):
        pixels = pixel_buffer(1 + (task % 3 > 0)).fill_(task)  # a step's last piece is shorter
        started[task] = 1
        return pixels

    results = []
    with in_workers(fill, range(40), workers, CPU) as answers:
        for task in range(30):
            results.append(next(answers))
            while not all(started[: task + 1 + 2 * workers]):  # as far ahead as they can get
                time.sleep(0.001)
            assert (results[task] == task).all()
    assert (results[10] > 10).all()
