"""16-bit, float and multispectral images, and large scenes."""

import io
import itertools
import json
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

import outrigger
from outrigger_data.images.decoding import UnreadableImage, decode
from outrigger_data.images.photos import Photo
from outrigger_data.images.pixel_format import PixelChoices, PixelFormat
from outrigger_data.images.rasters import Box, open_raster
from outrigger_data.images.source_images import Reading, read_picture
from outrigger_data.shards.index import read_index
from support.shard_samples import contents, encoded, noise, put, seen, shown_in, stock_samples

LEVELS = noise(0, (50, 37))
GREY = LEVELS[..., 0]


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def shard(folder, files, *flags, out="out", kind="folder"):
    for name, data in files.items():
        put(folder / "in" / name, data)
    return outrigger.main(["shard", kind, folder / "in", folder / out, *flags])


def shown(data, low=0, high=255, **more):
    picture = read_picture(io.BytesIO(data), Reading(PixelChoices(**more)))
    if isinstance(picture, Photo):
        return np.asarray(picture.image.convert("RGB"))
    count = picture.image.values.shape[2]
    format = PixelFormat(count, (*range(1, count + 1),), "int32", range=((low, high),) * count)
    return np.rint(format.levels(picture.image))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_way_to_store_a_tiff_gives_the_same_pixels(dtype):
    low, step = {"u1": (0, 1), "i1": (-128, 1), "f2": (-1, 1 / 128)}.get(dtype, (7, 200))
    low = -25_001 if dtype in ("i2", "i4", "f4") else low
    values = (LEVELS * float(step) + low).astype(dtype)
    layouts = {}, {"rowsperstrip": 5}, {"tile": (16, 32)}
    codecs = [{"compression": name} for name in (None, "zlib", "lzw", "zstd", "packbits")]
    codecs.append({"compression": "zlib", "predictor": True})
    for order, planar, layout, codec in itertools.product("<>", (False, True), layouts, codecs):
        how = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
        stored = values.transpose(2, 0, 1) if planar else values
        data = tiff(stored, byteorder=order, **how, **layout, **codec)
        case = order, planar, layout, codec
        assert np.array_equal(shown(data, low, low + 255 * step), LEVELS), case
        window = open_raster(io.BytesIO(data)).read(Box(9, 30, 25, 11), [2, 0])
        assert np.array_equal(window, values[9:34, 30:41, [2, 0]]), case


UINT16 = LEVELS.astype(np.uint16) * 16
BANDS = np.dstack(
    [UINT16[..., :1] // 2, UINT16[..., ::-1], UINT16, UINT16]
)  # 4 3 2 are red, green, blue
FIRST = BANDS.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("make", "bands"),
    [
        (lambda: imagecodecs.png_encode(UINT16), None),
        (lambda: imagecodecs.jpeg2k_encode(UINT16, reversible=True), None),
        (lambda: cv2.imencode(".ppm", UINT16[..., ::-1])[1].tobytes(), None),
        (lambda: tiff(UINT16, photometric="minisblack", planarconfig="contig"), None),
        (lambda: tiff(UINT16, bigtiff=True), None),
        (lambda: tiff(UINT16.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), None),
        (lambda: tiff(BANDS, photometric="minisblack", planarconfig="contig"), (4, 3, 2)),
        (lambda: tiff(FIRST, photometric="minisblack", planarconfig="separate"), (4, 3, 2)),
        (lambda: tiff(BANDS), (4, 3, 2)),
        (lambda: tiff(FIRST), (4, 3, 2)),
        (lambda: tiff(FIRST, ome=True, metadata={"axes": "CYX"}), (4, 3, 2)),
        (lambda: encoded(LEVELS[..., ::-1].copy()), (3, 2, 1)),
        (lambda: encoded(np.dstack([LEVELS, GREY])), (1, 2, 3)),
    ],
    ids="PNG JP2 PPM grey-tagged BigTIFF ImageJ bands planes HWC pages OME 8-bit alpha".split(),  # noqa: SIM905
)
def test_other_formats_and_arrangements_of_bands(make, bands):
    assert np.array_equal(shown(make(), 0, 255 * 16, bands=bands), LEVELS)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_image_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(GREY, exif=exif))))
    values = GREY.astype(np.uint16)
    for data in (tiff(values, extratags=[(274, "H", 1, orientation)]), encoded(values, exif=exif)):
        assert np.array_equal(shown(data)[..., 0], expected)


