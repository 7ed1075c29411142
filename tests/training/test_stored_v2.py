"""Version 2 of the index and of exports, and the runs that the same release paused.

tests/stored/v2 was written by commit 3b8853f, from generated images. Its runs were paused after
three of six steps on two ranks. `expected.json` and `unbroken/` hold what that commit computed.
Never rewrite these files.
"""

import json
import runpy
import shutil
import tarfile
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import outrigger
from outrigger.data.dataset import Dataset
from outrigger.data.rgb_pictures import rgb_picture
from support.harness import Result, change, relative_error
from support.paths import TESTS
from support.small_runs import train_unchanged

STORED = TESTS / "stored/v2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
PIXELS = torch.linspace(-2, 2, 768).view(1, 3, 16, 16)

# Each `config.yaml` names its inputs by absolute paths, so a moved run is told where they are.
INPUTS = {
    "dinov2": {"data": "scenes", "val_data": "scenes"},
    "distill": {"data": "masks", "val_data": "masks", "distill": "exports/timm"},
    "semcl": {"data": "pairs", "pretrained": "exports/timm"},
}


@cache
def register_models():
    """Not as a `--plugin`, which every later command of this process would then be given."""
    runpy.run_path(str(STORED / "models.py"), run_name="stored_models")


def continue_run(run):
    register_models()
    inputs = {name: str(run.parent / path) for name, path in INPUTS[run.name].items()}
    train_unchanged(inputs | {"output_dir": run, "resume": "auto"}, run / "config.yaml")


@pytest.mark.parametrize("name", INPUTS)
def test_a_paused_run_ends_as_its_release_ended_it(ranks, tmp_path, name):
    run = shutil.copytree(STORED, tmp_path / "stored") / name
    ranks(2)(continue_run, run)
    result, unbroken = Result.read(run), EXPECTED["unbroken"][name]
    assert result.column("keys") == unbroken["keys"]
    # Another CPU may round a few of the views' pixels the other way.
    assert result.column("loss") == pytest.approx(unbroken["losses"], rel=0.01)
    assert outrigger.Run(run).scores == [pytest.approx(s, rel=0.01) for s in unbroken["scores"]]
    if best := unbroken["best"]:  # it dates from before the pause, and no later step beats it
        assert json.loads((run / "best.json").read_text()) == best
        assert (run / f"checkpoints/step-{best['step']}").is_dir()

    ours, theirs = result.tensors(), load_file(STORED / f"unbroken/{name}.safetensors")
    paused = Result.read(STORED / name).tensors()
    assert ours.keys() == paused.keys()
    for part in {key.partition(".")[0] for key in theirs}:
        keys = [key for key in theirs if key.startswith(part) and "num_batches" not in key]
        assert relative_error(change(ours, paused, keys), change(theirs, paused, keys)) < 0.01


@pytest.mark.parametrize("name", EXPECTED["inspect"])
def test_shards_with_masks_or_scaled_bands_verify_and_hold_what_they_did(name, capsys):
    assert outrigger.main(["inspect", str(STORED / name), "--verify", "--json", "-j", "0"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= EXPECTED["inspect"][name].items()


@pytest.mark.parametrize("source", EXPECTED["features"])
def test_a_run_or_an_export_gives_the_same_features(source):
    register_models()
    features = outrigger.load(STORED / source)(PIXELS)[0]
    assert features.tolist() == pytest.approx(EXPECTED["features"][source], abs=1e-5)


def test_the_best_checkpoint_is_found_behind_a_later_one():
    register_models()
    features = outrigger.load(STORED / "dinov2", best=True)(PIXELS)[0]
    assert features.tolist() == pytest.approx(EXPECTED["best_features"], abs=1e-5)


def test_stored_masks_give_an_export_the_same_score():
    register_models()
    model, masks = STORED / "exports/transformers", STORED / "masks"
    scores = outrigger.evaluate(model, masks, masks, kind="dense", workers=0)
    assert scores["miou"] == pytest.approx(EXPECTED["miou"], rel=0.01)


def pixels_of(source, shards):
    with tarfile.open(shards / "shard-000000.tar") as tar:
        notes = [name for name in tar.getnames() if name.endswith(".json")]
        (note,) = [name for name in notes if json.load(tar.extractfile(name))["source"] == source]
        return np.array(Image.open(tar.extractfile(note.replace(".json", ".png"))))


@pytest.mark.parametrize(
    "source", ["scenes", "exports/timm", "exports/transformers", "exports/onnx"]
)
def test_a_stored_scaling_makes_the_same_pixels_of_a_16_bit_scene(tmp_path, source):
    (tmp_path / "images/a").mkdir(parents=True)
    shutil.copy(STORED / "scene.tif", tmp_path / "images/a/0.tif")
    shards = outrigger.shard(tmp_path / "images", tmp_path / "out", range_from=STORED / source)
    format = (data := Dataset([shards.path])).sets[0].pixels
    (levels,) = data.read_as(format).read(0).images
    expected = pixels_of("a/0.tif", STORED / "scenes")
    np.testing.assert_array_equal(rgb_picture(levels, format), expected)
