"""The name under which a search keeps its trials."""

from types import SimpleNamespace

import pytest

from outrigger.training.recipes import resolve
from outrigger.tuning import search_folder
from outrigger.tuning.hardware import Hardware

RELEASED = {"mocov3": "3fec0b69", "semcl": "26b08536", "seed": "b934630c"}  # by commit 4b6be67


def mark(**values):
    plan = SimpleNamespace(
        settings=resolve({"data": "/shards", "output_dir": "/run"} | values),
        model=SimpleNamespace(base={}),
        hardware=Hardware(2, False, {"a": 1, "b": 1}),
    )
    return search_folder._identity(plan, generated=False)


@pytest.mark.parametrize("method", RELEASED)
def test_a_new_setting_renames_a_released_search_only_when_it_is_used(monkeypatch, method):
    monkeypatch.setattr(search_folder, "version", lambda package: "1")
    values = {"method": method} | ({"distill": "/teacher"} if method == "seed" else {})
    assert mark(**values) == RELEASED[method]
    assert mark(**values, freeze_blocks=1) != RELEASED[method]


def test_a_changed_plug_in_or_gpu_starts_a_new_search(tmp_path, monkeypatch):
    plugin, marks = tmp_path / "plugin.py", set()
    monkeypatch.setattr(search_folder.plugin_loading, "load", lambda _: [f"--plugin={plugin}"])
    for code, gpu in (("a = 1", "T4"), ("a = 1", "T4"), ("a = 2", "T4"), ("a = 2", "H100")):
        plugin.write_text(code)
        monkeypatch.setattr(Hardware, "gpu_names", lambda _, gpu=gpu: [gpu])
        marks.add(mark())
    assert len(marks) == 3
