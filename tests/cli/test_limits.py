"""An absurd input is refused in one line that names a documented limit, under caps."""

import json
import re
import tarfile

import pytest

import outrigger
from outrigger.data.dataset import Dataset
from outrigger.methods.seed.method import Seed, SeedSettings
from outrigger.training.recipes import resolve
from outrigger_data.errors import TooDeep, UserError
from outrigger_data.json_files import parse_json
from outrigger_data.shards import foreign_indexing
from outrigger_data.storage.access import Access
from outrigger_data.storage.data_patterns import expand
from support.capped import capped, refusal
from support.foreign_tars import Server, picture, write_tar, write_tars
from support.harness import TinyConvNet, as_encoder
from support.labelled_sets import write_model, write_set
from support.paths import ROOT

DOCS = (ROOT / "docs/reference/limits.md").read_text("utf-8")
TRAIN = "train --data d --output-dir o"
DEEP = "[" * 50_000 + "]" * 50_000
GB = 10**9


def limit_in(said):
    limit = re.search(r"limit (?:of|is) ([\d,]*\d(?: [GM]iB)?)", said)
    assert limit, said
    assert re.search(rf"\| {limit[1]}(?![\d,])", DOCS)
    return limit[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def embedding(model, data):
    return "embed", model, "--data", data, "--output", "f.npz", "--cropsize", 32, "-j", 0


@pytest.mark.parametrize(
    ("pattern", "limit"),
    [
        ("s-{-2000000000..3}.tar", "1,000,000"),
        ("{a,{0..999}{0..999}{0..999}}.tar", "1,000,000"),
        ("{0..999999}" * 300 + ".tar", "1,000,000"),
        ("{" + "{a..z}" * 8 + "}.tar", "1,000,000"),
        ("{0..999999}" + "/x" * 1000 + ".tar", "256,000,000"),
        ("{0.." + "9" * 5000 + "}.tar", "1,000"),
        ("{a," * 2000 + "}" * 2000, "100"),
        ("*/" * 1500 + "a.tar", "100"),
        ("**/" * 40 + "*.tar", "4"),
    ],
    ids=lambda text: text[:24],
)
def test_a_pattern_is_measured_before_it_is_expanded(tmp_path, pattern, limit):
    (tmp_path / ("d/" * 10)).mkdir(parents=True)
    assert limit_in(refusal(tmp_path, "inspect", pattern)) == limit


def test_a_range_within_the_limit_stops_at_a_thousand_missing_shards(tmp_path):
    said = refusal(tmp_path, "inspect", "s-{0..999999}.tar")
    assert re.search(r"over 1,000 of the 1,000,000 shards .* such as \S+s-0.tar", said)


def test_a_remote_range_stops_at_the_limit_on_missing_shards_too(tmp_path, monkeypatch):
    monkeypatch.setattr(foreign_indexing, "MOST_MISSING", 3)
    monkeypatch.setattr(foreign_indexing, "LOOKED_FOR_TOGETHER", 4)
    write_tars(tmp_path, shards=6, samples=1)
    with Server(tmp_path) as server:
        access = Access(cache_dir=tmp_path / "cache")
        assert len(Dataset([server.url + "/{0..5}.tar"], access)) == 6
        with pytest.raises(UserError, match=r"6 of the first 12 shards .* missing: \S+/6.tar"):
            Dataset([server.url + "/{0..99}.tar"], access)


def test_the_limit_on_shards_spans_all_patterns(monkeypatch):
    monkeypatch.setattr("outrigger_data.storage.data_patterns.MOST_SHARDS", 5)
    with pytest.raises(UserError, match="DATA names more than the limit of 5 shards"):
        expand(["pipe:a{1..3}", "pipe:b{1..3}"], 0)


def laughs(first, repeat):
    lines = (f"k{n}: &k{n} {repeat.format(', '.join([f'*k{n - 1}'] * 9))}" for n in range(1, 12))
    return "\n".join([f"k0: &k0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("data:\n" + re.sub(r"k\d+:", "-", laughs("[a]", "[{}]")), "100,000"),
        (laughs("{a: 1}", "{{<<: [{}]}}"), "100,000"),
        (f"data: [&a {'x' * 100_000}{', *a' * 5000}]", "100,000"),
        ("data: &a [*a]", "100,000"),
        (f"data: {DEEP}", "100"),
        ("data:\n" + "- " * 5000, "100"),
        ("data:\n- &k0 []\n" + "".join(f"- &k{n + 1} [*k{n}]\n" for n in range(400)), "100"),
        ("seed: 0x" + "f" * 5000, "1,000"),
    ],
    ids=["lists", "merges", "text", "circle", "flow", "block", "chain", "number"],
)
def test_a_recipe_is_measured_before_it_is_loaded(tmp_path, text, limit):
    (tmp_path / "r.yaml").write_text(text)
    assert limit_in(refusal(tmp_path, "train", "--config", "r.yaml")) == limit


def test_a_recipe_may_use_aliases(tmp_path):
    (tmp_path / "r.yaml").write_text("data: &d [a, b]\nval_data: *d\n<<: {lr: &x 0.5, wd: *x}")
    settings = resolve({"output_dir": "o"}, tmp_path / "r.yaml")
    assert (len(settings.data), settings.val_data, settings.weight_decay) == (2, settings.data, 0.5)


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"a": ', "}")])
def test_json_may_have_exactly_a_hundred_levels(start, end):
    text = start * 100 + json.dumps("[" * 200) + end * 100
    assert parse_json(text, "f") == json.loads(text)
    with pytest.raises(TooDeep, match="f is nested deeper than the limit of 100 levels"):
        parse_json(start + text + end, "f")


@pytest.mark.parametrize("command", ["inspect set", "shard folder . set --overwrite"])
def test_an_index_that_is_nested_too_deeply_is_refused(tmp_path, command):
    (write_set(tmp_path / "set", 1) / "index.json").write_text(DEEP)
    assert limit_in(refusal(tmp_path, *command.split())) == "100"


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("m/config.json", "export m o"),
        ("m/checkpoint.json", "export m o"),
        ("m/ds.json", "tune --estimate-only --device cpu --ds-config m/ds.json"),
    ],
)
def test_any_other_json_file_that_is_nested_too_deeply_is_refused(tmp_path, file, line):
    (tmp_path / "m").mkdir()
    (tmp_path / file).write_text(DEEP)
    assert limit_in(refusal(tmp_path, *line.split())) == "100"


