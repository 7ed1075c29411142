"""A server that asks for a pause gets it from the whole machine, and the run goes on."""

# ruff: noqa: F811  (fixtures are imported)

import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from subprocess import PIPE, Popen

import pytest

from outrigger_data.errors import UserError
from outrigger_data.storage import retry_after, retrying
from outrigger_data.storage.data_patterns import file_at
from outrigger_data.storage.retrying import read_all
from support.foreign_tars import Handler, images_of, write_tars
from support.jobs import wait_until
from support.remote_fixtures import cdn, open_data, own_tmpdir, pauses, server  # noqa: F401
from support.sample_data import write_images

ANOTHER_RANK = """
import requests
from outrigger_data.storage.data_patterns import file_at
from outrigger_data.storage.retrying import read_all
print("ready", flush=True)
read_all(file_at(input(), 1))
"""


def test_no_thread_worker_or_rank_asks_again_during_a_pause(tmp_path, server, own_tmpdir):
    write_tars(tmp_path / "d", shards=4)
    files = [file_at(f"{server.url}/d/{n}.tar", patience=1) for n in range(4)]
    fork = multiprocessing.get_context("fork")
    refused = fork.Event()
    worker = fork.Process(target=lambda: refused.wait(30) and read_all(files[2]), daemon=True)
    worker.start()
    server.faults = [(429, {"Retry-After": "2"})]  # longer than their patience
    command, environment = [sys.executable, "-c", ANOTHER_RANK], {"TMPDIR": str(own_tmpdir)}
    with (
        Popen(command, env=os.environ | environment, stdin=PIPE, stdout=PIPE, text=True) as rank,
        ThreadPoolExecutor() as pool,
    ):
        assert rank.stdout.readline() == "ready\n"  # or its start could outlast the pause
        reads = [pool.submit(read_all, files[0])]
        wait_until(lambda: retry_after.end_of_pause(server.url), 5)
        refused.set()
        reads.append(pool.submit(read_all, files[1]))
        rank.communicate(files[3].address)
    worker.join()
    assert rank.returncode == worker.exitcode == 0
    assert [read.result() for read in reads] == [
        (tmp_path / f"d/{n}.tar").read_bytes() for n in range(2)
    ]
    first, *later = server.requests
    assert sorted(request.path for request in later) == [f"/d/{n}.tar" for n in range(4)]
    assert all(2 <= request.time - first.time < 6 for request in later)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "300"}),
        (503, {"retry-after": "300"}),
        (503, {"Retry-After": "Sun, 09 Sep 2001 01:51:40 GMT"}),
        (429, {"Retry-After": "Sun Sep  9 01:51:40 2001"}),
        (429, {"RateLimit": '"api";r=7;t=900, "resolvers";r=0;t=300'}),
    ],
)
def test_a_pause_of_minutes_uses_up_no_patience(
    tmp_path, server, open_data, pauses, monkeypatch, status, headers
):
    monkeypatch.setattr(Handler, "date_time_string", lambda _: formatdate(1e9, usegmt=True))
    images = write_tars(tmp_path / "d", shards=1)
    server.faults = [(status, headers), 500, 500, 500]
    assert images_of(open_data(f"{server.url}/d/0.tar")) == images
    assert 299 < sum(pauses) < 317


@pytest.mark.parametrize("value", ["0", "-5", "soon", "Sun, 09 Sep 2001 01:51:40 GMT"])
def test_a_pause_that_is_over_or_unreadable_is_an_ordinary_failure(server, pauses, value):
    server.fault = (429, {"Retry-After": value})
    with pytest.raises(UserError, match=r"could not be read in \d+ attempts .*: HTTP 429"):
        read_all(file_at(f"{server.url}/0.tar", 12))
    assert len(server.requests) < 10


def test_an_absurd_pause_is_refused_at_once(server, pauses):
    server.fault = (429, {"Retry-After": "86400"})
    url = server.url.replace("//", "//:@") + "/0.tar"
    with pytest.raises(UserError, match=rf"^{server.url} .* 86,400 s .* the limit of 1,200 s"):
        read_all(file_at(url, 120))
    assert len(server.requests) == 1 and not pauses


def test_pauses_without_end_are_given_up(server, pauses):
    server.fault = (503, {"Retry-After": "500"})
    with pytest.raises(UserError, match=r"0.tar could not be read: .* the limit of 1,200 s"):
        read_all(file_at(f"{server.url}/0.tar", 120))
    assert len(server.requests) == 3


def test_a_pause_is_never_shortened_and_holds_for_one_server():
    now = round(time.time())
    for seconds in (100, 5):
        retry_after.pause(retry_after.server_of("https://me:pw@Host:443/a?b"), now + seconds)
    assert retry_after.end_of_pause("https://host") == now + 100
    assert retry_after.end_of_pause("https://host:8443") == 0


def test_a_pause_outlasts_the_watchdog_and_the_wait_for_anothers_copy(
    tmp_path, server, cdn, open_data
):
    expected = images_of(open_data(write_images(tmp_path / "own", [1])))
    server.target = cdn
    ranks = [open_data(f"{server.url}/own", patience=0.8) for _ in range(2)]
    cdn.faults = [(429, {"Retry-After": "2"})]
    retrying.recent_retries()
    with ThreadPoolExecutor() as pool:
        reads = pool.map(images_of, ranks)
        wait_until(lambda: retry_after.end_of_pause(cdn.url), 5)
        before = retrying.heartbeat()
        time.sleep(0.5)
        assert retrying.heartbeat() > before
        assert list(reads) == [expected] * 2
    assert f"{cdn.url} asks for a pause of 2 s; waiting" in retrying.recent_retries()
