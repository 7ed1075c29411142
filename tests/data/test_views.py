"""What chance decides, and that `render` carries it out."""

import io
import math
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from outrigger.data.rendering import render
from outrigger.data.views import View, draw
from outrigger_data.images.decoding import UnreadableImage, decode

PLAIN = View(32, (0.08, 1))
BUSY = View(32, (0.08, 1), (0.4, 0.3, 0.2, 0.1), 0.8, grey_p=0.2, blur_p=0.6, solarize_p=0.3)
MOCO_V1 = View(32, (0.2, 1), (0.4, 0.4, 0.4, 0.4), 1, grey_p=0.5, grey_first=True)
SQUARE = View(24, None)
DRAWS = 4000


def encode(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def picture(height=60, width=80, cells=12):
    coarse = np.random.default_rng(0).integers(0, 256, (cells, cells, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def draws(view, shape=(375, 500), images=1):
    """Consecutive seeds, since those are the likeliest to show a pattern."""
    return [draw(view, shape, images, random.Random(seed).random) for seed in range(DRAWS)]


def assert_same_distribution(ours, theirs):
    """The Kolmogorov–Smirnov test, at a level of 0.001."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    points = np.concatenate([ours, theirs])
    shares = [np.searchsorted(values, points, "right") / len(values) for values in (ours, theirs)]
    assert np.abs(shares[0] - shares[1]).max() < 1.95 * math.sqrt(1 / len(ours) + 1 / len(theirs))


def assert_uniform(values, low, high):
    assert low <= min(values) < low + (high - low) / 100
    assert high - (high - low) / 100 < max(values) <= high
    assert_same_distribution(values, np.linspace(low, high, 50_000))


def assert_share(events, p):
    assert np.mean(events) == pytest.approx(p, abs=4 * math.sqrt(p * (1 - p) / len(events)))


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        ((375, 500), (0.08, 1)),
        ((500, 333), (0.05, 0.14)),
        ((32, 32), (0.2, 1)),
        ((100, 500), (0.2, 1)),  # half of these end in the fallback
    ],
)
def test_crops_are_distributed_as_torchvisions(shape, area):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = [RandomResizedCrop.get_params(image, area, (3 / 4, 4 / 3)) for _ in range(1500)]
    ours = [drawn.box for (drawn,) in draws(View(32, area), shape)]

    def features(boxes):
        top, left, height, width = np.array(boxes).T
        return top, left, top + height, left + width, height * width, width / height

    for our_values, their_values in zip(features(ours), features(theirs), strict=True):
        assert_same_distribution(our_values, their_values)


@pytest.mark.parametrize("shape", [(20, 1000), (1001, 31), (1, 500), (1, 1)])
def test_where_no_crop_fits_the_central_one_is_torchvisions(shape):
    theirs = RandomResizedCrop.get_params(torch.empty(3, *shape), (0.5, 1), (3 / 4, 4 / 3))
    assert draw(View(32, (0.5, 1)), shape, 1, random.Random(0).random)[0].box == theirs


def test_without_a_crop_area_the_largest_square_lies_anywhere():
    assert {drawn.box for (drawn,) in draws(SQUARE, (30, 34))} == {(0, x, 30, 30) for x in range(5)}
    assert_uniform([drawn.box.top for (drawn,) in draws(SQUARE, (900, 300))], 0, 600)


def test_effects_come_with_their_probabilities_and_independently():
    events = np.array(
        [(bool(d.jitter), d.grey, d.sigma > 0, d.solarize, d.flip) for (d,) in draws(BUSY)]
    )
    for happened, p in zip(events.T, (0.8, 0.2, 0.6, 0.3, 0.5), strict=True):
        assert_share(happened, p)
    assert np.abs(np.corrcoef(events.T) - np.eye(5)).max() < 4 / math.sqrt(DRAWS)


def test_amounts_are_uniform_over_their_ranges_and_every_order_is_as_likely():
    all_drawn = [drawn for (drawn,) in draws(replace(BUSY, jitter_p=1, blur_p=1))]
    ranges = {
        "brightness": (0.6, 1.4),
        "contrast": (0.7, 1.3),
        "saturation": (0.8, 1.2),
        "hue": (-0.1, 0.1),
    }
    for name, (low, high) in ranges.items():
        assert_uniform([dict(drawn.jitter)[name] for drawn in all_drawn], low, high)
    assert_uniform([drawn.sigma for drawn in all_drawn], 0.1, 2)
    orders = Counter(tuple(name for name, _ in drawn.jitter) for drawn in all_drawn)
    assert len(orders) == 24
    assert all(abs(count - DRAWS / 24) < 4 * math.sqrt(DRAWS / 24) for count in orders.values())


def test_a_strength_above_one_gives_no_negative_factor():
    view = View(32, None, (1.5, 0, 0, 0), jitter_p=1)
    assert_uniform([factor for (d,) in draws(view) for _, factor in d.jitter], 0, 2.5)


def test_a_pair_shares_its_decisions_and_not_its_amounts():
    pairs = draws(BUSY, images=2)
    for a, b in pairs:
        assert (a.box, a.grey, a.solarize, a.flip) == (b.box, b.grey, b.solarize, b.flip)
        assert (bool(a.jitter), bool(a.sigma)) == (bool(b.jitter), bool(b.sigma))
        assert a.sigma != b.sigma or not a.sigma
        assert set(a.jitter).isdisjoint(b.jitter)
    same_order = [list(dict(a.jitter)) == list(dict(b.jitter)) for a, b in pairs if a.jitter]
    assert_share(same_order, 1 / 24)


def by_torchvision(pixels, view, drawn):
    """The view as `(size, size, 3)` floats from 0 to 255."""
    image = torch.tensor(pixels).permute(2, 0, 1) / 255
    image = tv.resized_crop(image, *drawn.box, [view.size] * 2, antialias=True)
    if drawn.grey and view.grey_first:
        image = tv.rgb_to_grayscale(image, 3)
    for name, amount in drawn.jitter:
        image = getattr(tv, f"adjust_{name}")(image, amount)
    if drawn.grey and not view.grey_first:
        image = tv.rgb_to_grayscale(image, 3)
    if drawn.sigma:
        image = tv.gaussian_blur(image, [17, 17], [drawn.sigma] * 2)
    if drawn.solarize:
        image = tv.solarize(image.clamp(0, 1), 0.5)
    if drawn.flip:
        image = tv.horizontal_flip(image)
    return image.permute(1, 2, 0).numpy() * 255


def errors(encoded, views, seed):
    """For each rendered array, its difference from torchvision's with the same draws."""
    images = [decode(data) for data in encoded]
    chance = random.Random(seed).random
    plan = [(view, draw(view, images[0].shape[:2], len(images), chance)) for view in views]
    theirs = [
        by_torchvision(pixels, view, drawn[index])
        for index, pixels in enumerate(images)
        for view, drawn in plan
    ]
    return [a - b for a, b in zip(render(encoded, views, seed), theirs, strict=True)]


def assert_only_rounding(found):
    # Up to eight roundings of 0.25 each on average, which the jitter can magnify.
    assert max(np.abs(error).mean() for error in found) < 0.8
    assert np.mean([(np.abs(error) > 3).mean() for error in found]) < 0.001
    assert abs(np.mean([error.mean() for error in found])) < 0.05


def test_the_views_of_a_pair_are_torchvisions_for_the_same_draws():
    pair = [encode(picture(), "JPEG"), encode(255 - picture())]
    views = [SQUARE, BUSY, MOCO_V1]
    assert_only_rounding([error for seed in range(25) for error in errors(pair, views, seed)])


def test_views_of_real_photos_are_torchvisions_for_the_same_draws(shared_data):
    views = [replace(view, size=224) for view in (BUSY, MOCO_V1)]
    paths = sorted((shared_data / "photos").iterdir())[::16]
    found = [errors([path.read_bytes()], views, seed) for seed, path in enumerate(paths)]
    assert_only_rounding([error for sample in found for error in sample])


@pytest.mark.parametrize("size", [12, 32, 64])
def test_a_large_jpeg_decoded_at_reduced_size_gives_nearly_the_same_view(size):
    data = encode(picture(603, 701, cells=60), "JPEG", quality=95, subsampling=0)
    found = np.stack([errors([data], [View(size, (0.5, 1))], seed) for seed in range(4)])
    assert np.abs(found).mean() < 1
    assert abs(found.mean()) < 0.1


def test_reduced_decoding_keeps_the_antialiasing():
    y, x = np.indices((512, 512)) - 256
    rings = (127.5 + 127.5 * np.cos(np.pi * (x**2 + y**2) / 512)).astype(np.uint8)
    data = encode(rings, "JPEG", quality=100)
    for size in (20, 42, 64, 85):
        (error,) = errors([data], [View(size, None)], 0)
        assert np.abs(error).mean() < 1  # without antialiasing it is over 40


def test_a_small_view_does_not_cost_a_large_one_its_resolution():
    data = encode(picture(400, 400, cells=200), "JPEG")
    _, large = errors([data], [View(16, None), View(200, None)], 0)
    assert np.abs(large).max() <= 1.03


def test_a_seed_fixes_the_pixels():
    data = [encode(picture(), "JPEG")]
    first, second = render(data, [BUSY, BUSY], 2**64 - 1)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, render(data, [BUSY], 2**32 - 1)[0])
    random.seed(1)
    state = random.getstate()
    np.testing.assert_array_equal(render(data, [BUSY, BUSY], 2**64 - 1), [first, second])
    assert random.getstate() == state


def test_a_seed_keeps_its_draws_from_release_to_release():
    (drawn,) = draw(BUSY, (375, 500), 1, random.Random(7).random)
    assert drawn.box == (53, 18, 294, 241)
    assert [name for name, _ in drawn.jitter] == ["contrast", "saturation", "hue", "brightness"]
    amounts = [amount for _, amount in drawn.jitter]
    assert [*amounts, drawn.sigma] == pytest.approx([0.7419, 0.8363, -0.0151, 0.9469, 1.9006], 1e-3)
    assert (drawn.grey, drawn.solarize, drawn.flip) == (False, False, True)


def test_a_prepared_worker_renders_the_same_pixels_without_importing_torch():
    script = (
        "import sys, cv2; from outrigger.data.rendering import *; prepare_worker();"
        f"(pixels,) = render([sys.stdin.buffer.read()], [{replace(BUSY, size=400)}], 7);"
        "assert cv2.getNumThreads() == 1 and 'torch' not in sys.modules;"
        "sys.stdout.buffer.write(pixels)"
    )
    data = encode(picture(), "JPEG")
    theirs = subprocess.check_output([sys.executable, "-c", script], input=data)
    assert theirs == render([data], [replace(BUSY, size=400)], 7)[0].tobytes()


def test_pixels_are_written_into_the_given_rows_and_nowhere_else():
    pair = [encode(picture()), encode(255 - picture())]
    batch = np.zeros((3, 4, 32, 32, 3), np.uint8)
    rows = list(batch[1])
    result = render(pair, [BUSY, PLAIN], 3, out=rows)
    assert all(a is b for a, b in zip(result, rows, strict=True))
    np.testing.assert_array_equal(batch[1], render(pair, [BUSY, PLAIN], 3))
    assert not batch[[0, 2]].any()


def test_an_anchor_and_its_complement_still_add_up_to_the_whole():
    whole = picture()
    anchor = whole * (picture(cells=4)[..., :1] > 128)
    for seed in range(10):
        a0, a1, n0, n1 = render([encode(anchor), encode(whole - anchor)], [SQUARE, PLAIN], seed)
        w0, w1 = render([encode(whole)], [SQUARE, PLAIN], seed)
        assert np.abs(a0.astype(int) + n0 - w0).max() <= 2
        assert np.abs(a1.astype(int) + n1 - w1).max() <= 2


def test_a_pair_of_unequal_sizes_is_refused():
    with pytest.raises(UnreadableImage, match="80×60 and 81×60"):
        render([encode(picture()), encode(picture(60, 81), "JPEG")], [PLAIN], 0)


def test_a_damaged_second_image_is_refused_before_anything_is_written():
    data = encode(picture(), "JPEG")
    out = np.zeros((2, 32, 32, 3), np.uint8)
    with pytest.raises(UnreadableImage):
        render([data, data[:-300]], [PLAIN], 0, list(out))
    assert not out.any()


SIDES = st.sampled_from([1, 2, 3, 17, 32, 1500])


@given(SIDES, SIDES.filter(lambda side: side < 1500), st.booleans(), st.integers(0, 2**64 - 1))
def test_images_of_any_shape_render_and_keep_their_colour(height, width, turned, seed):
    shape = (width, height) if turned else (height, width)
    data = encode(np.full((*shape, 3), (200, 100, 50), np.uint8), "JPEG", quality=100)
    views = [PLAIN, SQUARE, View(3, (0.9, 1), blur_p=1), replace(BUSY, size=2), MOCO_V1]
    rendered = render([data], views, seed)
    for pixels, view in zip(rendered, views, strict=True):
        assert pixels.shape == (view.size, view.size, 3)
        assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous
        assert (pixels == pixels[0, 0]).all()
    for pixels in rendered[:3]:
        assert pixels[0, 0].tolist() == decode(data)[0, 0].tolist()


def test_every_awkward_file_renders(shared_data):
    paths = sorted((shared_data / "awkward").iterdir())
    assert len(paths) == 21
    for path in paths:
        for error in errors([path.read_bytes()], [View(224, (0.08, 1)), BUSY], 0):
            assert np.abs(error).mean() < 0.8, path.name
