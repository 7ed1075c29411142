"""Scenes that are saved as one file a band."""

import io
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile

import outrigger
from outrigger_data.images import measurements
from outrigger_data.images.stacked_bands import StackedBands
from outrigger_data.shards.index import read_index
from support.shard_samples import encoded, noise, put, stock_samples

SENTINEL = {"B01": 6, "B02": 1, "B03": 1, "B04": 1, "B08": 1, "B8A": 2, "B09": 6, "B11": 2}
"""How much coarser each band is than the finest."""


def band(seed, coarser=1, side=24):
    return np.random.default_rng(seed).integers(1, 4000, (side // coarser,) * 2, np.uint16)


def save(path, values, **options):
    if path.suffix == ".jp2":
        return put(path, imagecodecs.jpeg2k_encode(values, reversible=True))
    if path.suffix == ".png":
        return put(path, encoded(values))
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return put(path, file.getvalue())


def scene(root, pattern, bands, seed=0, side=24, **options):
    """Save its files, and return the values that a shard must hold."""
    bands = bands if isinstance(bands, dict) else dict.fromkeys(bands.split(), 1)
    planes = []
    for number, (name, coarser) in enumerate(bands.items()):
        values = band([seed, number], coarser, side)
        save(root / pattern.format(name, 10 * coarser), values, **options)
        planes.append(values.repeat(coarser, 0).repeat(coarser, 1))
    return np.dstack(planes)


def shard(folder, *flags, kind="folder", source="in"):
    assert outrigger.main(["shard", kind, folder / source, folder / "out", "-j", 0, *flags]) == 0
    samples = stock_samples(folder / "out")
    return {one["source"]: "tif" in one and measurements.decode(one["tif"]) for one in samples}


@pytest.mark.parametrize(
    ("pattern", "bands", "name", "rgb"),
    [
        ("p_N/p_N_{}.tif", SENTINEL, "p_N.tif", (4, 3, 2)),
        ("sceneN/{}.tif", "B1 B2 B9 B10", "sceneN.tif", None),
        ("N/image_{}.tif", "band1 band2", "N.tif", None),
        ("LC08_L2SP_N_T1_{}.TIF", "SR_B2 SR_B3 SR_B4 ST_B10", "LC08_L2SP_N_T1.TIF", (3, 2, 1)),
        ("LE07_L1TP_N_{}.TIF", "B1 B2 B3 B6_VCID_1 B6_VCID_2 B7", "LE07_L1TP_N.TIF", (3, 2, 1)),
        ("T32UQD_20200101TN_{}.jp2", "B02 B03 B04", "T32UQD_20200101TN.jp2", (3, 2, 1)),
        ("patchN_{}.tif", "VV VH", "patchN.tif", None),
        ("s1a-grd-{}.tiff", "vv-N-001 vh-N-002", "s1a-grd-N.tiff", None),
        ("plate_B0N_s1_{}.tif", "w1DAPI w2 w3GFP", "plate_B0N_s1.tif", (1, 2, 3)),
        ("r01c0N-{}sk1fk1.tiff", "ch1 ch2 ch10 ch11", "r01c0Nsk1fk1.tiff", None),
        ("cellN_{}.png", "c01 c02", "cellN.png", None),
        ("idN_{}.png", "red green blue yellow", "idN.png", (1, 2, 3)),
    ],
)
def test_band_files_become_one_image_in_the_bands_order(tmp_path, pattern, bands, name, rgb):
    expected = {}
    for number, label in enumerate(["forest", "forest", "lake", "lake"]):
        own = bands.replace("N", str(number)) if isinstance(bands, str) else bands
        files = pattern.replace("N", str(number))
        values = scene(tmp_path / "in" / label, files, own, number)
        expected[f"{label}/{name.replace('N', str(number))}"] = values
    images = shard(tmp_path)
    assert images.keys() == expected.keys()
    assert all(np.array_equal(images[name].values, values) for name, values in expected.items())
    index = read_index(tmp_path / "out")
    assert index.classes == ["forest", "lake"] and index.pixels.rgb == rgb


@pytest.mark.parametrize("source", ["in", "in.zip", "in/S2A_MSIL2A_1.SAFE"])
def test_a_sentinel_2_product_gives_each_band_at_its_finest(tmp_path, capsys, source):
    granule = tmp_path / "in/S2A_MSIL2A_1.SAFE/GRANULE/L2A_T32UQD"
    pattern = "IMG_DATA/R{1}m/T32UQD_20200101T1_{0}_{1}m.jp2"
    scene(granule, pattern, {"B02": 2, "B8A": 6, "SCL": 2, "AOT": 1}, seed=1)
    scene(granule, "QI_DATA/MSK_DETFOO_{}.jp2", "B01 B02")
    expected = scene(granule, pattern, SENTINEL)
    shutil.make_archive(tmp_path / "in", "zip", tmp_path / "in")
    (image,) = shard(tmp_path, source=source).values()
    assert np.array_equal(image.values, expected) and not read_index(tmp_path / "out").classes
    printed = capsys.readouterr().out
    assert " ".join(SENTINEL) in printed and "bands, left out: 4" in printed


def test_a_scene_that_lacks_a_band_or_does_not_fit_is_skipped(tmp_path, capsys):
    for number in range(4):
        scene(tmp_path / "in", f"p{number}_{{}}.tif", "B1 B2 B3 QA_PIXEL")
    (tmp_path / "in/p1_B2.tif").unlink()
    save(tmp_path / "in/p2_B3.tif", band(0, side=23))
    assert shard(tmp_path).keys() == {"p0.tif", "p3.tif"}
    printed = "".join(capsys.readouterr())
    assert "it has no file for B2" in printed and "its band B3 is 23 x 23" in printed


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ([f"x_{row}0{n}.tif" for row in "AB" for n in (1, 2, 3)], band(0)),
        ([f"x_{row}0{n}.tif" for row in "bc" for n in (1, 2, 3)], band(0)),
        (["plate_B02.tif", "plate_B03.tif"], band(0)),
        (["apple_red.png", "apple_green.png", "pear_red.png", "pear_green.png"], noise(0)),
        ([f"mouse_c{n}.tif" for n in range(12)], band(0)),
        (["a_B1.tif", "a_B2.tif", "b_B3.tif", "b_B4.tif", "c_B5.tif", "c_B6.tif"], band(0)),
        (["cat/B1.png", "cat/B2.png", "dog/B1.png", "dog/B2.png"], noise(0)[..., 0]),
        (["a_B4.tif", "b_B4.tif"], band(0)),
        ([f"IMG_B0{n}.png" for n in range(1, 5)], noise(0)[..., 0]),
        ([f"person{p}_c{n}.png" for p in (1, 2) for n in (1, 2)], noise(0)[..., 0]),
        ([f"e_{name}-s{n}.tif" for name in ("w1DAPI", "w2GFP") for n in (1, 2)], band(0)),
    ],
    ids=[
        *("wells", "lower case", "one row", "colour", "a series", "unlike", "numbered"),
        *("one band", "grey photos", "cameras", "a band twice"),
    ],
)
def test_names_that_only_look_like_bands_stay_apart(tmp_path, names, values):
    for name in names:
        save(tmp_path / "in" / name, values)
    assert shard(tmp_path).keys() == set(names)


