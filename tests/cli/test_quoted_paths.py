"""A command that a message suggests can be pasted into a shell."""

import re
import shlex

import pytest

import outrigger
from outrigger.training import run_folder
from outrigger_data.errors import UserError
from support.foreign_tars import write_tars


@pytest.fixture
def folder(tmp_path):
    write_tars(tmp_path / "Ann's $run/tars", shards=1)
    return tmp_path / "Ann's $run"


def suggested(action, *arguments):
    with pytest.raises(UserError) as refusal:
        action(*arguments)
    return shlex.split(re.findall("`(.*)`", str(refusal.value))[0])


def test_the_run_folders_hints_quote_their_paths(folder):
    (folder / "metrics.jsonl").touch()
    moved = suggested(run_folder.check_not_moved, folder / "config.yaml", folder / "other")
    assert moved == ["--output-dir", str(folder), "--resume", "auto"]
    file = str(folder / "metrics.jsonl")
    assert suggested(run_folder.named_checkpoint, file) == ["--pretrained", file]


def test_the_hints_of_index_quote_their_paths(folder, capsys):
    assert outrigger.main(["index", str(folder / "tars"), "--cache-dir", str(folder / "c")]) == 0
    assert shlex.split(capsys.readouterr().out.partition("--data")[2]) == [str(folder / "tars")]
    assert outrigger.main(["index", str(folder)]) == 1
    words = shlex.split(capsys.readouterr().err.partition("such as")[2])
    assert (words[0], words[-1]) == (f"{folder}/tars,", f"{folder}/**/*.tar*")
