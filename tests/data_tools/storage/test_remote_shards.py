"""Shards behind HTTP, S3 or a command give the same samples, whatever the server does."""

# ruff: noqa: F811  (fixtures are imported)

import json
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outrigger.cli import embed
from outrigger.cli import eval as evaluate
from outrigger.cli.main import main
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.loader import Loader
from outrigger.data.sample_order import Order
from outrigger.data.views import View
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from outrigger_data.storage import retrying
from outrigger_data.storage.redaction import without_secrets
from support.foreign_tars import Server, images_of, write_tars
from support.jobs import session_members, wait_until
from support.labelled_sets import write_model
from support.paths import TESTS
from support.remote_fixtures import open_data, own_tmpdir, pauses, server  # noqa: F401
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, train


def noise(random):
    return random.integers(0, 256, (40, 40, 3), dtype=np.uint8)


def keys_read(data, steps, layout, rank=0, workers=0):
    order = Order(data.shard_sizes, layout.effective, 0)
    loader = Loader(data, order, [View(4, (1, 1))], layout, rank)
    with loader.batches(steps, workers, torch.device("cpu")) as batches:
        for batch in batches:
            yield batch.keys


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("source", ["own", "tars/{0..2}.tar", "zipped/{0..2}.tgz"])
def test_http_gives_the_local_samples(tmp_path, server, open_data, source, ranges):
    write_images(tmp_path / "own", [5, 2])
    write_tars(tmp_path / "tars")
    write_tars(tmp_path / "zipped", suffix=".tgz")
    server.ranges = server.stamps = ranges
    local, remote = open_data(tmp_path / source, "other"), open_data(f"{server.url}/{source}")
    assert remote.fingerprint() == local.fingerprint()
    assert list(map(remote.read, range(len(local)))) == list(map(local.read, range(len(local))))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [503, 429, "cut", "stall", "silence", "trickle", "garble"])
def test_a_passing_fault_is_retried(tmp_path, server, open_data, pauses, fault, ranges):
    expected = images_of(open_data(write_images(tmp_path / "own", [3])))
    server.ranges = ranges
    data = open_data(f"{server.url}/own", patience=0.8)
    server.faults = [fault]
    assert images_of(data) == expected and not server.faults
    assert fault == "garble" or "0.tar: " in retrying.recent_retries()[0]


def test_an_uploaded_index_of_version_1_spares_reading_the_tars(open_data):
    folder = TESTS / "stored/v1/adopted"
    with Server(folder.parent) as server:
        data = open_data(f"{server.url}/adopted")
        assert sum(server.sent) < (folder / "0.tar").stat().st_size
        assert [data.read(n).key for n in (0, 3)] == ["0.tar/0", "1.tgz/1"]
        assert [data.read(n).label for n in range(4)] == [0, 1, 0, 1]
        assert images_of(data) == images_of(open_data(f"{folder}/[01].t*"))


def test_a_cut_download_goes_on_from_where_it_was(tmp_path, server, open_data, pauses, caplog):
    images = write_tars(tmp_path / "d", shards=1, side=128)
    server.faults = [500, None, "cut", "cut", 503]
    assert images_of(open_data(f"{server.url}/d/0.tar")) == images
    assert sum(server.sent) < 1.02 * (tmp_path / "d/0.tar").stat().st_size
    assert "0.tar: the connection was cut; trying again" in caplog.text


def test_a_lasting_fault_is_named_after_growing_pauses(tmp_path, server, open_data, pauses):
    write_images(tmp_path / "own", [3])
    data = open_data(f"{server.url}/own", patience=120)
    server.fault = 503
    with pytest.raises(UserError, match=r"0.tar could not be read in \d+ attempts .*: HTTP 503"):
        data.read(0)
    assert pauses[0] < pauses[2] < pauses[4] and max(pauses) <= 10
    assert 110 < sum(pauses) < 131


@pytest.mark.parametrize("fault", ["silence", "trickle"])
def test_a_stalled_server_cannot_hang_the_start(tmp_path, server, open_data, pauses, fault):
    write_tars(tmp_path / "d", shards=1)
    server.fault = fault
    with pytest.raises(UserError, match=r"0.tar could not be read in 3 attempts"):
        open_data(f"{server.url}/d/0.tar", patience=0.2)


