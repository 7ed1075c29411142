"""A full disk is named. /dev/full stands in for one."""

import tempfile
from pathlib import Path

import pytest

from outrigger_data.convert.spool import Spool
from outrigger_data.errors import UserError
from outrigger_data.shards.index import Index
from outrigger_data.shards.staging import staged
from outrigger_data.shards.writer import write_index, write_shards
from support.shard_samples import samples


@pytest.mark.parametrize("name", ["shard-000000.tar", "shard-000000.offsets.npy", "index.tmp"])
@pytest.mark.parametrize("full", ["train", "val"])
def test_of_two_sets_the_one_without_room_is_named_and_neither_is_left(tmp_path, name, full):
    with (
        pytest.raises(UserError, match=f"^{tmp_path / full} could not be written: No space left"),
        staged(tmp_path / "train", False) as train,
        staged(tmp_path / "val", False) as val,
    ):
        folder = train if full == "train" else val
        (folder / name).symlink_to("/dev/full")
        shards = write_shards(samples(3), folder, "images", 10, 1 << 20)
        write_index(Index(folder, "images", [], shards), folder)
    assert not list(tmp_path.iterdir())


def test_the_set_that_a_spool_is_for_is_named(tmp_path, monkeypatch):
    with Path("/dev/full").open("r+b") as full:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: full)
        with (
            pytest.raises(UserError, match=f"^{tmp_path} could not be written: No space left"),
            Spool(tmp_path) as spool,
        ):
            spool.append(bytes(100_000))
