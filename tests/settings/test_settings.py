"""Flags, recipes and defaults, and what a mistake in them is told."""

import re
from pathlib import Path

import pytest

from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings
from outrigger.training.recipes import read_recipe, resolve, to_yaml
from outrigger_data.errors import UserError
from support.paths import ROOT

RECIPES = sorted((ROOT / "launch" / "recipes").glob("*.yaml"))


def parse(line, *more):
    parser = Parser(prog="train")
    add_settings(parser)
    return parse_settings(parser, [*f"--data d --output-dir o {line}".split(), *map(str, more)])[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "",
            "arch=resnet50 batch_size=4096 epochs=100 optimizer=lars lr=0.6 weight_decay=1e-06 "
            "warmup_epochs=10.0 moco_t=1.0 moco_m=0.99 crop_min=0.08 sync_bn=True clip_grad=0.0",
        ),
        (
            "--method semcl",
            "arch=swin_tiny batch_size=64 iters=30000 epochs=None optimizer=adamw lr=0.00015 "
            "weight_decay=0.1 moco_t=0.2 warmup_ratio=0.125 loss_mode=paired cropsize=224",
        ),
        (
            "--method seed --distill t",
            "arch=mobilenetv3_large batch_size=256 epochs=200 optimizer=sgd momentum=0.9 lr=0.03 "
            "weight_decay=0.0001 queue=65536 temp=0.2 distill_t=0.0001 cos=True sync_bn=False",
        ),
    ],
)
def test_the_defaults_are_the_published_ones(line, expected):
    settings, expected = parse(line), dict(pair.split("=") for pair in expected.split())
    assert {name: str(getattr(settings, name)) for name in expected} == expected


def test_flags_override_the_recipe_which_overrides_the_defaults(tmp_path):
    recipe = tmp_path / "r.yaml"
    recipe.write_text("method: semcl\nlr: 1e-3\nwd: 0.5\nmoco-m-cos: yes\nepochs: 3\nblur: no\n")
    settings = parse("--lr 0.2 --no-moco-m-cos --config", recipe)
    assert (settings.lr, settings.weight_decay, settings.moco_t) == (0.2, 0.5, 0.2)
    assert (settings.moco_m_cos, settings.blur) == (False, False)
    assert (settings.epochs, settings.iters) == (3, None)
    shorter = parse("--iters 7 --config", recipe)
    assert (shorter.epochs, shorter.iters) == (None, 7)


def test_the_original_scripts_spellings_work():
    theirs = "--student_arch resnet18 --learning-rate=0.1 --wd 0 --batch_size 8 --no_student_mlp"
    ours = "-a resnet18 --lr 0.1 --weight-decay 0 -b 8 --no-student-mlp"
    start = "--method seed --distill under_score "
    assert parse(start + theirs + " --local_rank=1 --deepspeed_config zero3") == parse(
        start + ours + " --ds-config zero3"
    )
    assert parse(start + "--dataroot e --output p").data == [str(Path.cwd() / n) for n in "de"]
    assert parse(start).distill == "under_score"


def test_the_rate_scales_with_the_effective_batch():
    assert parse("--lr 0.5 -b 128 --grad-accum 8").scaled_lr == 2.0


def test_the_learning_rate_may_be_given_unscaled():
    assert parse("--lr 0.5 -b 1024 --no-scale-lr").scaled_lr == 0.5


@pytest.mark.parametrize(
    ("line", "expected", "taken"),
    [
        ("--optimizer AdamW", (1.5e-4, 0.1), ("lr", "weight_decay")),
        ("--optimizer sgd --lr 0.6", (0.6, 1e-4), ("weight_decay",)),
        ("--method semcl --optimizer lars --wd 0", (0.6, 0), ("lr",)),
        ("--optimizer lars", (0.6, 1e-6), ()),
    ],
)
def test_the_defaults_follow_the_optimizer(line, expected, taken):
    settings = parse(line)
    assert (settings.lr, settings.weight_decay) == expected
    assert settings.defaults_from_optimizer == taken