@pytest.mark.parametrize("remote", [False, True])
def test_a_shard_that_changes_or_goes_is_named(tmp_path, server, open_data, remote):
    write_tars(tmp_path / "d")
    root = server.url if remote else tmp_path
    data = open_data(f"{root}/d/{{0..2}}.tar", size=20_000)  # too small to keep the tars
    write_tars(tmp_path / "d", shards=1, seed=1)
    (tmp_path / "d/1.tar").write_bytes(b"x")
    (tmp_path / "d/2.tar").unlink()
    for shard, message in enumerate(("was cut short or changed", "has 1 bytes", "is missing")):
        with pytest.raises(UserError, match=f"{root}/d/{shard}.tar {message}"):
            data.read(4 * shard)


@pytest.mark.parametrize("size", [None, 200_000])
def test_two_hosts_fetch_the_data_about_once_an_epoch(tmp_path, server, open_data, size):
    folder = write_images(tmp_path / "own", [100, 60], picture=noise)
    stored = sum(file.stat().st_size for file in folder.iterdir())
    layout, steps, keys = BatchLayout(1, 1, 2), range(80), []
    for rank in range(2):
        data = open_data(f"{server.url}/own", f"host{rank}", size)
        keys += [key for batch in keys_read(data, steps, layout, rank) for key in batch]
    assert len(set(keys)) == 160
    assert 0.5 * stored < sum(server.sent) <= 1.25 * stored
    assert len(server.connections) < 40


def test_a_machines_ranks_fetch_a_shard_once(tmp_path, server, open_data):
    expected = images_of(open_data(write_images(tmp_path / "own", [20], picture=noise)))
    server.ranges = False
    ranks = [open_data(f"{server.url}/own") for _ in range(4)]
    server.sent.clear()
    server.fault = "slow"
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(images_of, ranks)) == [expected] * 4
    assert len(server.sent) == 1


def test_the_smallest_cache_is_stated_works_and_is_never_exceeded(tmp_path, open_data):
    write_tars(tmp_path / "d", shards=12, samples=20, suffix=".tgz", side=48)
    layout, copies = BatchLayout(1, 1, 1), tmp_path / "cache/copies"
    with pytest.raises(UserError, match=r"cannot seek .* --cache-size 1MB or more"):
        next(keys_read(open_data(tmp_path / "d", size=100_000), range(1), layout))
    data, keys = open_data(tmp_path / "d", size=1_000_000), set()
    assert sum(tar.size for tar in data.tars) > 2_000_000
    for batch in keys_read(data, range(240), layout):
        keys.update(batch)
        with data.access.cache._usage():
            assert sum(file.stat().st_size for file in copies.iterdir()) <= 1_000_000 + 8
    assert len(keys) == 240


def test_what_a_lane_needs_next_is_fetched_ahead(tmp_path, server, open_data):
    write_images(tmp_path / "own", [100], picture=noise)
    data = open_data(f"{server.url}/own")
    server.sent.clear()
    batches = keys_read(data, range(100), BatchLayout(1, 1, 1))
    for _ in range(32):
        next(batches)
    wait_until(lambda: sum(server.sent) >= 0.6 * data.tars[0].size, 10)  # two windows of 32


def test_a_command_is_retried_and_its_words_are_never_shown(tmp_path, open_data, pauses, caplog):
    images = write_tars(tmp_path / "d", suffix=".tgz")
    once = f"mkdir {tmp_path}/tried && exit 7"
    data = open_data(f"pipe:TOKEN=hunter2; {once}; cat {tmp_path}/d/{{0..2}}.tgz")
    assert images_of(data) == images and data.read(4).key == "1.tgz/0"
    assert "ended with status 7" in caplog.text and "hunter2" not in caplog.text + str(data)
    with pytest.raises(UserError, match=r"^pipe:... 0.tar names a program that cannot be run"):
        open_data("pipe:no-such-program --key hunter2 0.tar")


def test_a_stalled_command_is_ended(tmp_path, open_data, pauses):
    with pytest.raises(UserError, match=r"nothing came for 0.2 s"):
        open_data(f"pipe:sleep 100 & echo $! >> {tmp_path}/pids; wait", patience=0.8)
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert pids
    wait_until(lambda: pids.isdisjoint(process.pid for process in session_members(os.getsid(0))), 3)


