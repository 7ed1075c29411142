"""A supervised classifier is a plug-in, with all that the trainer gives any method."""

import sys

import pytest
import torch

from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from support.harness import Result
from support.labelled_sets import write_set
from support.paths import ROOT
from support.segmented_sets import write_scenes
from support.small_runs import SMALL, assert_close, assert_identical, train

EXAMPLE = ROOT / "docs/examples/classifier.py"
VALUES = SMALL | {"method": "classifier", "warmup_epochs": 0, "precision": "fp32", "lr": 2}


def with_the_example(function, *arguments):
    """Leave the ranks as they were, since other files' tests must not find its method."""
    from outrigger import plugin_loading
    from outrigger.methods.registry import METHODS

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugin_loading, "_known", [])
        patch.setattr(sys, "path", [*sys.path])
        plugin_loading.load(["--plugin", str(EXAMPLE)])
        try:
            return function(*arguments)
        finally:
            del METHODS["classifier"], sys.modules["classifier"]


def test_it_is_short_learns_and_is_the_same_on_other_ranks_and_across_a_resume(ranks, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) <= 80
    data = [
        write_set(tmp_path / "a", 30, ("red", "green"), corrupt={3}),
        write_set(tmp_path / "b", 30, ("blue", "green", "red"), seed=1),
    ]

    def run(name, size, **values):
        values = VALUES | {"data": data, "iters": 10, "output_dir": tmp_path / name} | values
        ranks(size)(with_the_example, train, values)
        return Result.read(tmp_path / name)

    one, two = run("one", 1), run("two", 2, ds_config="zero3")
    run("resumed", 2, ds_config="zero3", stop_after=4)
    assert_identical(run("resumed", 2, ds_config="zero3", resume="auto"), two)
    assert_close(two, one)
    assert sum(one.column("accuracy")[-3:]) / 3 > 0.9
    assert set(one.column("spread")) == {None}
    assert one.checkpoint.manifest["identity"]["classes"] == ["red", "green", "blue"]


@pytest.mark.parametrize("write", [lambda *a: write_set(*a, labels=False), write_scenes])
def test_data_without_labels_is_refused(ranks, tmp_path, write):
    values = VALUES | {"data": write(tmp_path / "data", 12), "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match=r"learns from labels, and .*data has none"):
        ranks(1)(with_the_example, train, values)


def traced(data):
    from outrigger.tuning.shape_tracing import trace

    values = VALUES | {"arch": "test_resnet", "cropsize": 32, "data": data, "output_dir": "x"}
    load = trace(resolve(values), torch.float32, False, False)
    return load.trained[-1], load.keys_per_row, load.pixels_per_row


def test_the_tuner_takes_the_classes_from_the_data(ranks, tmp_path):
    data = write_set(tmp_path / "data", 12)
    assert ranks(1)(with_the_example, traced, data) == [(3, 0, 3 * 32 * 32 + 8)]
    with pytest.raises(UserError, match="needs the classes of --data"):
        ranks(1)(with_the_example, traced, tmp_path / "absent")
