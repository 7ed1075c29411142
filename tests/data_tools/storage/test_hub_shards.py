"""Shards on the Hugging Face Hub, for which a local server stands in."""

# ruff: noqa: F811  (fixtures are imported)

import hashlib
import json
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from outrigger_data.errors import UserError
from outrigger_data.shards.opening import _listed_at_one_commit
from outrigger_data.shards.work_sharing import RankGroup
from outrigger_data.storage import http_client, hub_client
from outrigger_data.storage.access import Access
from outrigger_data.storage.bucket_files import Bucket
from outrigger_data.storage.data_patterns import file_at
from outrigger_data.storage.http_client import Resource
from outrigger_data.storage.retry_after import Paused
from outrigger_data.storage.retrying import chunks, read_all
from support.foreign_tars import Handler, Server, images_of, write_tars
from support.remote_fixtures import cdn, open_data, own_tmpdir, pauses, server  # noqa: F401

TOKEN = "hf_hunter2"
REPOSITORY = "datasets/me/photos"


class HubHandler(Handler):
    """One private repository. A request whose path holds a key of `refusals` gets it once.

    Its branch is at the commit `head`. Each of `commits` is a subfolder of the served one.
    """

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if word := next((word for word in hub.refusals if word in path), None):
            return self.answer(*hub.refusals.pop(word), b"")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"}, b"")
        if not (asked := re.search(rf"/{REPOSITORY}/(resolve|tree)/(\w+)/?(.*)", path)):
            return self.answer(200, {}, json.dumps({"id": "me/photos", "sha": hub.head}).encode())
        commit = hub.commits[hub.head if asked[2] == "main" else asked[2]]
        if asked[1] == "resolve":
            return self.redirect(f"/{commit}{asked[3]}")
        root = hub.folder / commit
        entries = [self.entry(file, root) for file in (root / asked[3]).iterdir()]
        return self.answer(200, {}, json.dumps(entries).encode())

    def entry(self, file, root):
        data = file.read_bytes() if file.is_file() else b""
        return {
            "type": "file" if file.is_file() else "directory",
            "path": str(file.relative_to(root)),
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }


@pytest.fixture
def hub(tmp_path, cdn, monkeypatch):
    with Server(tmp_path, HubHandler) as started:
        started.target, started.refusals = cdn, {}
        started.head, started.commits = "a" * 40, {"a" * 40: "", "b" * 40: "later/"}
        settings = {  # the library has read its variables by now
            "ENDPOINT": started.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": started.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield started
    hub_client.file_system.cache_clear()
    hub_client.commits.clear()


@pytest.mark.parametrize(
    "source",
    [
        f"hf://{REPOSITORY}/d",
        f"hf://{REPOSITORY}@main/d/*.tar",
        f"hf://{REPOSITORY}/d/**/*.tar",
        f"HUB/{REPOSITORY}/resolve/main/d/{{0..2}}.tar",
    ],
)
def test_the_token_goes_to_the_hub_and_not_to_its_cdn(tmp_path, hub, cdn, open_data, source):
    images = write_tars(tmp_path / "d")
    data = open_data(source.replace("HUB", hub.url), size=20_000)  # too small to keep the tars
    assert images_of(data) == images
    assert {request.authorization for request in hub.requests} == {f"Bearer {TOKEN}"}
    assert {request.authorization for request in cdn.requests} == {None}


def test_a_command_finds_the_endpoint_and_the_stored_token(tmp_path, hub):
    write_tars(tmp_path / "d")
    (tmp_path / "token").write_text(TOKEN)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
    sources = f"hf://{REPOSITORY}/d/0.tar", f"{hub.url}/{REPOSITORY}/resolve/main/d/1.tar"
    command = [sys.executable, "-m", "outrigger", "index", *sources, "--output", "out"]
    command += ["--cache-dir", "out/cache"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    index = (tmp_path / "out/index.json").read_text()
    assert [shard["samples"] for shard in json.loads(index)["shards"]] == [4, 4]
    assert "hunter2" not in done.stdout + done.stderr + index


def test_another_server_neither_gets_the_token_nor_borrows_it(tmp_path, hub, server):
    write_tars(tmp_path / "d")
    server.fault = (302, {"Location": f"{hub.url}/{REPOSITORY}/resolve/main/d/0.tar"})
    with pytest.raises(UserError, match="refuses access"):
        read_all(file_at(f"{server.url}/d/0.tar", 20))
    assert [request.authorization for request in server.requests + hub.requests] == [None, None]


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://huggingface.co/a.tar", True),
        ("https://HuggingFace.co:443/a.tar", True),
        ("http://huggingface.co/a.tar", False),
        ("https://huggingface.co:8443/a.tar", False),
        ("https://cdn.huggingface.co/a.tar", False),
        ("https://huggingface.co.example.org/a.tar", False),
    ],
)
def test_which_urls_are_the_default_hub(tmp_path, monkeypatch, url, sent):
    monkeypatch.setattr(constants, "ENDPOINT", "https://huggingface.co")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    assert bool(Resource(file_at(url, 1), url)._credentials(url)) == sent  # this makes no request


