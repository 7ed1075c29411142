"""Reading one image as it was measured, and the TIFF in which shards hold it."""

import io
import struct
import tracemalloc
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from outrigger_data.images import decoding
from outrigger_data.images.decoding import UnreadableImage
from outrigger_data.images.measurements import Measurement, decode, encode, measure
from outrigger_data.images.rasters import Box, open_raster
from support.shard_samples import encoded, noise

LEVELS = noise(0, (48, 32))
VALUES = LEVELS.astype(np.uint16) * 16
SEEN = np.indices((32, 48)).sum(axis=0) > 20


def tiff(values, nodata=None, **options):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    tifffile.imwrite(file := io.BytesIO(), values, **{"extratags": tags} | options)
    return file.getvalue()


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def is_masked(image, values, seen=SEEN, nodata=None):
    expected = np.where(seen[..., None], values, np.nan)
    return np.array_equal(decode(encode(image)).floats(nodata), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_a_stored_image_is_exact_for_us_and_for_tifffile(dtype, bands):
    data = np.random.default_rng(0).bytes(5 * 7 * bands * np.dtype(dtype).itemsize)
    values = np.frombuffer(data, dtype).reshape(5, 7, bands)
    image = Measurement(values, 7.0, bands > 2, True, "image", ((0.5, 2.0),) * bands, True)
    again = decode(stored := encode(image))
    assert again.values.dtype == dtype and again.values.shape == values.shape
    assert again.values.tobytes() == data == tifffile.imread(io.BytesIO(stored)).tobytes()
    assert replace(again, values=None) == replace(image, values=None)


def test_a_later_version_says_to_upgrade_and_another_layout_is_an_ordinary_tiff():
    stored = encode(Measurement(VALUES))
    with pytest.raises(UnreadableImage, match=r"version 2.*upgrade"):
        decode(stored.replace(b"measurement 1", b"measurement 2"))
    page = tifffile.TiffFile(io.BytesIO(stored)).pages.first
    tags = {"software": page.software, "description": page.description, "metadata": None}
    assert np.array_equal(decode(tiff(VALUES, **tags)).values, VALUES)


def test_a_damaged_stored_image_is_unreadable_in_little_memory():
    stored = encode(Measurement(VALUES[:4, :4], 0.0, volume_range=((0.0, 9.0),) * 3))
    tags = tifffile.TiffFile(io.BytesIO(stored)).pages.first.tags
    strip = tags["StripOffsets"].value[0]

    def changed(place, data):
        return stored[:place] + data + stored[place + len(data) :]

    damaged = [stored[:end] for end in range(strip, len(stored))]
    damaged += [changed(n, bytes([stored[n] ^ 4])) for n in range(strip, len(stored))]
    sizes = (0, 3, 5, 2**32 - 1)
    damaged += [changed(tags["ImageWidth"].valueoffset, struct.pack("<I", n)) for n in sizes]
    damaged += [stored.replace(b"9.0", b"NaN"), stored.replace(b"null", b"1234")]
    tracemalloc.start()
    try:
        for data in damaged:
            with pytest.raises(UnreadableImage):
                decode(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_ordinary_photos_are_no_measurements():
    cutout = np.dstack([LEVELS, SEEN * np.uint8(255)])
    photos = [encoded(LEVELS, format) for format in ("JPEG", "PNG", "WEBP", "TIFF")]
    photos += [tiff(cutout), tiff(cutout[..., 2:], extrasamples=[2]), tiff(LEVELS, nodata=0)]
    assert [decode(data) for data in photos] == [None] * 7


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_measurement_is_upright(orientation):
    image = decode(tiff(VALUES, byteorder=">", extratags=[(274, "H", 1, orientation)]))
    expected = Image.fromarray(LEVELS).transpose(decoding.TO_UPRIGHT[orientation])
    assert image.values.dtype == np.uint16 and np.array_equal(image.values // 16, expected)


@pytest.mark.parametrize(("dtype", "opaque"), [("u2", 65535), ("u2", 255), ("f4", 1), ("f4", 255)])
@pytest.mark.parametrize("bands", [1, 3, 6])
def test_transparency_is_nodata_whatever_else_the_user_calls_so(dtype, opaque, bands):
    values = np.dstack([VALUES, VALUES])[..., :bands].astype(dtype)
    values[-1, -1], values[-1, -2] = 0, 65535
    layout = {"photometric": "minisblack", "extrasamples": [0] * (bands - 1) + [2]}
    image = decode(tiff(np.dstack([values, SEEN * opaque]).astype(dtype), **layout))
    assert image.values.dtype == dtype and is_masked(image, values, nodata=60000)


def test_a_window_that_uses_every_value_is_widened_for_its_nodata():
    values = (np.arange(257 * 256) % 65536).astype(np.uint16).reshape(257, 256, 1)
    seen = np.indices((257, 256))[0] < 256
    data = tiff(np.dstack([values, seen * np.uint16(65535)]), extrasamples=[2])
    assert is_masked(decode(data), values, seen)


@pytest.mark.parametrize("probed_whole", [2048, 16])
def test_near_infrared_that_is_tagged_as_alpha_is_a_band_in_every_window(monkeypatch, probed_whole):
    monkeypatch.setattr("outrigger_data.images.rasters._PROBED_WHOLE", probed_whole)
    scene = np.tile(np.dstack([LEVELS, LEVELS[..., 0]]), (8, 6, 1))
    scene[:16, :16, 3], scene[16:32, :16, 3] = 0, 255  # water, and a bright roof
    raster = open_raster(io.BytesIO(tiff(scene, tile=(16, 16))))
    for top in (0, 16, 32):
        image = measure(raster, Box(top, 0, 16, 16))
        assert image.is_rgb and np.array_equal(image.values, scene[top : top + 16, :16])
    assert np.array_equal(decode(tiff(scene[:16, :16])).values, scene[:16, :16])


@pytest.mark.parametrize("values", [LEVELS, VALUES, VALUES.astype("f4")], ids=["u1", "u2", "f4"])
@pytest.mark.parametrize("is_beside", [False, True])
def test_gdals_mask_band_is_nodata(tmp_path, values, is_beside):
    with tifffile.TiffWriter(file := tmp_path / "a.tif") as writer:
        plain = {"metadata": None, "tile": (16, 16), "compression": "zlib"}
        writer.write(values, photometric="rgb", **plain)
        if is_beside:
            (tmp_path / "a.tif.msk").write_bytes(tiff(SEEN * np.uint8(255)))
        else:
            writer.write(SEEN, photometric="mask", subfiletype=4, **plain)
            writer.write(values[::2, ::2], photometric="rgb", subfiletype=1, **plain)
            writer.write(SEEN[::2, ::2], photometric="mask", subfiletype=5, **plain)
    with file.open("rb") as stream:
        raster = open_raster(stream)
        assert not raster.is_ordinary and is_masked(measure(raster, raster.whole), values)
        window = measure(raster, Box(3, 9, 20, 20), [3])
        assert is_masked(window, values[3:23, 9:29, 2:], SEEN[3:23, 9:29])


@pytest.mark.parametrize(
    ("dtype", "tag"), [("f4", "-3.4028235e38"), ("f4", None), ("i2", 32767), ("u2", -9999)]
)
def test_a_sparse_tiffs_missing_tile_is_nodata(dtype, tag):
    values = np.arange(16 * 32).reshape(16, 32, 1).astype(dtype)
    layout = {"shape": (16, 32), "dtype": dtype, "tile": (16, 16), "compression": "zlib"}
    image = decode(tiff(iter([values[:, :16, 0], None]), tag, **layout))
    assert is_masked(image, values, np.indices((16, 32))[1] < 16)


@pytest.mark.parametrize(("values", "bands"), [(VALUES.astype("f4"), 3), (VALUES, 3), (LEVELS, 4)])
def test_what_lerc_masks_is_nodata_or_transparent(values, bands):
    strip = imagecodecs.lerc_encode(values, masks=SEEN)
    layout = {"shape": (32, 48, bands), "dtype": values.dtype, "photometric": "rgb"}
    raster = open_raster(io.BytesIO(tiff(iter([strip]), compression="lerc", **layout)))
    assert is_masked(measure(raster, raster.whole), values)


def test_8_bit_nodata_counts_only_where_all_bands_have_it():
    values = np.where(SEEN[..., None], LEVELS, 255)
    values[-1, -1] = 255, 250, 250
    image = decode(tiff(values, nodata=255))
    assert image.is_rgb and is_masked(image, values)


def test_unusual_types_become_usual_ones():
    radar = decode(tiff(np.array([[0, 1, 6 + 8j, -100j]], np.complex128))).values
    assert radar.dtype == np.float32
    assert np.allclose(radar.ravel(), [np.nan, 0, 20, 40], equal_nan=True)
    half = decode(tiff(np.array([[-9999, 0.5]], np.float16), nodata=-9999))
    assert half.values.dtype == np.float32 and np.isnan(half.floats()).ravel().tolist() == [1, 0]
    assert np.array_equal(decode(npy(SEEN)).values[..., 0], SEEN * 255)
    assert decode(tiff(VALUES[..., 0], photometric="miniswhite")).inverted


def test_a_palette_gives_colours_but_imagejs_lookup_table_is_only_for_display():
    lookup = np.random.default_rng(0).integers(0, 65536, (3, 65536), np.uint16)
    image = decode(tiff(VALUES[..., 0], photometric="palette", colormap=lookup))
    assert image.is_rgb and np.array_equal(image.values, lookup.T[VALUES[..., 0]] >> 8)
    planes = LEVELS.transpose(2, 0, 1)
    data = tiff(planes, imagej=True, colormap=lookup[:, :256], metadata={"axes": "CYX"})
    assert np.array_equal(decode(data).values, LEVELS)


def test_band_interleaved_jpeg_is_read():
    scene = np.asarray(Image.fromarray(noise(2, (3, 3))).resize((64, 64)))
    layout = {"photometric": "rgb", "planarconfig": "separate", "compression": "jpeg"}
    raster = open_raster(io.BytesIO(tiff(scene.transpose(2, 0, 1), **layout)))
    assert np.abs(measure(raster, raster.whole).values.astype(int) - scene).mean() < 2


def test_a_stack_is_refused_unless_its_pages_are_taken_as_bands():
    data = tiff(LEVELS.transpose(2, 0, 1), photometric="minisblack")
    with pytest.raises(UnreadableImage, match="it has 3 pages"):
        decode(data)
    raster = open_raster(io.BytesIO(data), frames_as_bands=True)
    assert np.array_equal(measure(raster, raster.whole, [3, 1]).values, LEVELS[..., [2, 0]])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((13, 32, 32), (1, 2, 0)),
        ((32, 32, 13), (0, 1, 2)),
        ((3, 20, 30), (1, 2, 0)),
        ((20, 30, 1), (0, 1, 2)),
        ((8, 8, 200), (0, 1, 2)),
        ((200, 8, 8), (1, 2, 0)),
    ],
)
def test_an_arrays_bands_are_first_or_last(shape, axes):
    values = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    for saved in (values, np.asfortranarray(values), values.astype(">f4")):
        assert np.array_equal(decode(npy(saved)).values, values.transpose(axes))


@pytest.mark.parametrize(
    "data",
    [
        npy(np.array([[{}, 1]], object)),
        npy(np.zeros(5)),
        npy(np.zeros((2, 3, 4, 5))),
        npy(np.zeros((0, 3))),
        npy(VALUES)[:-1],
    ],
    ids=["pickle", "vector", "four axes", "empty", "cut"],
)
def test_an_array_that_is_no_image_is_unreadable(data):
    with pytest.raises(UnreadableImage):
        decode(data)


def test_a_tiled_jpeg_2000_is_read_by_the_window():
    data = encoded(np.tile(VALUES[..., 0], (3, 2)), "JPEG2000", tile_size=(40, 36))
    whole, raster = imagecodecs.jpeg2k_decode(data), open_raster(io.BytesIO(data), most_pixels=99)
    assert raster.segment == (36, 40) and np.array_equal(decode(data).values[..., 0], whole)
    assert np.array_equal(raster.read(Box(30, 45, 60, 51), [0])[..., 0], whole[30:90, 45:])
    with pytest.raises(UnreadableImage, match="cut short"):
        decode(data[:-200])
