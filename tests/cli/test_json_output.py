"""Under `--json`, standard output is one JSON object, whatever libraries and plug-ins print."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import outrigger
from outrigger.cli import main
from support.labelled_sets import write_model, write_set
from support.paths import TESTS

CHATTY_PLUGIN = "import os\nprint('from Python')\nos.write(1, b'as from C\\n')\n"
COMMANDS = {  # the lightest first, so that each is the one that imports its libraries
    "inspect set -j 0": "samples",
    "compare run": "results",
    "eval knn model --train-data set --val-data set -j 0 --device cpu": "top1",
    "doctor --device cpu --timeout 100": "checks",
    "tune --estimate-only -a test_resnet --cropsize 32 -b 8 --device cpu": "estimates",
}
ONE_AFTER_ANOTHER = """
import os, sys, outrigger
for number, line in enumerate(sys.argv[1:]):
    outrigger.main([*line.split(), "--json", "--plugin", f"chatty{number}.py"])
    for stream in (sys.stdout, sys.stderr):
        print(end="\\f", file=stream, flush=True)
"""


def test_every_command_with_the_flag_is_tested_here(capsys):
    offering = set()
    for command in main.COMMANDS:
        with pytest.raises(SystemExit):
            outrigger.main([command, *{"eval": ["knn"], "shard": ["tsv"]}.get(command, []), "-h"])
        if "  --json" in capsys.readouterr().out:
            offering.add(command)
    assert offering == {line.split()[0] for line in COMMANDS}


def test_standard_output_is_one_object_in_a_clean_environment(tmp_path):
    write_set(tmp_path / "set", 6), write_model(tmp_path / "model")
    shutil.copytree(TESTS / "stored/v1/run", tmp_path / "run")
    for number in range(len(COMMANDS)):
        (tmp_path / f"chatty{number}.py").write_text(CHATTY_PLUGIN)
    how = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": str(tmp_path)}, "text": True}
    command = [sys.executable, "-c", ONE_AFTER_ANOTHER, *COMMANDS]
    done = subprocess.run(command, capture_output=True, timeout=600, **how)
    (*outs, at_exit), (*errs, _) = done.stdout.split("\f"), done.stderr.split("\f")
    assert not at_exit and not done.returncode, done.stderr
    for out, err, key in zip(outs, errs, COMMANDS.values(), strict=True):
        assert out.startswith("{"), out + err
        assert json.loads(out, parse_constant=pytest.fail)[key]
        assert "from Python" in err and "as from C" in err