def test_white_as_zero_is_inverted_and_radar_is_in_decibels():
    assert np.array_equal(
        shown(tiff(GREY.astype("u2"), photometric="miniswhite"))[..., 0], 255 - GREY
    )
    radar = np.array([[0, 1, 6 + 8j, -100j]], np.complex64)
    assert shown(tiff(radar), 0, 51)[0, :, 0].tolist() == [0, 0, 100, 200]


def test_one_range_keeps_a_hot_pixels_twin_and_a_short_exposure_apart(tmp_path, capsys):
    scene = GREY.astype(np.uint16) * 12 + 400
    hot = scene.copy()
    hot[3, 3] = 65535
    images = {"hot": hot, "dim": scene // 4} | {f"twin{n}": scene for n in range(4)}
    assert shard(tmp_path, {f"{name}.tif": tiff(one) for name, one in images.items()}) == 0
    mean = {name[:-4]: pixels.mean() for name, pixels in seen(tmp_path / "out").items()}
    assert mean["hot"] == pytest.approx(mean["twin0"], abs=0.2) and mean["twin0"] > 120
    assert mean["dim"] < mean["twin0"] / 4
    ((low, high),) = set(read_index(tmp_path / "out").pixels.range)
    assert 100 <= low < 115 and 3400 < high <= 3460
    assert f"range {low:g} to {high:g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fill", "tag", "flags"),
    [
        (np.nan, None, []),
        (-3.4e38, None, []),
        (-9999, None, []),
        (7e4, "70000", []),
        (-5, None, ["--nodata", -5]),
    ],
)
def test_nodata_is_black_and_no_part_of_each_bands_range(tmp_path, fill, tag, flags):
    values = (LEVELS * [1, 10, 100] + 1000).astype(np.float32)
    values[:20] = fill
    tags = [(42113, "s", 0, tag)] if tag else []
    assert shard(tmp_path, {"a.tif": tiff(values, photometric="rgb", extratags=tags)}, *flags) == 0
    pixels = seen(tmp_path / "out")["a.tif"].astype(int)
    assert not pixels[:20].any() and np.abs(pixels[20:] - LEVELS[20:]).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "tag", "fill"),
    [("f4", "-3.4028235e38", -3.4028235e38), ("i2", "32767", 32767), ("u2", "-9999", 0)],
)
def test_a_tile_that_a_sparse_tiff_leaves_out_is_nodata(dtype, tag, fill):
    options = {"shape": (16, 32), "dtype": dtype, "tile": (16, 16), "compression": "zlib"}
    tiles = iter([np.full((16, 16), 7, dtype), None])
    raster = open_raster(io.BytesIO(tiff(tiles, extratags=[(42113, "s", 0, tag)], **options)))
    assert np.array_equal(raster.read(Box(3, 15, 1, 2), [0]).ravel(), np.array([7, fill], dtype))


@pytest.mark.parametrize("planar", [False, True])
def test_lercs_validity_mask_is_nan(planar):
    values = LEVELS[:16, :16].astype(np.float32) + 1
    valid = np.ones((3, 16, 16), bool)
    valid[:, :4] = False
    valid[1, 9] = not planar  # GDAL stores bands one by one if their masks differ
    stored, masks = (values.transpose(2, 0, 1).copy(), valid) if planar else (values, valid[0])
    tile = imagecodecs.lerc_encode(stored, masks=masks, planar=planar)
    options = {"shape": values.shape, "dtype": "f4", "tile": (16, 16), "photometric": "rgb"}
    raster = open_raster(io.BytesIO(tiff(iter([tile]), compression="lerc", **options)))
    expected = np.where(valid.transpose(1, 2, 0), values, np.nan)
    assert np.array_equal(raster.read(raster.whole, [0, 1, 2]), expected, equal_nan=True)


