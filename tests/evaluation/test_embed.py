import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import outrigger
from outrigger.cli import embed as command
from outrigger_data.errors import UserError
from support.jobs import in_fresh_process
from support.labelled_sets import COLOURS, tinted, write_model, write_set


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_model(folder)


def arguments(model, output, *data):
    paths = map(str, (model[0], "--output", output, "--data", *data))
    return [*paths, "--cropsize", "32", "--crop-pct", "1", "-b", "4", "-j", "0"]


def test_the_flags_normalisation_replaces_the_models_and_is_recorded(ranks, model, tmp_path):
    data, file = write_set(tmp_path / "set", 3), tmp_path / "x.npz"
    flags = ["--mean", "0.1", "0.2", "0.3", "--std", "0.4"]
    ranks(1)(command.run, command.parse([*arguments(model, file, data), *flags]))
    pixels = np.stack([pixels for pixels, _ in tinted(3, list(COLOURS), 0, 0)])
    normalised = torch.tensor((pixels / 255 - [0.1, 0.2, 0.3]) / 0.4).float().permute(0, 3, 1, 2)
    with np.load(file) as stored:
        torch.testing.assert_close(torch.from_numpy(stored["features"]), model[1](normalised))
        assert json.loads(stored["about"].item())["std"] == [0.4] * 3


def test_the_file_holds_timms_features_in_order_with_their_names(ranks, model, tmp_path):
    data = write_set(tmp_path / "set", 37, corrupt={17})
    for size in (1, 2):
        file = tmp_path / "new" / f"{size}.npz"
        printed = ranks(size)(command.run, command.parse(arguments(model, file, data)))[0]
        assert printed == f"wrote {file}: 36 x 96 features; corrupt samples left out: 1"
    assert sorted(file.name for file in (tmp_path / "new").iterdir()) == ["1.npz", "2.npz"]
    one, two = (dict(np.load(tmp_path / "new" / name)) for name in ("1.npz", "2.npz"))
    np.testing.assert_equal(one, two)

    kept, classes = [n for n in range(37) if n != 17], list(COLOURS)
    assert one["keys"].tolist() == [f"{n:09d}" for n in kept]
    assert one["sources"].tolist() == [f"{classes[n % 3]}/é{n}.png" for n in kept]
    assert one["classes"][one["labels"]].tolist() == [classes[n % 3] for n in kept]
    assert (one["version"], json.loads(one["about"].item())["cropsize"]) == (1, 32)
    config = model[1].pretrained_cfg
    pixels = np.stack([pixels for pixels, _ in tinted(37, classes, 0, 0)])[kept]
    normalised = torch.tensor((pixels / 255 - config["mean"]) / config["std"]).float()
    expected = model[1](normalised.permute(0, 3, 1, 2)).detach()
    torch.testing.assert_close(torch.from_numpy(one["features"]), expected)


def embed_from_python(words):
    environment, stdout = dict(os.environ), sys.stdout
    assert outrigger.main(["embed", *words]) == 0
    assert outrigger.main(["embed", *words]) == 1  # the file exists
    assert outrigger.main(["embed", *words, "--overwrite"]) == 0
    assert (dict(os.environ), sys.stdout) == (environment, stdout)
    Path("survived").touch()


def test_a_program_that_calls_the_command_lives_on_as_it_was(model, tmp_path):
    words = arguments(model, tmp_path / "f.npz", write_set(tmp_path / "set", 3))
    in_fresh_process(tmp_path, [{}], embed_from_python, words)
    assert (tmp_path / "survived").exists()
    assert (tmp_path / "output").read_text().count("3 x 96 features") == 2


def test_unlabelled_sets_are_embedded_together_under_distinct_keys(ranks, model, tmp_path):
    sets = [write_set(tmp_path / name, 1, labels=False) for name in "ab"]
    ranks(2)(command.run, command.parse(arguments(model, tmp_path / "f.npz", *sets)))
    stored = np.load(tmp_path / "f.npz")
    assert stored["keys"].tolist() == ["0/000000000", "1/000000000"]
    assert (stored["labels"].tolist(), stored["classes"].tolist()) == ([-1, -1], [])


def test_a_file_is_replaced_only_when_asked_and_only_by_a_whole_one(ranks, model, tmp_path):
    sound, rotten = write_set(tmp_path / "sound", 2), write_set(tmp_path / "bad", 1, corrupt={0})
    file = tmp_path / "f.npz"
    file.write_text("precious")
    for argv, message in (
        (arguments(model, file, sound), "exists; .* --overwrite"),
        ([*arguments(model, file, rotten), "--overwrite"], "is corrupt"),
        (arguments(model, tmp_path / "f.pt", sound), "NumPy archive"),
    ):
        with pytest.raises(UserError, match=message):
            ranks(1)(command.run, command.parse(argv))
    assert file.read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "f.npz", "sound"]
    ranks(1)(command.run, command.parse([*arguments(model, file, sound), "--overwrite"]))
    assert np.load(file)["features"].shape == (2, 96)


def test_eval_prints_only_json_and_scores_as_scikit_learn_does_on_the_files(ranks, model, tmp_path):
    train = write_set(tmp_path / "train", 61, spread=25, corrupt={4})
    val = write_set(tmp_path / "val", 41, seed=1, spread=25)
    for data in (train, val):
        ranks(1)(command.run, command.parse(arguments(model, data.with_suffix(".npz"), data)))
    bank, queries = np.load(tmp_path / "train.npz"), np.load(tmp_path / "val.npz")
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    oracle.fit(bank["features"].astype(float), bank["labels"])
    expected = 100 * oracle.score(queries["features"].astype(float), queries["labels"])
    assert 40 < expected < 95

    flags = ["--train-data", train, "--val-data", val, "--cropsize", "32", "--crop-pct", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "outrigger", "eval", "knn", model[0], *flags, "--json"],
        env={**os.environ, "DS_ACCELERATOR": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["top1"] == pytest.approx(expected)
    assert (result["train_samples"], result["val_samples"], result["corrupt"]) == (60, 41, 1)
    assert done.stderr.count("warning: sample 000000004 of") == 1