@pytest.mark.parametrize("flag", ["--layers", "--amp", "--log-dir", "--drop-last"])
def test_a_flag_that_is_like_none_of_ours_gets_no_suggestion(flag):
    with pytest.raises(UserError, match=f"^unknown flag {flag}; see `train --help`$"):
        parse(flag)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epoch 3", "unknown flag --epoch; did you mean --epochs?"),
        ("--queue 100", "--queue belongs to seed, not mocov3"),
        ("--moco-m 1.5", "--moco-m is '1.5', but it should be less than or equal to 1"),
        ("--lr nan", "--lr is 'nan', but it should be a finite number"),
        ("-b many", "--batch-size is 'many', but it should be a valid integer"),
        ("--optimizer adam", "should be 'lars', 'adamw' or 'sgd'"),
        ("--epochs 1 --iters 5", "either --epochs or --iters"),
        ("--method dino", "--method dino is not one of mocov3, semcl, seed"),
        ("--method seed", "--distill is required"),
        ("--method seed --distill t --queue 100", "use 256 or more"),
        ("--moco-m-cos True", "'True' follows no flag that takes a value"),
        ("--time-limit 2:30", "it should be seconds, or a time such as 90m"),
        ("--eval-every 5", "--eval-every needs --val-data"),
        ("--config absent.yaml", "--config absent.yaml cannot be read"),
    ],
)
def test_a_mistaken_flag_is_named_with_what_to_do(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epohcs: 3", "unknown key 'epohcs'; did you mean epochs?"),
        ("lr: 1\nlr: 2", 'line 2, is not valid YAML in UTF-8: found duplicate key "lr"'),
        ("wd: 1\nweight_decay: 2", "sets weight_decay twice"),
        ("lr: 0,5", "r.yaml is '0,5', but it should be a valid number"),
        ("temp: 0.1", "r.yaml belongs to seed, not mocov3"),
        ("version: 2", "has version 2, and this release reads recipes of version 1"),
        ("arch=resnet18", "is not a recipe"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        parse("--config", tmp_path / "r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.yaml").write_text("# é\narch: resnet18\n\nlr: 3\n", encoding, newline="\r\n")
    assert read_recipe(tmp_path / "r.yaml") == {"arch": "resnet18", "lr": 3}


@pytest.mark.parametrize("line", ["", "--method semcl", "--method seed --distill no --schedule 3"])
def test_the_saved_config_repeats_the_run_from_its_start(tmp_path, line):
    odd = tmp_path / "a: b #é, 'x'"
    (tmp_path / "c.yaml").write_text(to_yaml(parse(f"{line} --stop-after 3 --data", odd)), "utf-8")
    assert resolve({}, tmp_path / "c.yaml") == parse(f"{line} --data", odd)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_shipped_recipe_is_valid_and_named_for_its_method(recipe):
    teacher = "--distill t" if recipe.stem.startswith("seed") else ""
    assert parse(f"{teacher} --config", recipe).method == recipe.stem.split("_")[0]


def test_a_folder_does_not_shadow_a_keyword(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("zero2", "auto", "timm", "mine"):
        (tmp_path / name).mkdir()
    settings = parse("--ds-config zero2 --resume auto --pretrained")
    assert (settings.ds_config, settings.resume, settings.pretrained) == ("zero2", "auto", "timm")
    assert parse("--pretrained mine").pretrained == str(tmp_path / "mine")


def test_credentials_in_a_url_are_not_saved():
    settings = parse("--pretrained https://me:secret@localhost/w.pth?token=secret")
    assert "secret" in settings.pretrained
    assert "pretrained: https://localhost/w.pth\n" in to_yaml(settings)


@pytest.mark.parametrize("text", ["5400", "5400s", "90m", "1.5H", "0.0625d", "1:30:00"])
def test_a_time_limit_is_read_in_any_unit(text):
    assert parse(f"--time-limit {text}").time_limit == 5400