def test_a_late_16_bit_image_gets_a_range_whatever_the_workers(tmp_path):
    files = {f"{n}.png": encoded(noise(n)) for n in range(40)} | {
        "16-bit.jpg": encoded(UINT16[..., 0])
    }
    assert shard(tmp_path, files, "-j", 0) == shard(tmp_path, {}, "-j", 2, out="two") == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "two")
    images = seen(tmp_path / "out")
    assert len(images) == 41 and np.array_equal(images["7.png"], noise(7))
    assert np.abs(images["16-bit.jpg"][..., 0].astype(int) - GREY).max() <= 2


def test_a_given_range_is_used_and_can_be_taken_over(tmp_path, capsys):
    data = tiff(BANDS.astype(np.int16) - 1000, photometric="minisblack", planarconfig="contig")
    assert shard(tmp_path, {"a.tif": data}, "--range", -1000, 3080, "--bands", 4, 3, 2) == 0
    assert np.array_equal(seen(tmp_path / "out")["a.tif"], LEVELS)
    assert shard(tmp_path, {}, "--range-from", tmp_path / "out", out="val") == 0
    assert contents(tmp_path / "val") == contents(tmp_path / "out")
    assert shard(tmp_path, {}, "--bands", 4, 3, 2, out="own") == 0
    capsys.readouterr()
    assert outrigger.main(["inspect", tmp_path / "out", tmp_path / "own", "--json"]) == 0
    printed = capsys.readouterr()
    expected = {"bands": [4, 3, 2], "range": [[-1000, 3080]] * 3, "nodata": None}
    assert json.loads(printed.out)["scaling"] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "it has 10 bands, and the other images have 3; shard each kind by itself"),
        (["--bands", 1, 2, 11], "--bands names band 11, and it has"),
        (["--bands", 0, 1, 2], "greater than or equal to 1"),
        (["--range", 5, 5], "the lower first"),
        (["--range", 0, "nan"], "finite"),
        (["--range-from", "."], "not a finished data set"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, capsys, flags, message):
    assert shard(tmp_path, {"a.tif": tiff(BANDS), "preview.png": encoded(LEVELS)}, *flags) == 1
    assert message in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "out").exists()


def test_a_measured_band_tagged_as_alpha_is_left_out_and_a_real_one_is_used(tmp_path, capsys):
    cutout = np.where(GREY > 60, 255, 0).astype(np.uint8)
    files = {"infrared.tif": np.dstack([LEVELS, GREY]), "cutout.tif": np.dstack([LEVELS, cutout])}
    assert shard(tmp_path, {name: encoded(one, "TIFF") for name, one in files.items()}) == 0
    images = seen(tmp_path / "out")
    assert np.array_equal(images["infrared.tif"], LEVELS)
    assert np.array_equal(images["cutout.tif"], np.where(cutout[..., None], LEVELS, 255))
    assert "see --bands: 1, first infrared.tif" in capsys.readouterr().out


