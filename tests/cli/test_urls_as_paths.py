"""A URL where a path is meant is refused by every command, and its password is not shown."""

from pathlib import Path

import pytest

import outrigger
from outrigger_data.errors import UserError
from outrigger_data.paths import full_path, with_home

URLS = {
    "s3://bucket/run": "s3://bucket/run",
    "https://me:hunter2@localhost/run?key=hunter2": "https://localhost/run",
    "gs:/bucket/run": "gs://bucket/run",
}
COMMANDS = [
    "train --data d --output-dir URL",
    "train --data d --output-dir o --cache-dir URL",
    "train --data d --output-dir o --ds-config URL",
    "train --data d --output-dir o --plugin URL",
    "train --config URL",
    "tune --data d --output URL",
    "tune --data d --hostfile URL",
    "shard folder URL o",
    "shard folder d URL",
    "shard folder d o --val-share 0.1 --val-out URL",
    "shard segmentation --images URL --masks m o",
    "index d --output URL",
    "inspect d --preview URL",
    "inspect d --cache-dir URL",
    "compare URL",
    "compare r --output URL",
    "doctor --output-dir URL",
    "demo --output-dir URL",
    "export m URL",
    "embed m --data d --output URL",
    "visualize m URL",
]
CALLS = [
    lambda url: outrigger.train(data="d", output_dir=url),
    lambda url: outrigger.train(config=url),
    lambda url: outrigger.shard(url, "o"),
    lambda url: outrigger.shard("d", url),
    lambda url: outrigger.export("m", url),
    lambda url: outrigger.embed("m", "d", url),
    lambda url: outrigger.embed("m", "d", cache_dir=url),
]


@pytest.fixture(autouse=True)
def writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_refuses_a_url(line, capsys):
    for url, shown in URLS.items():
        assert outrigger.main(line.replace("URL", url).split()) == 1
        said = capsys.readouterr().err
        assert f"{shown} is a URL, where a local path is needed" in said and "hunter2" not in said


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", [str, Path])
def test_a_function_refuses_a_url(call, kind):
    for url, shown in URLS.items():
        with pytest.raises(UserError, match=f"{shown} is a URL") as refusal:
            call(kind(url))
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("name", ["./s3:/bucket", "runs/s3:/bucket", "10:30/run", "lr:0.1/run"])
def test_a_local_name_may_hold_a_colon(name, tmp_path):
    assert full_path(with_home(name)) == tmp_path / name


def test_no_error_shows_a_urls_credentials():
    error = UserError("'https://me:hunter2@localhost/a?key=hunter2', hf://datasets/a/b@main: gone")
    assert str(error) == "'https://localhost/a', hf://datasets/a/b@main: gone"