@pytest.mark.parametrize("root", [f"hf://{REPOSITORY}", f"HUB/{REPOSITORY}/resolve/main"])
def test_a_refusal_says_how_to_give_a_token(hub, open_data, monkeypatch, root):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(UserError, match="set HF_TOKEN") as caught:
        open_data(root.replace("HUB", hub.url) + "/d/0.tar")
    assert "hf_wrong" not in str(caught.value)


def test_a_range_costs_only_its_bytes_and_a_worker_lists_nothing(tmp_path, hub, cdn):
    write_tars(tmp_path / "d", shards=1, side=128)
    stored, file = (tmp_path / "d/0.tar").read_bytes(), file_at(f"hf://{REPOSITORY}/d/0.tar", 20)
    for start in range(0, 100_000, 20_000):
        assert b"".join(chunks(file, start, start + 1000)) == stored[start : start + 1000]
    asked = len(hub.requests)
    worker = multiprocessing.get_context("fork").Process(target=lambda: list(chunks(file, 5, 15)))
    worker.start()
    worker.join()
    assert cdn.sent == [1000] * 5 + [10]
    assert len(hub.requests) == asked and sum("/resolve/" in r.path for r in hub.requests) == 1


@pytest.mark.parametrize("source", ["/d", "/d/{0..2}.tar", "@main/d/*.tar"])
def test_a_push_changes_no_shard_of_an_open_set(tmp_path, hub, open_data, source):
    images, _ = write_tars(tmp_path / "d"), write_tars(tmp_path / "later/d", seed=1)
    data = open_data(f"hf://{REPOSITORY}{source}", size=20_000)  # too small to keep the tars
    for_a_worker, hub.head = pickle.dumps(data.tars[0].file), "b" * 40
    http_client._targets.clear()  # as when its links expire
    assert images_of(data) == images
    hub_client.commits.clear()
    assert read_all(pickle.loads(for_a_worker)) == (tmp_path / "d/0.tar").read_bytes()
    assert data.tars[0].file.address == f"hf://{REPOSITORY}{source.partition('/')[0]}/d/0.tar"


def test_a_rank_that_finds_a_later_commit_reads_that_of_rank_0(tmp_path, hub):
    write_tars(tmp_path / "d", shards=2), write_tars(tmp_path / "later/d", shards=3)
    hub.head, first = "b" * 40, {REPOSITORY: f"{REPOSITORY}@{'a' * 40}"}
    group = RankGroup(gather=lambda own: [first, own] if isinstance(own, dict) else [own])
    (listing,) = _listed_at_one_commit([f"hf://{REPOSITORY}/d"], Access(), group)
    assert [file.name for file in listing.files] == ["0.tar", "1.tar"]


def test_the_stamp_and_cache_key_are_those_of_any_fsspec_file(tmp_path, hub):
    write_tars(tmp_path / "d", shards=1)
    address = f"hf://{REPOSITORY}/d/0.tar"
    file, plain = file_at(address, 20), Bucket(address, 20)
    assert file.stat().stamp == hashlib.sha1((tmp_path / "d/0.tar").read_bytes()).hexdigest()
    assert (file.stat(), file.identity()) == (plain.stat(), plain.identity())


@pytest.mark.parametrize("request_with", ["/api/", "/tree/", "/resolve/"])
def test_the_hubs_rate_limit_is_waited_out(tmp_path, hub, open_data, pauses, request_with):
    images = write_tars(tmp_path / "d", shards=1)
    hub.refusals[request_with] = (429, {"RateLimit": '"api";r=0;t=300'})
    assert images_of(open_data(f"hf://{REPOSITORY}/d", patience=2)) == images
    assert 299 < sum(pauses) < 316


def test_nothing_is_listed_during_a_pause(tmp_path, hub):
    write_tars(tmp_path / "d", shards=1)
    hub.refusals["/api/"] = (429, {"Retry-After": "300"})
    for _ in range(2):
        with pytest.raises(Paused):
            file_at(f"hf://{REPOSITORY}/d/0.tar", 20).stat()
    assert len(hub.requests) == 1