def test_what_is_drawn_on_a_transparent_ground_stays_visible(tmp_path):
    ink = np.where(GREY > 128, 255, 0).astype(np.uint8)
    white, black = np.full_like(LEVELS, 255), np.zeros_like(LEVELS)
    drawings = {
        "white": (np.dstack([white, ink]), ink),
        "soft white": (np.dstack([white, GREY]), GREY),
        "black": (np.dstack([black, ink]), 255 - ink),
        "soft black": (np.dstack([black, GREY]), 255 - GREY),
        "grey and alpha": (np.dstack([white[..., 0], ink]), ink),
        "infrared": (np.dstack([LEVELS, GREY]), GREY),
    }
    files = {
        f"{name}.{format}": (encoded(pixels, format), red)
        for name, (pixels, red) in drawings.items()
        for format in ("PNG", "TIFF")
    }
    files["keyed.png"] = encoded(255 - ink // 255, transparency=255), ink // 255 * 254
    assert shard(tmp_path, {name: data for name, (data, _) in files.items()}) == 0
    images = seen(tmp_path / "out")
    for name, (_, red) in files.items():
        assert np.array_equal(images[name][..., 0], red), name


def test_with_bands_the_pages_of_a_tiff_are_bands(tmp_path):
    with tifffile.TiffWriter(appended := io.BytesIO()) as writer:
        for band in range(3):
            writer.write(LEVELS[..., band])
    stack = tiff(LEVELS.transpose(2, 0, 1), photometric="minisblack")
    assert shard(tmp_path, {"a.tif": appended.getvalue(), "b.tif": stack}, "--bands", 1, 2, 3) == 0
    assert [np.array_equal(one, LEVELS) for one in seen(tmp_path / "out").values()] == [True] * 2


def test_no_stack_silently_gives_its_first_page():
    planes, lookup = LEVELS.transpose(2, 0, 1), np.tile(np.arange(256, dtype="u2") * 257, (3, 1))
    channels = tiff(planes, imagej=True, colormap=lookup, metadata={"axes": "CYX"})
    assert np.array_equal(shown(channels), LEVELS)
    for stack in (
        tiff(planes, imagej=True, colormap=lookup, metadata={"axes": "ZYX"}),
        tiff(planes, imagej=True, truncate=True, metadata={"axes": "ZYX"}),
        tiff(planes, photometric="minisblack", volumetric=True, tile=(16, 16)),
        tiff(planes, photometric="palette", colormap=lookup),
        tiff(planes > 99, photometric="minisblack"),
    ):
        with pytest.raises(UnreadableImage, match="it has 3 pages"):
            shown(stack)


def test_flaws_that_cost_no_pixel_are_repaired_and_others_are_not(tmp_path, capsys):
    text, jpeg = PngImagePlugin.PngInfo(), encoded(LEVELS, "JPEG")
    text.add_text("comment", "x" * 2_000_000, zip=True)
    profile = PngImagePlugin.PngInfo()
    profile.add(b"iCCP", b"big\0\0" + zlib.compress(bytes(2_000_000)))
    progressive = encoded(LEVELS, "JPEG", progressive=True)
    files = {
        "text.png": encoded(LEVELS, pnginfo=text),
        "profile.png": encoded(LEVELS, pnginfo=profile),
        "unended.jpg": jpeg[:-2],
        "cut.jpg": jpeg[:-40],
        "cut-progressive.jpg": progressive[:-40],
        "cut.tif": tiff(UINT16)[:-900],
    }
    assert shard(tmp_path, files) == 0
    images = seen(tmp_path / "out")
    assert images.keys() == {"text.png", "profile.png", "unended.jpg"}
    assert np.array_equal(images["text.png"], LEVELS) and np.array_equal(
        images["profile.png"], LEVELS
    )
    assert np.array_equal(images["unended.jpg"], decode(jpeg))
    assert "3: unreadable image" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["segmentation", "masks", "masks --compact"])
def test_photos_with_masks_follow_the_same_rules(tmp_path, kind):
    put(tmp_path / "in/images/a.tif", tiff(BANDS))
    put(tmp_path / "in/masks/a.png", encoded((GREY > 99).astype(np.uint8)))
    name, *flags = kind.split()
    assert shard(tmp_path, {}, "--bands", 4, 3, 2, *flags, kind=name) == 0
    (sample,) = stock_samples(tmp_path / "out")
    assert np.array_equal(tifffile.imread(io.BytesIO(sample["tif"])), UINT16)
    assert np.array_equal(decode(sample["mask.png"])[..., 0] > 0, GREY > 99)
    levels = shown_in(read_index(tmp_path / "out").pixels, sample["tif"])
    assert np.abs(levels.astype(int) - LEVELS).max() <= 2


def places(out):
    return {
        tuple(map(int, name.partition("=")[2].split(","))): one for name, one in seen(out).items()
    }


