"""Augmentations as flags and recipe keys, from the command line to the pixels."""

import io
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

import outrigger
from outrigger.cli.parser import Parser
from outrigger.cli.train_flags import add_settings, parse_settings
from outrigger.data.dataset import Dataset
from outrigger.data.preview import write_preview
from outrigger.data.rendering import render
from outrigger.data.view_settings import with_settings
from outrigger.data.views import View, draw
from outrigger.methods.registry import METHODS, default_views
from outrigger.training.recipes import resolve, to_yaml
from outrigger_data.errors import UserError
from support import small_runs
from support.harness import Result
from support.sample_data import png, write_images

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
IMAGE = png(PIXELS)
WHOLE = View(16, None, hflip_p=0)
SEED = "--method seed --distill teacher"


def settings_of(flags):
    argv = f"--data unused --output-dir unused --cropsize 16 {flags}".split()
    add_settings(parser := Parser(), argv)
    return parse_settings(parser, argv)[0]


def views_of(flags, views=None):
    settings = settings_of(flags)
    return with_settings(views or METHODS[settings.method].views(settings), settings)


def rendered(flags, seed=0):
    return render([IMAGE], views_of(flags, [WHOLE]), seed)[0]


@pytest.mark.parametrize("flags", ["", "--method semcl", f"{SEED} --small-patches"])
def test_without_flags_a_method_keeps_its_own_views(flags):
    settings = settings_of(flags)
    assert views_of(flags) == METHODS[settings.method].views(settings)


@pytest.mark.parametrize(
    ("flags", "field", "values"),
    [
        ("--vflip-p 0.5", "vflip_p", [0.5, 0.5]),
        ("--jitter-p 0", "jitter_p", [0, 0]),
        ("--solarize-p 0.5", "solarize_p", [0, 0.5]),
        (f"{SEED} --solarize-p 0.5", "solarize_p", [0.5]),
        ("--method semcl --grey-p 0.5", "grey_p", [0, 0.5, 0.5]),
        ("--method semcl --blur-p 0.3 0 1", "blur_p", [0.3, 0, 1]),
        ("--jitter 0.1 0.2 0 0", "jitter", [(0.1, 0.2, 0, 0)] * 2),
        ("--blur-sigma 1 3", "blur_sigma", [(1, 3)] * 2),
        ("--crop-ratio 1 2", "crop_ratio", [(1, 2)] * 2),
        (f"{SEED} --small-patches --crop-max 0.5", "crop_area", [(0.2, 0.5)] + [(0.05, 0.14)] * 6),
    ],
)
def test_a_flag_changes_its_own_field_of_the_right_views(flags, field, values):
    settings = settings_of(flags)
    own = METHODS[settings.method].views(settings)
    expected = [replace(view, **{field: value}) for view, value in zip(own, values, strict=True)]
    assert list(views_of(flags)) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", PIXELS),
        ("--hflip-p 1", PIXELS[:, ::-1]),
        ("--vflip-p 1", PIXELS[::-1]),
        *(
            (
                f"--solarize-p 1 --solarize-threshold {threshold}",
                ImageOps.solarize(Image.fromarray(PIXELS), threshold),
            )
            for threshold in (0, 50, 128, 255)
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_certain_augmentation_gives_exactly_these_pixels(flags, expected):
    for seed in range(8):
        np.testing.assert_array_equal(rendered(flags, seed), expected)


def orientations(image):
    return [np.rot90(side, turns).tobytes() for side in (image, image[::-1]) for turns in range(4)]


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("--rot90-p 1 --hflip-p 0.5", [1 / 8] * 8),
        ("--rot90-p 0.4", [0.7, 0.1, 0.1, 0.1, 0, 0, 0, 0]),
        ("--vflip-p 0.3", [0.7, 0, 0, 0, 0.3, 0, 0, 0]),
    ],
)
def test_orientations_come_with_their_probabilities(flags, shares):
    views, draws = views_of(flags, [WHOLE] * 10), 2000
    counts = Counter(v.tobytes() for seed in range(200) for v in render([IMAGE], views, seed))
    for image, p in zip(orientations(PIXELS), shares, strict=True):
        assert counts[image] / draws == pytest.approx(p, abs=4 * (p * (1 - p) / draws) ** 0.5)


def test_flips_and_turns_shift_no_other_draw_and_a_pair_shares_them():
    plain, turned = views_of("--method semcl"), views_of("--method semcl --vflip-p .5 --rot90-p 1")
    seen = set()
    for seed in range(30):
        before, after = (render([IMAGE, IMAGE], views, seed) for views in (plain, turned))
        ways = [orientations(a).index(b.tobytes()) for a, b in zip(before, after, strict=True)]
        assert ways[:3] == ways[3:]
        seen.update(ways)
    assert len(seen) == 8


