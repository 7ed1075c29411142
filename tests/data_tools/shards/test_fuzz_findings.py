"""What `benchmarks/robustness/fuzz.py` looks for. Each is read, or refused in a line."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import example, given
from hypothesis import strategies as st

from outrigger.data.dataset import Dataset
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from outrigger_data.shards.tar_scanning import DamagedTar, scan
from outrigger_data.storage.access import Access
from outrigger_data.storage.brace_expansion import measure
from outrigger_data.storage.data_patterns import expand
from outrigger_data.storage.tar_streams import TarStream
from support.capped import refusal
from support.paths import TESTS

STORED = TESTS / "stored/v1"


def open_edited(folder, name, key, value):
    """Open a stored data set with one value of its index, or of its first shard's, changed."""
    file = shutil.copytree(STORED / name, folder / name) / "index.json"
    index = json.loads(file.read_bytes())
    (index["shards"][0] if key in index["shards"][0] else index)[key] = value
    file.write_text(json.dumps(index))
    data = Dataset([file.parent], Access(cache_dir=folder / "cache"))
    data.check_files()
    return data.read(0)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("shards", "classes", [["a"]], "its classes are not a list of names"),
        ("shards", "classes", "abc", "its classes are not a list of names"),
        ("shards", "samples", "x", "has the samples 'x'"),
        ("shards", "samples", -1, "has the samples -1"),
        ("shards", "samples", 1.5, "has the samples 1.5"),
        ("shards", "samples", float("inf"), "has the samples inf"),
        ("shards", "samples", True, "has the samples True"),
        ("shards", "samples", 10**20, "over the limit of 1,000,000,000,000"),
        ("shards", "samples", 1, "samples, and the index says 1;"),
        ("shards", "samples", 2 * 10**9, "samples, and the index says 2,000,000,000;"),
        ("shards", "bytes", {}, "has the bytes {}"),
        ("shards", "bytes", 10**400, "has the bytes 1000"),
        ("shards", "name", "\ud800", "has the name"),
        ("shards", "offsets", "\0", "has the offsets"),
        ("shards", "kind", "pairs", "does not hold pairs, though the index says so"),
        ("adopted", "name", "\0", "has the name"),
        ("adopted", "classes", 2 * 10**9, "over the limit of 1,000,000'"),
        ("adopted", "image_key", 7, "its image_key is 7"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_index_with_an_impossible_value_is_refused(tmp_path, name, key, value, message):
    with pytest.raises(UserError, match=message):
        open_edited(tmp_path, name, key, value)


def header(name, size=0, type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, type
    return member.tobuf(tarfile.GNU_FORMAT)


def pax(**records):
    member = tarfile.TarInfo("0.png")
    member.pax_headers = {key.replace("_", "."): value for key, value in records.items()}
    return member.tobuf(tarfile.PAX_FORMAT)


@pytest.mark.parametrize(
    "damage",
    [
        header("0.png", -1),
        header("0.cls", -512),
        header("name", -1024, tarfile.GNUTYPE_LONGNAME),
        header("name", 0, tarfile.GNUTYPE_LONGNAME) * 2000,
        pax(size="-5"),
        pax(GNU_sparse_size="x"),
        pax(GNU_sparse_map="x"),
        pax(GNU_sparse_major="1", GNU_sparse_minor="0"),
    ],
    ids=range(8),
)
def test_a_tar_with_an_impossible_header_is_damaged(damage):
    with pytest.raises(DamagedTar, match="is damaged near byte"):
        scan(TarStream(iter([header("a.png") + damage + bytes(1024)])), None)


def test_a_negative_size_does_not_send_verify_round_in_a_circle(tmp_path):
    shard = shutil.copytree(STORED / "shards", tmp_path / "set") / "0.tar"
    with tarfile.open(shard) as tar:
        second = tar.getmembers()[1]
    with shard.open("r+b") as file:
        file.seek(second.offset)
        file.write(header(second.name, -512))
    assert "has a negative size" in refusal(tmp_path, "inspect", "set", "--verify")


RANGES = ["{1..3}", "{-2..011..4}", "{3..1..0}", "{Y..b}", "{c..A..-2}", "{1..b}"]
PATTERNS = st.recursive(
    st.sampled_from(["", "a", ",", "..", *RANGES]),
    lambda inner: st.builds("{}{{{}}}".format, inner, st.lists(inner, max_size=3).map(",".join)),
    max_leaves=4,
)


@given(PATTERNS)
@example("{0..3000000..1000000}")
@example("${HOME}/{a,{b,c}{1..2}}")
def test_a_pattern_is_measured_as_the_library_expands_it(pattern):
    names, size = list(braceexpand(pattern, escape=False)), measure(pattern)
    assert size.names == len(names) and size.characters >= sum(map(len, names))


@pytest.mark.parametrize("source", ["a\0.tar", "\ud800*", "file://a%00{1..2}"], ids=ascii)
def test_a_source_that_no_file_could_be_called_is_refused(source):
    with pytest.raises(UserError, match="a character that no file's name can"):
        expand([source], 0)


def test_a_number_of_any_length_is_sorted_by_its_value():
    commands = ["pipe:9", "pipe:10", "pipe:" + "1" * 5000]
    assert [file.address for file in expand(commands[::-1], 0)[0]] == commands


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed: 2024-13-45", "impossible date"),
        ("seed: !!int x", "impossible date"),
        ("seed: !!int ''", "impossible date"),
        ("blur: !!bool x", "impossible date"),
        ("[[a]]: 1", "impossible date"),
        ("%YAML 1.9\n---\nseed: 1", "not valid YAML"),
        ('cache_dir: "a\\0"', "cache_dir in .* no file's name can"),
        ('resume: "\\ud800"', "resume in .* no file's name can"),
    ],
)
def test_a_recipe_with_an_impossible_value_is_refused(tmp_path, line, message):
    (tmp_path / "r.yaml").write_text(line)
    with pytest.raises(UserError, match=message):
        resolve({"data": "d", "output_dir": "o"}, tmp_path / "r.yaml")


def test_binary_data_in_a_recipe_is_checked_like_text(tmp_path):
    (tmp_path / "r.yaml").write_text("data: !!binary ''")
    with pytest.raises(UserError, match="DATA is empty"):
        resolve({"output_dir": "o"}, tmp_path / "r.yaml")


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    settings = resolve({"data": "d", "output_dir": "~no one", "pretrained": "~no one"})
    assert (settings.output_dir, settings.pretrained) == (Path.cwd() / "~no one", "~no one")