@pytest.mark.parametrize(
    "make",
    [
        lambda scene: tiff(scene.astype("u2") * 16, tile=(48, 48), compression="zlib"),
        lambda scene: tiff(scene.astype("u2") * 16),
        lambda scene: tiff(scene, rowsperstrip=70, compression="lzw"),
        lambda scene: encoded(scene),
    ],
    ids=["tiled", "one strip", "tall strips", "PNG"],
)
def test_tiles_cover_a_scene_but_for_its_empty_parts(tmp_path, capsys, monkeypatch, make):
    monkeypatch.setattr("outrigger_data.convert.tiling.WIDEST_PIECE", 64)
    scene = noise(1, (150, 100))
    scene[:32, :64], scene[32:64, :32] = 0, 240 + scene[32:64, :32] % 7  # no data, and bare glass
    files, flags = {"roads/a.tif": make(scene)}, ("--tile", 32, "--range", 0, 255 * 16)
    assert shard(tmp_path, files, *flags) == 0
    tiles = places(tmp_path / "out")
    corners = set(itertools.product((0, 32, 64, 96, 118), (0, 32, 64, 68)))
    assert {place[:2] for place in tiles} == corners - {(0, 0), (32, 0), (0, 32)}
    assert all(
        np.array_equal(t, scene[y : y + 32, x : x + 32]) for (x, y, _, _), t in tiles.items()
    )
    assert "3 left out" in capsys.readouterr().out
    assert read_index(tmp_path / "out").classes == ["roads"]
    assert shard(tmp_path, {}, *flags, "--keep-empty", out="all") == 0
    assert read_index(tmp_path / "all").samples == 20


def test_a_slide_past_the_pixel_limit_is_tiled_and_its_fill_is_no_part_of_the_range(
    tmp_path, capsys
):
    tissue = np.tile(UINT16[..., 0] + 1000, (14, 11))[:512, :512]
    tiles = (tissue * (n == 70) for n in range(22 * 22))
    options = {"shape": (11264, 11264), "dtype": "u2", "tile": (512, 512), "compression": "zstd"}
    assert shard(tmp_path, {"a.svs": tiff(tiles, **options)}) == 1
    assert "cut it with --tile" in capsys.readouterr().err
    written = outrigger.shard(tmp_path / "in/a.svs", tmp_path / "out", tile=512)
    assert list(places(written.path)) == [(2048, 1536, 512, 512)]
    assert written.scaling["range"][0] == pytest.approx([1016, 5080], abs=20)


@pytest.mark.parametrize("planar", [False, True])
def test_a_jpeg_slide_keeps_its_colours(tmp_path, planar):
    scene = np.asarray(Image.fromarray(noise(2, (4, 4))).resize((128, 128)))
    stored = scene.transpose(2, 0, 1) if planar else scene
    how = {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
    data = tiff(stored, tile=(32, 32), compression="jpeg", **how)
    assert shard(tmp_path, {"a.tif": data}, "--tile", 64) == 0
    tile = places(tmp_path / "out")[64, 0, 64, 64]
    assert np.abs(tile.astype(int) - scene[:64, 64:]).mean() < 3


def test_masks_are_tiled_with_their_photos(tmp_path):
    files = {"images/a.png": encoded(LEVELS), "masks/a.png": encoded(GREY // 100)}
    assert shard(tmp_path, files, "--tile", 20, kind="segmentation") == 0
    samples = stock_samples(tmp_path / "out")
    assert len(samples) == 6
    for sample in samples:
        assert np.array_equal(
            decode(sample["png"])[..., 0] // 100, decode(sample["mask.png"])[..., 0]
        )


def test_real_instruments_show_what_they_should(shared_data, tmp_path):
    folder = shared_data / "instruments"
    expected = np.asarray(Image.open(folder / "made/expected.png").convert("RGB"), float)
    bands = {"thirteen_bands.tif": (4, 3, 2), "ms1.tif": (3, 2, 1)}
    files = sorted(folder.glob("*/*"))
    assert len(files) == 14
    for file in files:
        put(tmp_path / file.stem / file.name, file.read_bytes())
        written = outrigger.shard(
            tmp_path / file.stem, tmp_path / "out" / file.stem, bands=bands.get(file.name)
        )
        pixels = seen(written.path)[file.name][..., :3]
        assert pixels.std() > 25 and 30 < pixels.mean() < 200, file
        if file.parent.name == "made":
            is_grey = file.stem.startswith(("hot", "signed"))
            pairs = (
                [(pixels[..., 0], expected.mean(2))]
                if is_grey
                else zip(pixels.T, expected.T, strict=True)
            )
            assert all(np.corrcoef(a.ravel(), b.ravel())[0, 1] > 0.95 for a, b in pairs), file
