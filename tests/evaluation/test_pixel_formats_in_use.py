"""`eval`, `embed`, `visualize` and `preprocess` on multispectral images."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from pydicom import examples

import outrigger
from outrigger.cli.main import main
from outrigger.evaluation.preprocessing import read_for_model
from outrigger.models.encoder_spec import EncoderSpec
from outrigger_data.images.pixel_format import PixelChoices
from support.labelled_sets import write_set
from support.measured_sets import sharded, write_measured_run, write_scenes
from support.weight_samples import pixel_format, write_timm_folder

BANDS = pixel_format()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bands")
    sharded(write_scenes(folder / "train", count=44))
    sharded(write_scenes(folder / "dim", gain=0.5))
    sharded(write_scenes(folder / "four", bands=4))
    write_measured_run(folder / "own", BANDS)
    write_measured_run(folder / "rgb", None)
    return folder


def embed(model, data, **flags):
    return outrigger.embed(model, data, workers=0, **flags)


def assert_preprocessed_alike(encoder, embedded, scenes):
    for read in (str, tifffile.imread):
        pixels = [encoder.preprocess(read(scenes / name)) for name in embedded["sources"]]
        torch.testing.assert_close(encoder(torch.stack(pixels)), torch.tensor(embedded["features"]))


def test_a_model_applies_its_own_format(folder):
    encoder = outrigger.load(folder / "own")
    embedded = embed(encoder, folder / "dim.shards")
    assert embedded["about"]["pixels"] == BANDS.to_dict()
    assert_preprocessed_alike(encoder, embedded, folder / "dim")
    train = folder / "train.shards"
    assert outrigger.evaluate(folder / "own", train, train, workers=0)["top1"] == 100


def test_other_bands_and_other_ranges_than_the_models_are_refused(folder, tmp_path):
    for data, flags, message in [
        (folder / "four.shards", {}, "takes 13 bands, and .* has 4 bands"),
        (write_set(tmp_path / "photos", 3), {}, "takes 13 bands, and .* has 8-bit RGB photos"),
        (folder / "dim.shards", {"range": (0, 9)}, "has bands and ranges of its own"),
    ]:
        with pytest.raises(outrigger.UserError, match=message):
            embed(folder / "own", data, **flags)
    with pytest.raises(outrigger.UserError, match="takes 13 bands, and this image has 4 bands"):
        outrigger.load(folder / "own").preprocess(np.ones((8, 8, 4), np.float32))


def test_a_model_without_a_format_takes_the_training_sets(folder, tmp_path):
    model, train, dim = folder / "rgb", folder / "train.shards", folder / "dim.shards"
    with pytest.raises(outrigger.UserError, match=r"takes RGB, and .* has 13 bands; add rgb"):
        embed(model, train)
    first = embed(model, train, rgb=(13, 3, 2), output=(file := tmp_path / "train.npz"))
    pixels = first["about"]["pixels"]
    assert pixels["bands"] == [13, 3, 2]
    assert outrigger.evaluate(model, train, dim, rgb=(13, 3, 2), workers=0)["pixels"] == pixels
    assert embed(model, dim, rgb=(13, 3, 2))["about"]["pixels"]["range"] != pixels["range"]
    second = embed(model, dim, range_from=file)
    assert second["about"]["pixels"]["range"] == pixels["range"]
    assert_preprocessed_alike(outrigger.load(model, range_from=file), second, folder / "dim")


def test_an_older_models_range_is_only_for_images_of_its_bands_and_depth(folder, tmp_path):
    scaling = {"bands": [4, 3, 2], "range": [[0, 2550]] * 3, "nodata": None}
    spec = EncoderSpec("resnet18", 32, scaling=scaling)
    scene, photo, aerial = folder / "dim/a/0.tif", tmp_path / "0.png", tmp_path / "0.tif"
    values = np.random.default_rng(0).integers(0, 256, (8, 8, 4), np.uint8)
    Image.fromarray(values[..., :3]).save(photo)
    tifffile.imwrite(aerial, values, photometric="minisblack", planarconfig="contig")
    for file, expected in [
        (scene, tifffile.imread(scene)[..., [3, 2, 1]] / 10),
        (photo, values[..., :3]),
        (aerial, values[..., [3, 2, 1]]),
    ]:
        np.testing.assert_allclose(
            read_for_model(file, spec, PixelChoices()).pixels, expected, 1e-6
        )


@pytest.mark.parametrize("bands", [1, 4])
def test_an_outside_model_takes_data_with_as_many_bands(tmp_path, bands):
    write_timm_folder(tmp_path / "model", "test_resnet", in_chans=bands)
    shards = sharded(write_scenes(tmp_path / "scenes", bands))
    encoder = outrigger.load(tmp_path / "model", cropsize=32, range_from=shards)
    assert_preprocessed_alike(encoder, embed(encoder, shards), tmp_path / "scenes")


def test_dense_evaluation_sees_every_band(folder, tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for number in range(4):
        mask = np.rot90(np.arange(64 * 64).reshape(64, 64) >= 32 * 64, number).astype(np.uint8)
        values = np.full((64, 64, 13), 500, np.uint16)
        values[..., -1] += 2000 * mask.astype(np.uint16)
        tifffile.imwrite(tmp_path / f"images/{number}.tif", values, planarconfig="contig")
        Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
    shards, sheet = tmp_path / "shards", tmp_path / "sheet.png"
    outrigger.shard(tmp_path, shards, kind="segmentation", progress=False, workers=0)
    flags = {"kind": "dense", "cropsize": 256, "preview": sheet, "workers": 0}
    assert outrigger.evaluate(folder / "own", shards, shards, **flags)["miou"] > 90
    assert sheet.exists()


@pytest.mark.parametrize(
    ("model", "flags"), [("own", []), ("own", ["--pca"]), ("rgb", ["--rgb", 4, 3, 2])]
)
def test_visualize_draws_on_a_scene(folder, tmp_path, model, flags):
    words = "visualize", folder / model, folder / "dim/a/0.tif", "--cropsize", 96, *flags
    assert main([*map(str, words), "--output-dir", str(tmp_path)]) == 0
    (picture,) = tmp_path.iterdir()
    assert np.array(Image.open(picture)).shape == (40, 52, 3)


def test_preprocess_reads_a_dicom_file_in_hounsfield_units(tmp_path):
    own = pixel_format(1, None, range=((-1000, 400),))
    preprocess = outrigger.load(write_measured_run(tmp_path, own)).preprocess
    units = examples.ct.pixel_array + int(examples.ct.RescaleIntercept)
    assert preprocess(examples.get_path("ct")).equal(preprocess(units))
