"""Flags generated from an options model: how words are placed, and how a mistake is told."""

from pathlib import Path

import pytest

from outrigger.api.sharding import AnySource, Tiles
from outrigger.cli.flags import Command, parse_kind
from outrigger.settings.fields import setting
from outrigger.settings.pixels import PixelSettings
from outrigger_data.errors import UserError


def shard(line):
    return parse_kind("shard", AnySource, line.split(), "source", "out")


@pytest.mark.parametrize("kind", ["segmentation", "masks"])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("voc out --split val", Path("voc")),
        ("voc --split val out", Path("voc")),
        ("--split val voc out", Path("voc")),
        ("out --images a --masks b --split val", None),
        ("--images=a --split val out --masks=b", None),
        ("--images a --masks b --split val out", None),
    ],
)
def test_an_optional_source_is_told_from_out_wherever_the_flags_stand(kind, line, source):
    options = shard(f"{kind} {line}")
    assert (options.source, options.out, options.split) == (source, Path("out"), "val")


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("folder a b --val_share 10% --val-out c", "val_share", 0.1),
        ("folder a b --max-size 2GiB", "max_size", 2 << 30),
        ("folder a b --range -1000 400", "range", (-1000, 400)),
        ("folder a b --no-labels", "labels", False),
        ("folder a b --na-values", "na_values", []),
        ("folder -- --a_b c", "source", Path("--a_b")),
        ("tsv a b --labels text", "labels", "text"),
        ("masks a b --ignore", "ignore", []),
        ("masks a b --ignore 11 -1", "ignore", [11, -1]),
        ("pairs a b --dataset voc coco", "dataset", ["voc", "coco"]),
    ],
)
def test_a_value_arrives_as_it_was_meant(line, name, value):
    assert getattr(shard(line), name) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("folder a", r"^OUT is required \(the folder for the shards\)"),
        ("folder a b c", "'c' follows no flag.* outrigger shard folder SOURCE OUT"),
        ("folder a b pipe:curl -ume:secret", r"^'pipe:\.\.\.' follows no flag"),
        ("folder a b --tiles 8", r"unknown flag --tiles; did you mean --tile\?"),
        ("folder a b --compact", "unknown flag --compact"),
        ("folder a b --rgb 1 2", "--rgb: expected 3 arguments"),
        ("zip a b", "invalid choice: 'zip'"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(UserError, match=message):
        shard(line)


def test_a_new_command_is_its_groups_and_a_line_for_each_flag_of_its_own():
    class Predict(Tiles, PixelSettings):
        inputs: list[str] = setting("image files")
        top_k: int = setting("classes to list", 1, gt=0)

    command = Command("predict", Predict, "inputs")
    options = command.parse(["a", "b", "--top-k", "3", "--bands", "4", "3", "2", "--tile", "8"])
    assert (options.inputs, options.top_k, options.bands) == (["a", "b"], 3, (4, 3, 2))
    text = " ".join(command.format_help().split())
    assert "--top-k N classes to list (default: 1)" in text
    assert "multispectral images: --bands I [I ...]" in text


def test_a_plugin_may_be_named_before_the_kind():
    assert shard("--plugin a.py --plugin=b.py folder in out") == shard("folder in out")


@pytest.mark.parametrize("line", ["--bands 4 3 2 a b", "a --bands 4 3 2 b", "a b --bands 4 3 2"])
def test_a_list_of_numbers_leaves_the_paths_after_it(line):
    options = shard(f"folder {line}")
    assert (options.bands, options.source, options.out) == ((4, 3, 2), Path("a"), Path("b"))