def test_ratios_and_sigmas_fill_their_ranges():
    (view, _) = views_of("--crop-ratio 1.5 3 --crop-max 0.2 --blur-sigma 3 5")
    drawn = [draw(view, (2000, 2000), 1, random.Random(seed).random)[0] for seed in range(1000)]
    ratios, sigmas = [d.box.width / d.box.height for d in drawn], [d.sigma for d in drawn]
    assert np.quantile(ratios, [0, 0.5, 1]) == pytest.approx([1.5, 4.5**0.5, 3], rel=0.04)
    assert (min(sigmas), max(sigmas)) == pytest.approx((3, 5), abs=0.02)


@pytest.mark.parametrize(
    ("ratio", "shape", "box"),
    [((2, 4), (100, 100), (25, 0, 50, 100)), ((0.25, 0.5), (100, 100), (0, 25, 100, 50)),
     ((50, 50), (3, 1), (1, 0, 1, 1))],
)  # fmt: skip
def test_a_crop_that_cannot_fit_becomes_the_largest_central_one_of_its_ratio(ratio, shape, box):
    view = View(16, (1, 1), crop_ratio=ratio)
    assert draw(view, shape, 1, random.Random(0).random)[0].box == box


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vflip-p 2", "--vflip-p is '2', but it should be less than or equal to 1"),
        ("--blur-p 1 0 0", "--blur-p has 3 values; give one, or one for each view"),
        ("--jitter 0.4", "--jitter is .* four numbers"),
        ("--jitter 0 0 0 0.6", "hue from 0 to 0.5"),
        ("--blur-sigma 2 1", "the lower one first"),
        ("--crop-max 0.05", "below the smallest crop, 0.08"),
        ("--no-blur --blur-p 0.5", "--no-blur contradicts --blur-p"),
        (f"{SEED} --solarize-threshold 0", "no view uses; add --solarize-p"),
        ("--method semcl --jitter-p 1 1 1", "no jitter strengths; add --jitter"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        views_of(flags)


def test_a_crop_setting_is_refused_where_nothing_is_cropped_at_random():
    with pytest.raises(UserError, match="leave --crop-ratio out"):
        views_of("--crop-ratio 1 1", [WHOLE])


def test_the_preview_draws_what_flags_and_a_saved_recipe_say(tmp_path):
    write_images(data := tmp_path / "shards", [4])
    recipe, sheet = tmp_path / "config.yaml", tmp_path / "sheet.png"
    recipe.write_text(to_yaml(settings := settings_of(f"{SEED} --rot90-p 1 --blur-sigma 1 2")))
    assert resolve({}, recipe).mathematics() == settings.mathematics()

    def drawn(flags):
        assert outrigger.main(f"inspect {data} -j 0 --preview {sheet} {flags}".split()) == 0
        return Image.open(io.BytesIO(sheet.read_bytes())).tobytes()

    def expected(views):
        write_preview(Dataset([data]), sheet, views, samples=8, seed=0)
        return Image.open(io.BytesIO(sheet.read_bytes())).tobytes()

    flags = "--vflip-p 1 0 --no-blur --crop-min 0.5"
    assert drawn(f"--cropsize 16 {flags}") == expected(views_of(flags))
    assert drawn("--cropsize 16") == expected(default_views("mocov3", 16))
    both = views_of(f"{SEED} --rot90-p 1 --blur-sigma 1 2 --grey-p 1")
    assert drawn(f"--config {recipe} --grey-p 1") == expected(both)


def test_a_run_trains_on_the_changed_views_with_any_workers_and_must_keep_them(ranks, tmp_path):
    write_images(tmp_path / "shards", [24])
    common = small_runs.SMALL | small_runs.METHODS["mocov3"] | {"data": tmp_path / "shards"}

    def losses(name, **values):
        values |= {"output_dir": tmp_path / name, "iters": 2, "precision": "fp32"}
        ranks(1)(small_runs.train, common | values)
        return Result.read(tmp_path / name).column("loss")

    turned = losses("turned", rot90_p=1)
    assert losses("workers", rot90_p=1, workers=2) == turned
    assert losses("plain")[0] != turned[0]
    with pytest.raises(UserError, match=r"--rot90-p was \[1.0\] and is now None"):
        losses("turned", resume="auto")
