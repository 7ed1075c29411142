"""Fixtures for the tests of remote data."""

import tempfile
import time
from collections import OrderedDict
from types import SimpleNamespace

import pytest

from outrigger.data.dataset import Dataset
from outrigger_data.storage import http_client, retry_after, retrying
from outrigger_data.storage.access import Access
from support.foreign_tars import Server


@pytest.fixture(autouse=True)
def own_tmpdir(tmp_path_factory, monkeypatch):
    """A pause or a redirect would outlive its test, and meet a later one at the same address."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(http_client, "_targets", OrderedDict())
    return folder


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as started:
        yield started


@pytest.fixture
def cdn(tmp_path):
    """A second server for the same files, which takes only signed links."""
    with Server(tmp_path) as started:
        started.query = "sig=hunter2"
        yield started


@pytest.fixture
def open_data(tmp_path):
    def opened(source, cache="cache", size=None, patience=20):
        data = Dataset([source], Access(None, tmp_path / cache, size, patience))
        data.check_files()
        return data

    return opened


@pytest.fixture
def pauses(monkeypatch):
    """Each pause between attempts, which passes at once."""
    taken, skipped = [], [0.0]

    def sleep(seconds):
        taken.append(seconds)
        skipped[0] += seconds

    clock = SimpleNamespace(
        sleep=sleep,
        monotonic=lambda: time.monotonic() + skipped[0],
        time=lambda: time.time() + skipped[0],
    )
    monkeypatch.setattr(retrying, "time", clock)
    monkeypatch.setattr(retry_after, "time", clock)
    retrying.recent_retries()
    return taken
