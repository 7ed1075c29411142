"""Under `--json`, standard output is one JSON object, whatever libraries and plug-ins print."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support.labelled_sets import write_model, write_set
from support.paths import TESTS

CHATTY_PLUGIN = "import os\nprint('from Python')\nos.write(1, b'as from C\\n')\n"
COMMANDS = {
    "compare run": "results",
    "doctor --device cpu --timeout 100": "checks",
    "eval knn model --train-data set --val-data set -j 0 --device cpu": "top1",
    "inspect set -j 0": "samples",
    "tune --estimate-only -a test_resnet --cropsize 32 -b 8 --device cpu": "estimates",
}


def test_every_command_with_the_flag_is_tested_here():
    files = (TESTS.parent / "engine/outrigger/cli").glob("*.py")
    offering = {f.stem.partition("_")[0] for f in files if re.search(r'\("--json",', f.read_text())}
    assert offering == {line.split()[0] for line in COMMANDS}


def test_standard_output_is_one_object_in_a_clean_environment(tmp_path):
    write_set(tmp_path / "set", 6), write_model(tmp_path / "model")
    shutil.copytree(TESTS / "stored/v1/run", tmp_path / "run")
    (tmp_path / "chatty.py").write_text(CHATTY_PLUGIN)
    how = {"cwd": tmp_path, "env": {"PATH": os.defpath, "HOME": str(tmp_path)}, "text": True}
    how |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    start, end = [sys.executable, "-m", "outrigger"], ["--json", "--plugin", "chatty.py"]
    running = [subprocess.Popen([*start, *line.split(), *end], **how) for line in COMMANDS]
    for process, key in zip(running, COMMANDS.values(), strict=True):
        out, err = process.communicate(timeout=600)
        assert out.startswith("{"), out + err
        assert json.loads(out, parse_constant=pytest.fail)[key]
        assert "from Python" in err and "as from C" in err