def test_a_json_field_that_is_nested_too_deeply_is_refused(tmp_path, model):
    write_tar(tmp_path / "a.tar", {"0.png": picture(0), "0.json": DEEP.encode()})
    said = refusal(tmp_path, *embedding(model, "a.tar"))
    assert "a.tar: 0.json is nested" in said and limit_in(said) == "100"


def header(name, size, type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, type
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        (header("0.png", 100 * GB), "16 GiB"),
        (header("0.png", 2 * GB), "1 GiB"),
        (header("0.cls", 100 * GB), "16 GiB"),
        (header("0.bin", 100 * GB, tarfile.GNUTYPE_SPARSE), "16 GiB"),
        (header("name", 100 * GB, tarfile.GNUTYPE_LONGNAME), "1 MiB"),
        (header("pax", 100 * GB, tarfile.XHDTYPE), "1 MiB"),
        (header("x" * 5000 + ".png", 0), "4,096"),
    ],
    ids=["image", "large image", "label", "sparse", "long name", "pax", "name"],
)
def test_a_tar_header_is_not_believed(tmp_path, start, limit):
    with (tmp_path / "a.tar").open("wb") as file:
        file.write(start)
        file.truncate(101 * GB)  # a hole, which takes no disk and minutes to read
    assert limit_in(refusal(tmp_path, "inspect", "a.tar")) == limit