def test_a_class_of_one_scene_stays_and_its_tiles_are_read_by_the_window(tmp_path, monkeypatch):
    monkeypatch.setattr("outrigger_data.convert.tiling.WIDEST_PIECE", 32)
    bands = {"B2": 1, "B5": 2, "B9": 3}
    scenes = {
        f"{label}/{stem}.tif": scene(
            tmp_path / "in" / label, stem + "_{}.tif", bands, seed, side=150, tile=(16, 16)
        )
        for seed, (label, stem) in enumerate([("forest", "east"), ("lake", "west")])
    }
    boxes, read = [], StackedBands.read_valid
    monkeypatch.setattr(
        StackedBands, "read_valid", lambda self, box, n: boxes.append(box) or read(self, box, n)
    )
    tiles = shard(tmp_path, "--tile", 25, "--scale", "set")
    assert len(tiles) == 72 and read_index(tmp_path / "out").classes == ["forest", "lake"]
    assert sum(box[2:] == (50, 50) for box in boxes) == 18
    for name, tile in tiles.items():
        source, _, place = name.partition("#xywh=")
        x, y, _, _ = map(int, place.split(","))
        assert np.array_equal(tile.values, scenes[source][y : y + 25, x : x + 25])


def test_each_bands_own_type_and_nodata_are_kept(tmp_path):
    save(tmp_path / "in/a_VV.tif", first := band(0), extratags=[(42113, "s", 0, str(first[0, 0]))])
    save(tmp_path / "in/a_VH.tif", second := band(0).astype(np.float32) - first[0, 1])
    expected = np.dstack([np.where(first == first[0, 0], np.nan, first), second])
    assert np.array_equal(shard(tmp_path)["a.tif"].floats(), expected, equal_nan=True)


def test_scenes_stay_whole_and_apart_in_a_split_and_bands_are_chosen(tmp_path):
    scenes = {f"p{n}.tif": scene(tmp_path / "in", f"p{n}_{{}}.tif", SENTINEL, n) for n in range(4)}
    images = shard(tmp_path, "--bands", 5, 4, 3, "--val-share", 0.5, "--val-out", tmp_path / "val")
    assert len(images) == 2 and read_index(tmp_path / "out").pixels.rgb == (5, 4, 3)
    assert all(np.array_equal(x.values, scenes[n][..., [4, 3, 2]]) for n, x in images.items())


@pytest.mark.parametrize("pattern", ["pN_{}.tif", "pN/{}.tif"])
def test_a_scene_of_band_files_has_one_mask(tmp_path, pattern):
    expected = {}
    for n in range(2):
        values = scene(tmp_path / "in/images", pattern.replace("N", str(n)), SENTINEL, n)
        save(tmp_path / f"in/masks/p{n}.png", (values[..., 1] > 2000).astype(np.uint8))
        expected[f"images/p{n}.tif"] = values
    images = shard(tmp_path, kind="segmentation")
    assert images.keys() == expected.keys()
    assert all(np.array_equal(images[name].values, values) for name, values in expected.items())
