"""An error raised through Python names arguments as Python does, and keeps the user's own text."""

import pytest

import outrigger
from outrigger.api.error_spelling import python_spelling
from outrigger.api.sharding import AnySource
from outrigger.settings.definitions import Settings

FIELDS = Settings.model_fields | AnySource.model_fields


@pytest.mark.parametrize(
    ("message", "spelt"),
    [
        ("--batch-size 100 does not divide", "batch_size=100 does not divide"),
        ("diverged at --lr 1e-05. Lower --lr.", "diverged at lr=1e-05. Lower lr."),
        ("--lr is -1, but", "lr is -1, but"),
        ("add --overwrite, or --no-sync-bn", "add overwrite=True, or sync_bn=False"),
        ("--freeze-bn was True", "freeze_bn was True"),
        ("as in --bands 4 3 2; or", "as in bands=[4, 3, 2]; or"),
        ("use --precision bf16 or fp32", "use precision='bf16' or fp32"),
        ("pass --labels text, or --no-labels", "pass labels='text', or labels=False"),
        ("(--pretrained none starts anew)", "(pretrained='none' starts anew)"),
        ("add --device cpu", "add device='cpu'"),
        ("use -a vit_small, with fewer (-j)", "use arch='vit_small', with fewer (workers)"),
        ("`--output-dir 'my run' --resume auto`", "`output_dir='my run', resume='auto'`"),
        ("pass `--ignore` or `--ignore 0 255`", "pass `ignore=[]` or `ignore=[0, 255]`"),
        ("--output-dir /runs/1 cannot be used", "output_dir /runs/1 cannot be used"),
    ],
)
def test_a_flag_becomes_a_keyword(message, spelt):
    assert python_spelling(message, FIELDS) == spelt


@pytest.mark.parametrize(
    "message",
    [
        "runs/--lr, runs/a--lr and --lr/a do not exist, nor does --lr.png",
        "the label 'a --strict b' is on line 3",
        "`outrigger inspect DATA --verify --seed 1` lists the damage",
        "enlarge /dev/shm (Docker's --shm-size), and give srun --gpu-bind=none",
    ],
)
def test_other_text_stays(message):
    assert python_spelling(message, FIELDS) == message


@pytest.mark.parametrize("name", ["a --tile 8 b", "it's `--seed 1` (--strict)", "x -j"])
def test_a_path_that_looks_like_flags_stays(tmp_path, name):
    with pytest.raises(outrigger.UserError) as refusal:
        outrigger.shard(tmp_path / name, tmp_path / "out")
    said = str(refusal.value)
    assert said.startswith(f"{tmp_path / name} is not a folder") and said.endswith("with tile")


def test_advice_on_another_function_is_spelt_as_python_too(tmp_path):
    with pytest.raises(outrigger.UserError, match=r"^best=True needs .* scored with val_data,"):
        outrigger.load(tmp_path, best=True)


def test_a_command_that_python_runs_keeps_its_flags(capsys):
    assert outrigger.main(["shard", "tsv", "a", "b", "--keep-empty"]) == 1
    assert "--keep-empty is about tiles and slices; add --tile SIZE" in capsys.readouterr().err
