"""Each effect, with fixed parameters, against torchvision's.

The oracle is torchvision on floats. Its uint8 path truncates after each step, so it is itself
half a level dark each time; against floats, a correct uint8 result is off by rounding alone:
half a level at most, and nothing on average.
"""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as tv

from outrigger.data import augmentations
from outrigger.data.augmentations import Box

ADJUST = {
    "brightness": tv.adjust_brightness,
    "contrast": tv.adjust_contrast,
    "saturation": tv.adjust_saturation,
    "hue": tv.adjust_hue,
}

# Half a level, and 0.03 because torchvision's grey weights add up to 0.9999.
ROUNDING = 0.53


def noise(height=96, width=96):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def checkerboard(side=400):
    y, x = np.indices((side, side))
    return np.dstack([(y // cell + x // cell) % 2 * 255 for cell in (1, 2, 3)]).astype(np.uint8)


def zone_plate(side=400):
    """Rings that reach the highest possible frequency at the edge, so any aliasing shows."""
    y, x = np.indices((side, side)) - side / 2
    phase = np.pi * (x**2 + y**2) / side
    return np.dstack([127.5 + 127.5 * np.cos(phase + turn) for turn in (0, 2, 4)]).astype(np.uint8)


@pytest.fixture(scope="module", params=["generated", "photos"])
def pictures(request):
    """Images of at least 320 px a side."""
    if request.param == "generated":
        return [noise(320, 350), checkerboard(), zone_plate()]
    paths = sorted((request.getfixturevalue("shared_data") / "photos").iterdir())[::20]
    photos = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    return [photo for photo in photos if min(photo.shape[:2]) >= 320][:4]


@pytest.fixture(scope="module")
def swatch(pictures):
    """A thinned-out copy of each picture but the checkerboard, whose few colours round alike."""
    varied = [picture for picture in pictures if len(np.unique(picture[:50])) > 2]
    return np.vstack([picture[:320:5, :320:5] for picture in varied])


def to_floats(image):
    return torch.tensor(np.atleast_3d(image)).permute(2, 0, 1) / 255


def assert_close(ours, theirs, *, worst, bias=0.05):
    assert ours.dtype == np.uint8
    assert to_floats(ours).shape == theirs.shape
    error = (to_floats(ours) - theirs) * 255
    assert error.abs().max() <= worst
    assert error.mean().abs() <= bias


@pytest.mark.parametrize("shrink", [0.13, 0.5, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2, 3.1, 4])
@pytest.mark.parametrize("aspect", [1, 0.77])
def test_a_resized_crop_is_torchvisions_antialiased_bilinear(pictures, shrink, aspect):
    box = Box(7, 12, round(75 * shrink), round(75 * shrink * aspect))
    for picture in pictures:
        theirs = tv.resized_crop(to_floats(picture), *box, [75, 75], antialias=True)
        # Two passes, each rounded. A checkerboard is all ties, which go up in both.
        ties = len(np.unique(picture[:50])) == 2
        ours = augmentations.resized_crop(picture, box, 75)
        assert_close(ours, theirs, worst=1.03, bias=0.5 if ties else 0.15)


@pytest.mark.parametrize("size", [20, 75])
def test_a_bicubic_crop_is_pillows(size):
    pixels = np.random.default_rng(0).integers(64, 192, (50, 60, 3), dtype=np.uint8)
    ours = augmentations.resized_crop(pixels, Box(7, 12, 40, 33), size, how="bicubic")
    theirs = Image.fromarray(pixels[7:47, 12:45]).resize((size, size), Image.Resampling.BICUBIC)
    assert np.abs(ours.astype(int) - np.asarray(theirs)).max() <= 1


def test_shrinking_turns_a_one_pixel_checkerboard_grey():
    fine = augmentations.resized_crop(checkerboard(), Box(0, 0, 380, 380), 200)[1:-1, 1:-1, 0]
    assert set(np.unique(fine)) <= {127, 128}


def test_a_box_with_fractions_is_sampled_between_the_pixels():
    ramp = np.broadcast_to(np.arange(0, 240, 8, np.uint8)[None, :, None], (30, 30, 3))
    row = augmentations.resized_crop(ramp, Box(0.5, 2.25, 20, 20), 10)[5, 1:-1, 0]
    assert row.tolist() == [8 * (2.25 + 2 * column + 0.5) for column in range(1, 9)]


@pytest.mark.parametrize("factor", [0, 0.613, 0.937, 1, 1.071, 1.393])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_a_linear_adjustment_is_torchvisions(swatch, name, factor):
    theirs = ADJUST[name](to_floats(swatch), factor)
    # Contrast 0 leaves a single value, so its one rounding is the bias.
    bias = ROUNDING if (name, factor) == ("contrast", 0) else 0.05
    # Saturation's three weights have 10 bits: each is off by 1/2048, over 127.5 levels either way.
    worst = ROUNDING + 3 * 127.5 / 2048 * (name == "saturation")
    assert_close(augmentations.jitter(swatch, [(name, factor)]), theirs, worst=worst, bias=bias)


@pytest.mark.parametrize("turns", [-0.5, -0.4, -0.21, -0.1, -0.003, 0, 0.037, 1 / 6, 1 / 3, 0.5])
def test_a_turn_of_the_hue_is_torchvisions(swatch, turns):
    theirs = tv.adjust_hue(to_floats(swatch), turns)
    assert_close(augmentations.jitter(swatch, [("hue", turns)]), theirs, worst=0.501)


@pytest.mark.parametrize("order", list(itertools.permutations(ADJUST)), ids="-".join)
def test_a_jitter_chain_clips_between_its_steps_as_torchvision_does(swatch, order):
    generator, biases = np.random.default_rng(0), []
    for signs in itertools.product((-1, 1), repeat=3):  # only a factor above 1 can clip
        factors = 1 + generator.uniform(0.2, 0.4, 3) * signs
        amounts = dict(zip(ADJUST, [*factors.tolist(), generator.uniform(-0.4, 0.4)], strict=True))
        steps = [(name, amounts[name]) for name in order]
        theirs, in_uint8 = to_floats(swatch), torch.tensor(swatch).permute(2, 0, 1)
        for name, amount in steps:
            theirs, in_uint8 = ADJUST[name](theirs, amount), ADJUST[name](in_uint8, amount)
        # Later steps magnify a rounding, hue up to threefold, so a bound on paper would be slack.
        # Instead our worst pixel must be no worse than that of torchvision's own uint8 chain.
        ours = augmentations.jitter(swatch, steps)
        assert_close(ours, theirs, worst=(in_uint8 - 255 * theirs).abs().max(), bias=0.5)
        biases.append(255 * (to_floats(ours) - theirs).mean())
    # In one chain all clipped pixels share a value, and so a rounding. Over chains that cancels.
    assert abs(np.mean(biases)) < 0.05


def test_what_one_step_clipped_the_next_cannot_bring_back():
    image = np.full((4, 4, 3), 200, np.uint8)
    assert (augmentations.jitter(image, [("brightness", 2), ("brightness", 0.4)]) == 102).all()


def test_jitter_on_one_grey_channel_is_jitter_on_three(swatch):
    grey = augmentations.grey(swatch)
    steps = [("hue", 0.3), ("contrast", 1.313), ("saturation", 1.4), ("brightness", 0.717)]
    theirs = to_floats(grey).expand(3, -1, -1)
    for name, amount in steps:
        theirs = ADJUST[name](theirs, amount)
    assert_close(
        augmentations.jitter(grey, steps), theirs[:1], worst=0.9, bias=0.1
    )  # 0.5 (1 + 0.72)


def test_grey_is_torchvisions(swatch):
    assert_close(augmentations.grey(swatch), tv.rgb_to_grayscale(to_floats(swatch)), worst=ROUNDING)


@pytest.mark.parametrize("sigma", [0.1, 0.3, 0.49, 0.83, 1.16, 1.49, 1.83, 2])
def test_blur_is_torchvisions_with_a_kernel_that_cuts_nothing_off(swatch, sigma):
    # Beyond the rounding, the tails that we leave out weigh 0.4% at most: one level.
    for image in (swatch, augmentations.grey(swatch)):
        theirs = tv.gaussian_blur(to_floats(image), [17, 17], [sigma, sigma])
        assert_close(augmentations.blur(image, sigma), theirs, worst=1.5)


def test_solarize_inverts_from_128_up():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    theirs = tv.solarize(torch.tensor(levels)[None], 128)[0]
    assert augmentations.solarize(levels).tolist() == theirs.tolist()
    assert augmentations.solarize(levels).flat[126:130].tolist() == [126, 127, 127, 126]


def test_no_effect_changes_its_input():
    image = noise()
    for name in ADJUST:
        augmentations.jitter(image, [(name, 0.3)])
    augmentations.blur(image, 1)
    augmentations.solarize(image)
    assert np.array_equal(image, noise())