def test_only_a_typed_command_is_run(tmp_path, monkeypatch, open_data):
    monkeypatch.chdir(tmp_path)
    command = "pipe:touch ran; cat 0.tar"
    images = write_tars(tmp_path / "d", shards=1)

    (tmp_path / "recipe.yaml").write_text(json.dumps({"data": command, "output_dir": "run"}))
    with pytest.raises(UserError, match=r"data in \S+ is a pipe: command, .* give it to --data"):
        resolve({}, tmp_path / "recipe.yaml")
    assert resolve({"data": [command]}, tmp_path / "recipe.yaml").data == [command]

    assert main(["index", "d", "--output", "index", "--cache-dir", "cache"]) == 0
    own = write_images(tmp_path / "own", [2])
    for index in (tmp_path / "index/index.json", own / "index.json"):
        index.write_text(re.sub(r'"name": "[^"]*"', f'"name": "{command}"', index.read_text()))
        with pytest.raises(UserError, match="missing"):
            open_data(index.parent)

    (tmp_path / "d/0.tar").rename(command)  # a file that the shell's * would hand over
    assert images_of(open_data(command)) == images
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("https://me:secret@host/a.tar", "https://host/a.tar"),
        ("https://me:se/cr@et@host:8/a.tar", "https://host:8/a.tar"),
        ("https://me:se?cret@host/a.tar", "https://host/a.tar"),
        ("https://secret@host/{0..9}.tar?sig=a@b#c", "https://host/{0..9}.tar"),
        (
            "https://host/a.tar::https://me:secret@host/b.tar",
            "https://host/a.tar::https://host/b.tar",
        ),
        ("hf://datasets/a/b@main/0.tar", "hf://datasets/a/b@main/0.tar"),
        ("pipe:curl -H 'Key: secret' https://host/a.tar?secret", "pipe:... a.tar"),
        ("--data=pipe:fetch --key secret", "--data=pipe:..."),
        ("/data/a?@b.tar", "/data/a?@b.tar"),
    ],
)
def test_credentials_are_taken_out(typed, shown):
    assert without_secrets(typed) == shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["http://me:secret@HOST/d/0.tar"], "refuses access"),
        (["http://me:right@HOST/d/{0..1}.tar"], "is missing"),
        (["http://me:right@HOST/d/*.tar?secret"], "HTTP cannot list files"),
        (["http://me:secret@HOST/d/{0.tar"], "a brace without its partner"),
        (["http:/me:secret@HOST/d/0.tar"], "looks like a URL"),
        (["me:secret@HOST/d/0.tar"], "looks like a URL"),
        (["d", "--dta=http://me:secret@HOST/d/0.tar"], "unknown flag --dta"),
        (["d", "--dta", "pipe:curl -u secret"], "unknown flag --dta"),
    ],
)
def test_no_message_holds_credentials(tmp_path, server, capsys, words, message):
    write_tars(tmp_path / "d", shards=1)
    server.account = "me:right"
    words = [word.replace("HOST", server.url.removeprefix("http://")) for word in words]
    assert main(["inspect", *words, "--cache-dir", str(tmp_path / "cache")]) == 1
    said = capsys.readouterr().err
    assert message in said and not re.search("secret|right", said)


