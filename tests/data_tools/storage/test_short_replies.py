"""A server may answer a range request with less than was asked for."""

# ruff: noqa: F811  (fixtures are imported)

import pytest
from fsspec.implementations.local import LocalFileSystem

from outrigger_data.errors import UserError
from outrigger_data.storage.bucket_files import Bucket
from outrigger_data.storage.data_patterns import file_at
from outrigger_data.storage.retrying import chunks
from support.foreign_tars import images_of, write_tars
from support.remote_fixtures import open_data, own_tmpdir, pauses, server  # noqa: F401

RANGES = [(0, 2500), (10, 5000), (7000, None), (9000, 50_000)]


def test_a_short_206_is_continued(tmp_path, server, open_data, pauses):
    images = write_tars(tmp_path / "d", side=32)
    stored, server.longest_range = (tmp_path / "d/0.tar").read_bytes(), 700
    for start, end in RANGES:
        assert (
            b"".join(chunks(file_at(f"{server.url}/d/0.tar", 20), start, end)) == stored[start:end]
        )
    assert images_of(open_data(f"{server.url}/d/{{0..2}}.tar", size=30_000)) == images
    assert not pauses


def test_a_server_that_sends_nothing_is_given_up(tmp_path, server, pauses):
    write_tars(tmp_path / "d", shards=1)
    server.longest_range = 0
    with pytest.raises(UserError, match="the reply was empty"):
        list(chunks(file_at(f"{server.url}/d/0.tar", 20), 10, 20))


def test_a_short_reply_of_a_bucket_is_continued(tmp_path, monkeypatch):
    write_tars(tmp_path / "d", shards=1)
    stored, whole = (tmp_path / "d/0.tar").read_bytes(), LocalFileSystem.cat_file
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *a, **k: whole(*a, **k)[:700])
    for start, end in RANGES:
        file = Bucket(f"local://{tmp_path}/d/0.tar", 20)
        assert b"".join(chunks(file, start, end)) == stored[start:end]