@pytest.mark.parametrize(
    ("size", "field", "limit"),
    [(100 * GB, None, "16 GiB"), (GB, None, "64 MiB"), (10_000, b"[" * 5000 + b"]" * 5000, "100")],
    ids=["member", "json", "nesting"],
)
def test_a_header_in_our_own_shards_is_not_believed_either(tmp_path, model, size, field, limit):
    shard = next(write_set(tmp_path / "set", 8).glob("*.tar"))
    with tarfile.open(shard) as tar:
        first = tar.getmember("000000000.json")
    with shard.open("r+b") as file:
        file.seek(first.offset)
        file.write(header(first.name, size) + (field or b""))
    assert limit_in(refusal(tmp_path, "inspect", "set", "--verify")) == limit
    assert limit_in(refusal(tmp_path, *embedding(model, "set"))) == limit


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        (f"{TRAIN} --cropsize 100000", "8,192"),
        (f"{TRAIN} --moco-mlp-dim 1000000000", "65,536"),
        (f"{TRAIN} --method semcl --moco-dim 1000000000", "65,536"),
        (f"{TRAIN} --method seed --distill t --queue 10000000000", "16,777,216"),
        (f"{TRAIN} --batch-size 1000000000", "4,194,304"),
        (f"{TRAIN} --grad-accum 1000000", "4,194,304"),
        (f"{TRAIN} --workers 100000", "1,024"),
        (f"{TRAIN} --epochs {10**400}", "1,000,000,000"),
        (f"{TRAIN} --iters {10**400}", "1,000,000,000,000"),
        (f"{TRAIN} --timeout {10**20}", "1,000,000,000"),
        ("tune --estimate-only --cropsize 100000", "8,192"),
        ("eval knn m --train-data d --val-data d --cropsize 100000", "8,192"),
        ("embed m --data d --output f.npz --cropsize 100000", "8,192"),
        ("export m o --cropsize 100000", "8,192"),
        ("visualize m a.png --output-dir o --cropsize 100000", "8,192"),
        ("inspect d --preview a.png --cropsize 100000", "1,024"),
        (f"{TRAIN} --ranks 100000", "1,024"),
        ("embed m --data d --output f.npz --ranks 100000", "1,024"),
        ("embed m --data d --output f.npz -j 100000", "1,024"),
        ("embed m --data d --output f.npz -b 1000000000", "4,194,304"),
        (f"eval linear m --train-data d --val-data d -e {10**400}", "1,000,000,000"),
        ("index d -j 100000", "1,024"),
        ("shard folder d o -j 100000", "1,024"),
    ],
    ids=lambda text: text.removeprefix(TRAIN)[:40],
)
def test_an_absurd_size_is_refused(tmp_path, line, limit):
    assert limit_in(refusal(tmp_path, *line.split())) == limit


def test_a_size_may_be_at_its_limit():
    sizes = {"cropsize": 8192, "moco_mlp_dim": 65_536, "batch_size": 1 << 22, "workers": 1024}
    assert resolve({"data": "d", "output_dir": "o", **sizes}).model_dump().items() >= sizes.items()


def test_a_models_own_crop_size_is_held_to_the_limit(tmp_path, model):
    assert outrigger.main(["export", str(model), str(tmp_path / "e")]) == 0
    config = json.loads((tmp_path / "e/config.json").read_text())
    config["outrigger"]["encoder"]["cropsize"] = 100_000
    (tmp_path / "e/config.json").write_text(json.dumps(config))
    assert limit_in(refusal(tmp_path, "export", "e", "again")) == "8,192"


def test_a_long_queue_of_wide_embeddings_is_refused(tmp_path):
    settings = SeedSettings(data="d", output_dir="o", distill="t", dim=2048, queue=1 << 24)
    encoder = as_encoder(TinyConvNet(), 15)
    code, said = capped(tmp_path, Seed.around, encoder, None, settings)
    assert (code, limit_in(said)) == (1, "4,294,967,296")
    assert "use 2097152 or less" in said
