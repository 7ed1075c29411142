"""`--cropwidth`, from the crop to the encoders and the tuner."""

import random

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as tv

from outrigger.data.rendering import render
from outrigger.data.view_settings import with_settings
from outrigger.data.views import draw
from outrigger.methods.registry import METHODS
from outrigger.models.encoders import build_encoder
from outrigger.models.pretrained.loading import load_model
from outrigger.training.recipes import resolve
from outrigger.training.run import _check_rectangles
from outrigger.tuning.shape_tracing import trace
from outrigger_data.errors import UserError
from support import small_runs
from support.harness import Result
from support.sample_data import png, write_images

WIDE = {"data": "unused", "output_dir": "unused", "cropsize": 16, "cropwidth": 32}
NO_EFFECTS = {f"{name}_p": 0 for name in ("jitter", "grey", "blur", "solarize", "hflip")}


def views_of(**values):
    settings = resolve(WIDE | values)
    return with_settings(METHODS[settings.method].views(settings), settings)


def boxes(view, shape):
    return [draw(view, shape, 1, random.Random(seed).random)[0].box for seed in range(500)]


@pytest.mark.parametrize("width", [8, 32])
def test_a_view_is_torchvisions_resized_crop_of_its_box(width):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)
    view = views_of(cropwidth=width, **NO_EFFECTS)[0]
    for seed, box in enumerate(boxes(view, (60, 100))[:20]):
        theirs = tv.resized_crop(torch.tensor(pixels).permute(2, 0, 1).float(), *box, [16, width])
        (ours,) = render([png(pixels)], [view], seed)
        np.testing.assert_allclose(ours, theirs.permute(1, 2, 0), atol=1.01)


@pytest.mark.parametrize(("ratio", "expected"), [(None, (1.5, 8 / 3)), ([2, 3], (2, 3))])
def test_the_crops_follow_the_views_shape_unless_their_ratio_is_given(ratio, expected):
    ratios = [b.width / b.height for b in boxes(views_of(crop_ratio=ratio)[0], (1000, 2000))]
    assert (min(ratios), max(ratios)) == pytest.approx(expected, rel=0.02)


def test_without_a_crop_area_the_largest_box_of_the_views_shape_lies_anywhere():
    view = views_of(method="semcl")[0]
    assert set(boxes(view, (22, 40))) == {(top, 0, 20, 40) for top in range(3)}
    assert set(boxes(view, (20, 42))) == {(0, left, 20, 40) for left in range(3)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rot90_p": 1}, "16 × 32 px cannot take a quarter turn"),
        ({"method": "seed", "distill": "x", "small_patches": True}, "these have 16 and 96 px"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=message):
        views_of(**values)


@pytest.mark.parametrize("arch", ["test_resnet", "test_vit", "swin_tiny"])
def test_an_encoder_sees_the_far_end_of_a_wide_view(arch):
    values = {"arch": arch, "cropsize": 32, "cropwidth": 64, "moco_mlp_dim": 8}
    method = METHODS["mocov3"].build(resolve(WIDE | values))
    _check_rectangles(method, views_of(**values))
    assert all(module.training for module in method.student.modules())
    view = torch.zeros(2, 32, 64, 3, dtype=torch.uint8)
    view[1, :, -4:] = 255
    dark, marked = method.student.eval().features(view)
    assert not torch.allclose(dark, marked)


def test_a_network_that_takes_only_squares_is_refused():
    small_runs.register_models()
    settings = resolve(WIDE | {"moco_mlp_dim": 8})
    method = METHODS["mocov3"].around(build_encoder("small_vit", 16), settings)
    with pytest.raises(UserError, match="the student cannot take views of 16 × 32 px"):
        _check_rectangles(method, views_of())


def test_the_tuner_counts_the_whole_rectangle():
    small_runs.register_models()
    settings = resolve(WIDE | {"arch": "small_resnet", "moco_mlp_dim": 8})
    workload = trace(settings, torch.float32, on_gpu=False, synced=False)
    assert workload.pixels_per_row == 2 * 16 * 32 * 3


def test_a_run_resumes_and_then_teaches_on_rectangles(ranks, tmp_path):
    write_images(tmp_path / "shards", [24])

    def train(name, method="mocov3", **values):
        own = {"data": tmp_path / "shards", "output_dir": tmp_path / name, "method": method}
        own |= {"arch": "test_vit", "cropwidth": 32, "iters": 2, "precision": "fp32"}
        ranks(1)(small_runs.train, small_runs.SMALL | small_runs.METHODS[method] | own | values)
        return Result.read(tmp_path / name)

    train("paused", stop_after=1)
    small_runs.assert_identical(train("paused", resume="auto"), train("whole"))
    taught = train("taught", "seed", distill=str(tmp_path / "whole"), cropwidth=48, workers=1)
    assert np.isfinite(taught.column("loss")).tolist() == [True, True]

    encoder = load_model(str(tmp_path / "whole")).module
    assert [encoder(torch.zeros(1, 3, 16, w)).shape for w in (16, 32)] == [(1, 64)] * 2
