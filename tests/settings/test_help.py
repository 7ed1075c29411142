"""What `--help` and `--version` show."""

import re
import tomllib

import pytest

import outrigger
from outrigger.methods.catalogue import method_settings
from outrigger.settings.definitions import Settings
from outrigger.settings.fields import flag
from outrigger.settings.shipped_files import shipped_recipes
from support.paths import ROOT


def help_of(capsys, *words):
    with pytest.raises(SystemExit):
        outrigger.main(["train", *words, "--help"])
    return capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) - {
        "--plugin",
        "--ranks",
        "--config",
    }


def test_the_help_opens_with_an_example_and_ends_with_a_line_for_each_recipe(capsys):
    text = help_of(capsys)
    assert text.index("outrigger train --pretrained") < text.index("most runs need")
    assert flags_in(text) == set(map(flag, Settings.model_fields))
    for name in shipped_recipes():
        assert re.search(rf"^  {name} +\w.{{10,51}}$", text, re.MULTILINE)


@pytest.mark.parametrize("method", ["mocov3", "semcl", "seed", "dinov2", "distill"])
def test_a_methods_help_has_all_of_its_flags_and_no_others(capsys, method):
    settings = method_settings()[method]
    assert settings.defaults["method"] == method
    assert flags_in(help_of(capsys, "--method", method)) == set(map(flag, settings.model_fields))


def test_the_version_is_the_projects(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert outrigger.main(["--version"]) == 0
    assert capsys.readouterr().out == f"outrigger {version}\n"
    assert outrigger.__version__ == version
