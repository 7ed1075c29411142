"""Several sets as one, and a set that is replaced while it is open."""

import pytest

from outrigger.data.dataset import Dataset
from outrigger_data.errors import UserError
from outrigger_data.shards.shard_sets import ShardSet, renumbering, union
from outrigger_data.shards.writer import Sample, write_dataset


def test_two_sets_spellings_of_a_class_are_one_class():
    sets = [ShardSet("", "images", names, []) for names in (["cat", "dog"], ["Dog", "Cat", "ox"])]
    assert (classes := union(sets).classes) == ["cat", "dog", "ox"]
    assert renumbering(sets[1], classes) == [1, 0, 2]


def test_a_set_that_is_sharded_anew_under_a_run_is_not_taken_for_corrupt_samples(tmp_path):
    write_dataset([Sample((b"old",), ("png",), None, "")], tmp_path)
    data = Dataset([tmp_path])
    assert data.read(0).images[0] == b"old"
    write_dataset([Sample((b"new",), ("png",), None, "")], tmp_path, overwrite=True)
    with pytest.raises(UserError, match="has changed since it was indexed"):
        data.read(0)
