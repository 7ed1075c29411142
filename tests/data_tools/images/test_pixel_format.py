"""From measured values to levels, and finding the format that does it."""

from dataclasses import replace

import numpy as np
import pytest

from outrigger_data.errors import UserError
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.pixel_survey import survey
from outrigger_data.images.robust_ranges import robust_range

FORMAT = PixelFormat(4, (3, 1), "uint16", range=((100, 610), (-20, 82)))


def values(seed=0, low=200, high=2700, dtype="u2", bands=1):
    return np.random.default_rng(seed).uniform(low, high, (32, 32, bands)).astype(dtype)


def surveyed(*arrays, **choices):
    return survey((None if a is None else Measurement(a) for a in arrays), PixelChoices(**choices))


@pytest.mark.parametrize("dtype", ["u2", ">i2", "i4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("inverted", [False, True])
def test_levels_are_linear_and_clipped_and_nodata_is_black(dtype, inverted):
    stored = values(0, 0, 700, dtype, 4).transpose(1, 0, 2)
    expected = ((stored[..., [2, 0]].astype(float) - [100, -20]) * [0.5, 2.5]).clip(0, 255)
    expected = 255 - expected if inverted else expected
    before = stored.copy()
    levels = FORMAT.levels(Measurement(stored, inverted=inverted))
    assert levels.dtype == np.float32 and levels.flags.c_contiguous
    assert np.allclose(levels, expected, atol=1e-3) and np.array_equal(stored, before)
    stored[3, 4, 2], expected[3, 4, 0] = 900, 0
    tagged = Measurement(stored, 900.0, inverted=inverted)
    assert np.allclose(FORMAT.levels(tagged), expected, atol=1e-3)
    given = replace(FORMAT, nodata=900).levels(replace(tagged, nodata=float(stored[0, 0, 0])))
    assert np.allclose(given, expected, atol=1e-3)


def test_small_steps_on_a_large_offset_survive():
    format = PixelFormat(1, (1,), "int32", range=((10**9, 10**9 + 255),))
    stored = np.arange(256, dtype="i4").reshape(16, 16, 1)
    assert np.array_equal(format.levels(Measurement(stored + 10**9)), stored)


def test_an_image_is_scaled_by_its_volumes_range_or_else_by_its_own():
    format, stored = PixelFormat(2, (2,), "uint16", scale="image"), values(bands=2) // 16
    assert np.allclose(*(format.levels(Measurement(stored * n)) for n in (1, 16)), atol=1e-3)
    slice_ = Measurement(stored, volume_range=((0, 1), (0, 255)))
    assert np.array_equal(format.levels(slice_), stored[..., 1:])


def test_other_bands_are_refused_but_grey_among_rgb_stays_grey():
    with pytest.raises(UnreadableImage, match="it has 3 bands, and the others have 4"):
        FORMAT.levels(Measurement(values(bands=3)))
    with pytest.raises(UserError, match="bands 3 1 of 4 are needed"):
        FORMAT.levels(Measurement(values(bands=2)), (1, 2))
    colour = values(bands=3) * np.array([1, 2, 3], "u2")
    levels = surveyed(colour, values(), values()).levels(Measurement(values()))
    assert levels.shape[2] == 3 and levels.std() > 10 and not np.ptp(levels, axis=2).any()


def test_the_range_is_numpys_percentiles_of_each_band_without_nodata():
    pixels = np.random.default_rng(0).integers(0, 9999, (5000, 3)).astype("f4")
    pixels[:3000, 1], pixels[:, 2] = np.nan, np.nan
    expected = np.nanpercentile(pixels[:, :2], (0.2, 99.8), axis=0, method="nearest").T
    assert np.array_equal(robust_range(pixels), [*expected, (0, 1)])


@pytest.mark.parametrize(("dtype", "fill"), [("u2", 65535), ("i2", 32767), ("i2", -32767)])
@pytest.mark.parametrize("scale", ["set", "image"])
def test_an_untagged_fill_at_a_types_limit_is_nodata(dtype, fill, scale):
    stored = values(dtype=dtype)
    stored[:4] = fill
    format = surveyed(stored, scale=scale)
    levels = format.levels(Measurement(stored))
    assert format.nodata == fill and not levels[:4].any() and levels[4:].std() > 70


def test_saturation_and_a_black_background_are_not_nodata():
    hot, dark = values(), values()
    hot[0, :9], dark[:20] = 65535, 0
    format = surveyed(hot)
    assert format.nodata is None and format.range[0][1] < 2700
    assert (format.levels(Measurement(hot))[0, :9] == 255).all()
    overexposed = values(0, 0, 80_000, "f4").clip(0, 65535).astype("u2")
    drawing = (values() > 2000).astype("u2") * 65535
    for stored in (dark, overexposed, drawing):
        format = surveyed(stored)
        assert format.nodata is None
        assert format.range[0] == pytest.approx((stored.min(), stored.max()), abs=700)


def test_images_in_different_units_need_the_scale_named():
    images = [values(n, 0, 10 ** (2 + n % 4), "f4") for n in range(12)]
    with pytest.raises(UserError, match=r"leave 6 of 12 with under 8 grey levels.*--scale image"):
        surveyed(*images)
    assert surveyed(*images, scale="image").range is None
    assert surveyed(*images, *[None] * 13).is_photos


def test_8_bit_images_are_no_part_of_a_16_bit_range():
    format = surveyed(values(low=1000), values(0, 0, 255, "u1"))
    assert format.range[0][0] >= 1000 and not format.is_photos


@pytest.mark.parametrize(
    "edit",
    [
        {"bands": [5]},
        {"measured": 5000},
        {"range": [[1, 1], [0, 1]]},
        {"scale": "image"},
        {"rgb": [1, 2, 3]},
        {"std": [0, 1]},
        {"mean": [0.5]},
        {"dtype": "words"},
        {"nodata": "0"},
    ],
)
def test_a_stored_format_is_read_back_unless_an_edit_made_it_impossible(edit):
    assert PixelFormat.from_dict(FORMAT.to_dict()) == FORMAT
    with pytest.raises((ValueError, TypeError)):
        PixelFormat.from_dict(FORMAT.to_dict() | edit)
