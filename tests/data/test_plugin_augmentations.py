"""`register_augmentation` and `--augment`."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import outrigger
from outrigger import plugin_loading
from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.plugin_augmentations import AUGMENTATIONS
from outrigger.data.rendering import render
from outrigger.data.sample_order import Order
from outrigger.data.view_settings import with_settings
from outrigger.methods.mocov3.method import MoCoV3
from outrigger.plugin import register_augmentation
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from support.paths import ROOT
from support.sample_data import png, write_images

IMAGE = png(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8))
PAGE = (ROOT / "docs/tasks/augmentations.md").read_text()


def noise(image, rng):
    return rng.integers(0, 256, image.shape, np.uint8)


def halve_in_place(image, rng):
    image //= 2
    return image


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(plugin_loading, "_known", [])
    AUGMENTATIONS.update(noise=noise, halve=halve_in_place, invert=lambda image, rng: ~image)
    yield
    AUGMENTATIONS.clear()


def settings_of(*augment, **values):
    own = {"data": "unused", "output_dir": "unused", "cropsize": 16, "augment": list(augment)}
    return resolve(own | values)


def views_of(*augment, **values):
    settings = settings_of(*augment, **values)
    return with_settings(MoCoV3.views(settings), settings)


def test_they_come_last_in_the_given_order_and_shift_no_other_draw():
    plain, changed = views_of(), views_of("halve", "Invert")
    for seed in range(30):
        expected = ~(np.array(render([IMAGE], plain, seed)) // 2)
        np.testing.assert_array_equal(render([IMAGE], changed, seed), expected)


def test_each_comes_with_its_own_probability_and_independently():
    AUGMENTATIONS.update(
        red=lambda image, rng: image | np.uint8([255, 0, 0]),
        blue=lambda image, rng: image | np.uint8([0, 0, 255]),
    )
    black = png(np.zeros((16, 16, 3), np.uint8))
    views = views_of("red=0.3", "blue=.5", "noise=0", jitter_p=0, blur=False) * 5
    seen = np.array([v[0, 0] > 0 for seed in range(200) for v in render([black], views, seed)])
    assert seen.mean(axis=0) == pytest.approx([0.3, 0, 0.5], abs=0.045)
    assert (seen[:, 0] & seen[:, 2]).mean() == pytest.approx(0.15, abs=0.032)


def test_the_generator_differs_by_sample_and_view_and_a_pair_shares_it():
    views = views_of("noise")
    samples = [[v.tobytes() for v in render([IMAGE, IMAGE], views, seed)] for seed in range(10)]
    assert all(sample[:2] == sample[2:] for sample in samples)
    assert len({view for sample in samples for view in sample}) == 20


def test_a_step_has_the_same_pixels_on_any_ranks_and_workers(tmp_path):
    write_images(tmp_path / "shards", [16])
    views = views_of("noise=0.5", vflip_p=0.5, rot90_p=1)

    def pixels(ranks, rank, workers):
        data = Dataset([tmp_path / "shards"])
        layout = BatchLayout(per_rank=8 // ranks, ranks=ranks, micro_batches=1)
        loader = Loader(data, Order(data.shard_sizes, 8, 0), views, layout, rank)
        with loader.batches(range(1, 3), workers, torch.device("cpu")) as batches:
            return torch.stack([torch.stack(batch.views, dim=1) for batch in batches])

    assert torch.equal(torch.cat([pixels(2, 0, 2), pixels(2, 1, 0)], dim=1), pixels(1, 0, 0))


def test_two_spellings_of_one_choice_are_one_run():
    first, second = ["Noise=1.0", "halve=.000010"], ["noise", "halve=0.00001"]
    assert settings_of(*first).augment == settings_of(*second).augment == second


@pytest.mark.parametrize(
    ("word", "augmentation", "message"),
    [
        ("fog", None, "--augment fog is not registered; add the --plugin .* or use noise or"),
        ("noise=2", None, "NAME=P with a probability from 0 to 1"),
        ("noise:0.5", None, "it should be NAME, or NAME=P"),
        ("wrong", lambda image, rng: None, "wrong returned None; make it return a uint8 array"),
        ("wrong", lambda image, rng: image / 255, "returned a float64 array"),
        ("wrong", lambda image, rng: image[:1], r"returned a uint8 array of shape \(1, 16, 3\)"),
    ],
)
def test_mistakes_are_named(word, augmentation, message):
    AUGMENTATIONS["wrong"] = augmentation
    with pytest.raises(UserError, match=message):
        render([IMAGE], views_of(word), 0)


@pytest.mark.parametrize(("name", "message"), [("Noise", "already"), ("a=b", "letters, digits")])
def test_a_name_must_be_new_and_plain(name, message):
    with pytest.raises(UserError, match=message):
        register_augmentation(name)(noise)


def test_the_documented_plug_in_shows_in_the_preview(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back afterwards
    shutil.copy(ROOT / "docs/examples/speckle.py", tmp_path)
    write_images(tmp_path / "shards", [4])
    (line,) = re.findall(r"^outrigger (inspect .*speckle=.*)", PAGE, re.MULTILINE)

    def drawn(line):
        assert outrigger.main([*line.split(), "-j", "0", "--cropsize", "16"]) == 0
        return Image.open("views.png").tobytes()

    plain = drawn("inspect shards --preview views.png")
    assert drawn(line) != plain
    assert drawn(line.replace("=0.5", "=0")) == plain
    assert plugin_loading.load([]) == [f"--plugin={tmp_path / 'speckle.py'}"]  # for the ranks