def test_every_command_takes_urls_and_no_file_keeps_their_credentials(
    ranks, tmp_path, server, capfd
):
    write_tars(tmp_path / "d", samples=8)
    write_images(tmp_path / "pairs", [24], "pairs")
    write_model(tmp_path / "model")
    server.account, server.query = "me:hunter2/", "sig=hunter2"
    root = server.url.replace("//", "//me:hunter2%2F@")
    tars, out = f"{root}/d/{{0..2}}.tar?sig=hunter2", tmp_path / "out"
    own = {
        "mocov3": {"data": tars, "val_data": tars},
        "semcl": {"data": f"{root}/pairs?sig=hunter2"},
        "seed": {"data": f"pipe:KEY=hunter2 cat {tmp_path}/d/0.tar", "batch_size": 8},
    }
    own["seed"]["distill"] = str(out / "mocov3")
    for method, values in own.items():
        server.faults = [503]
        shared = {"method": method, "iters": 2, "precision": "fp32", "cache_dir": out / "cache"}
        ranks(2)(train, SMALL | METHODS[method] | shared | values | {"output_dir": out / method})
        assert (out / method / "checkpoints/step-2").is_dir()
    assert f"{server.url}/d/{{0..2}}.tar" in (out / "mocov3/config.yaml").read_text()
    assert ".tar: HTTP 503; trying again" in (out / "mocov3/train.log").read_text()

    cache = ["--cache-dir", str(out / "cache")]
    flags = [str(tmp_path / "model"), *cache, "--cropsize", "32", "-j", "0"]
    ranks(2)(embed.run, embed.parse([*flags, "--output", str(out / "f.npz"), "--data", tars]))
    stored = dict(np.load(out / "f.npz"))
    assert len(stored["keys"]) == 24 and "hunter2" not in str(stored)
    argv = ["knn", *flags, "--json", "--train-data", tars, "--val-data", tars]
    assert json.loads(ranks(2)(evaluate.run, evaluate.parse(argv))[0])["val_samples"] == 24
    assert main(["inspect", tars, "--verify", *cache]) == 0
    assert main(["index", tars, "--output", str(out / "index"), *cache]) == 0
    assert "hunter2" not in "".join(capfd.readouterr())
    for path in out.rglob("*"):
        assert "hunter2" not in path.name and (path.is_dir() or b"hunter2" not in path.read_bytes())


@pytest.fixture(scope="module")
def s3():
    """A local moto server. Each request for a tar's bytes takes the next of its `faults`."""
    import boto3
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto, faults = create_backend_app("s3"), []

    def unreliable(request, answer):
        fault = faults.pop(0) if faults and "HTTP_RANGE" in request else None
        if fault == "pause":
            answer("503 Slow Down", [("Retry-After", "200")])
            return [b"<Error><Code>SlowDown</Code></Error>"]
        if fault == 503:
            answer("503 Slow Down", [])
            return [b"<Error><Code>SlowDown</Code></Error>"]
        time.sleep(1.5 * (fault == "stall"))
        body = b"".join(moto(request, answer))
        return [body[: len(body) // 2] if fault == "cut" else body]

    server = make_server("127.0.0.1", 0, unreliable, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            patch.setenv(name, endpoint)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        client.create_bucket(Bucket="bucket")

        def upload(folder):
            for file in folder.iterdir():
                key = f"{folder.name}/{file.name}"
                client.put_object(Bucket="bucket", Key=key, Body=file.read_bytes())
            return f"s3://bucket/{folder.name}"

        yield SimpleNamespace(upload=upload, faults=faults)
    server.shutdown()


def test_s3_folders_globs_and_ranges(tmp_path, s3, open_data):
    images = write_tars(tmp_path / "tars")
    (tmp_path / "tars/0_stats.json").write_text("{}")
    url = s3.upload(tmp_path / "tars")
    for source in (url, f"{url}/", f"{url}/*", f"{url}/{{0..2}}.tar"):
        assert images_of(open_data(source)) == images
    for source, message in {
        f"{url}/{{0..3}}.tar": "is missing: s3://bucket/tars/3.tar",
        f"{url}/*.tgz": "matches nothing",
        "s3://me:secret@bucket/tars": "^s3://bucket/tars/index.json takes its credentials from",
    }.items():
        with pytest.raises(UserError, match=message):
            open_data(source)


def test_s3_is_given_the_pause_that_it_asks_for(tmp_path, s3, open_data, pauses):
    folder = write_images(tmp_path / "busy", [2])
    data = open_data(s3.upload(folder))
    s3.faults.append("pause")
    assert images_of(data) == images_of(open_data(folder))
    assert 199 < sum(pauses) < 211


def test_s3_through_faults_and_in_forked_workers(tmp_path, s3, open_data, caplog):
    folder, layout = write_images(tmp_path / "own", [8, 4]), BatchLayout(2, 1, 1)
    expected = list(keys_read(open_data(folder), range(6), layout))
    data = open_data(s3.upload(folder), patience=4)
    s3.faults += [503, "cut", "stall"]
    assert list(keys_read(data, range(6), layout, workers=2)) == expected
    assert not s3.faults and caplog.text.count("trying again") >= 3
