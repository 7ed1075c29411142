"""The pixel format that is settled for each kind of model, on each kind of data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

import outrigger
from outrigger.data.dataset import Dataset
from outrigger.data.dataset_format import data_format
from outrigger.data.pixel_formats import for_evaluation, for_training
from outrigger.evaluation.view_matching import ViewMatching
from outrigger.methods.schedules import Length
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.input_bands import selection_for_frozen
from outrigger.training.monitoring.knn_monitor import KnnMonitor
from outrigger.training.recipes import resolve
from outrigger.training.training_data import fit_to_data
from outrigger_data.errors import UserError
from outrigger_data.images.pixel_format import PixelChoices
from outrigger_data.images.scaling import Scaling
from support.labelled_sets import write_set
from support.measured_sets import sharded, write_measured_run, write_scenes
from support.paths import ROOT
from support.weight_samples import pixel_format

NO_FLAGS = PixelChoices()
OLD = ROOT / "tests/stored/v2/scenes"
"""Bands 4, 3 and 2, scaled to 8 bits."""
DEEP_RGB = pixel_format(3, (1, 2, 3), range=((300.0, 3000.0),) * 3)
SHALLOW_RGB = replace(DEEP_RGB, dtype="uint8", range=((0.0, 255.0),) * 3)


def write_images(folder, images):
    folder.mkdir()
    for number, values in enumerate(images):
        tifffile.imwrite(folder / f"{number}.tif", values, planarconfig="contig")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    sharded(write_scenes(folder / "all"), rgb=(4, 3, 2))
    sharded(write_scenes(folder / "infrared"), bands=(8, 4, 3))
    sharded(write_scenes(folder / "rgb", bands=3))
    sharded(write_scenes(folder / "four", bands=4))
    noise = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    sharded(write_images(folder / "aerial", noise), nodata=255)
    return folder


@pytest.fixture
def data(folder):
    return lambda *names: Dataset([n if n is OLD else folder / f"{n}.shards" for n in names])


@pytest.mark.parametrize(
    ("model", "name"),
    [(DEEP_RGB, "aerial"), (Scaling(None, DEEP_RGB.range), "aerial"), (SHALLOW_RGB, "rgb")],
)
def test_no_range_passes_between_8_bit_and_deeper_images(data, model, name):
    images = data(name)
    expected = images.read_as(images.sets[0].pixels).read(0).images[0]
    for format in (for_training(model, images, NO_FLAGS), for_evaluation(model, images)):
        np.testing.assert_allclose(images.read_as(format).read(0).images[0], expected, atol=1e-3)


def test_an_8_bit_model_of_four_bands_has_no_range_for_deeper_data(data):
    model = pixel_format(4, None, dtype="uint8", range=((0.0, 255.0),) * 4)
    own = data("four").sets[0].pixels
    assert for_training(model, data("four"), NO_FLAGS).range == own.range
    assert selection_for_frozen(EncoderSpec("resnet18", 32).taking(model), own, "it") is None
    with pytest.raises(UserError, match=r"4 bands of 8 bits, and .* has uint16"):
        for_evaluation(model, data("four"))


def test_data_outside_the_models_range_is_refused(data):
    model = replace(DEEP_RGB, range=((0.0, 1.0),) * 3)
    with pytest.raises(UserError, match="would be blank"):
        for_evaluation(model, data("rgb"))
    with pytest.raises(UserError, match=r"would be blank.*--range"):
        for_training(model, data("rgb"), NO_FLAGS)
    assert for_training(model, data("rgb"), PixelChoices(range=((0, 9),))).range == ((0, 9),) * 3


def test_flags_that_name_further_bands_widen_any_model(data):
    model = pixel_format().keeping((5, 6, 7, 8))
    assert for_training(model, data("all"), NO_FLAGS).bands == model.bands
    more = PixelChoices(bands=(5, 6, 7, 8, 9))
    assert for_training(model, data("all"), more).bands == more.bands
    assert for_training(model, data("all"), PixelChoices(rgb=(4, 3, 2))).rgb_channels == (3, 2, 1)


def test_an_old_grey_or_rgb_scaling_is_not_for_another_instrument(data):
    ct = Scaling(None, ((-1000.0, 400.0),) * 3)
    assert for_evaluation(ct, data("all")) == data("all").sets[0].pixels.keeping((4, 3, 2))
    assert for_evaluation(ct, data("rgb")).range == ct.range


def test_nothing_is_scaled_otherwise_than_the_old_shards_beside_it(data):
    old, rgb = data(OLD).sets[0].scaling, PixelChoices(bands=(4, 3, 2))
    assert for_evaluation(None, data("all"), data(OLD)).range == old.range
    assert for_evaluation(None, data(OLD, "all")).range == old.range
    assert for_training(None, data(OLD, "all"), rgb).range == old.range
    for settle in (
        lambda: for_evaluation(None, data(OLD), data("infrared")),
        lambda: for_training(None, data(OLD, "infrared"), NO_FLAGS),
        lambda: for_training(None, data(OLD, "all"), replace(rgb, range=((0, 900),))),
        lambda: for_training(None, data(OLD, "all"), replace(rgb, scale="image")),
        lambda: for_training(None, data(OLD), PixelChoices(range=((0, 900),))),
    ):
        with pytest.raises(UserError, match="was scaled to 8 bits"):
            settle()


def test_old_shards_scaled_otherwise_than_a_frozen_teacher_are_refused(data, tmp_path):
    teacher = write_measured_run(tmp_path / "run", pixel_format().keeping((4, 3, 2)))
    values = {"method": "distill", "distill": str(teacher), "data": OLD, "output_dir": tmp_path}
    with pytest.raises(UserError, match="otherwise than the teacher"):
        fit_to_data(resolve(values), data(OLD))


def test_embeddings_of_old_shards_give_their_range(folder, data, tmp_path):
    model, file = write_measured_run(tmp_path / "run", None), tmp_path / "old.npz"
    outrigger.embed(model, OLD, workers=0, output=file)
    about = outrigger.embed(model, folder / "all.shards", workers=0, range_from=file)["about"]
    assert about["pixels"]["range"] == data(OLD).sets[0].scaling.to_dict()["range"]


def test_each_set_of_a_mix_keeps_the_nodata_that_it_was_sharded_with(tmp_path):
    values = np.random.default_rng(0).integers(200, 1500, (2, 8, 8, 4), np.uint16)
    sets = []
    for fill in (8000, 9000):
        values[:, :3] = fill
        sets.append(sharded(write_images(tmp_path / str(fill), values), nodata=fill))
    mix = Dataset(sets)
    format = data_format(mix, NO_FLAGS)
    assert max(high for _, high in format.range) < 1500
    assert not any(mix.read_as(format).read(n).images[0][:3].any() for n in range(len(mix)))


def test_the_survey_meets_a_small_set_between_others(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("outrigger.data.dataset_format.IMAGES", 2)
    mix = Dataset(
        [write_set(tmp_path / "a", 3), folder / "all.shards", write_set(tmp_path / "b", 4)]
    )
    assert data_format(mix, PixelChoices(bands=(4, 3, 2))).bands == (4, 3, 2)


def monitored_formats(data, val, is_settled):
    """Return those of the kNN score's neighbours and queries, and where the neighbours are from."""
    data = Dataset([data])
    data = data.read_as(data.sets[0].pixels) if is_settled else data
    settings = resolve({"data": "unused", "val_data": val, "output_dir": "unused"})
    monitor = KnnMonitor(SimpleNamespace(settings=settings), data, Length(4, 2))
    return monitor.neighbours[0].pixels, monitor.queries[0].pixels, monitor.source


def test_an_old_run_scores_lossless_shards_in_its_own_scaling(ranks, folder, data):
    ((_, queries, source),) = ranks(1)(monitored_formats, OLD, folder / "all.shards", False)
    assert (queries.range, source) == (data(OLD).sets[0].scaling.range, "the training data")


def test_a_runs_neighbours_are_scaled_as_its_queries(ranks, folder):
    sets = folder / "rgb.shards", folder / "infrared.shards"
    ((neighbours, queries, source),) = ranks(1)(monitored_formats, *sets, True)
    assert neighbours == queries and "another instrument" in source


def matched_by_band_means(shards):
    scenes = Dataset([shards])
    views = ViewMatching(scenes.read_as(scenes.sets[0].pixels), 8)
    return views.score(lambda batch: batch.mean(dim=(1, 2)).round(), 64)


def test_the_spectrum_alone_does_not_pair_two_views(ranks, tmp_path):
    random = np.random.default_rng(0)
    values = random.integers(500, 2500, (32, 1, 1, 13)) + random.integers(0, 99, (32, 8, 8, 13))
    shards = sharded(write_images(tmp_path / "scenes", values.astype(np.uint16)))
    assert ranks(1)(matched_by_band_means, shards)[0] < 20


def test_the_range_that_shards_were_given_does_not_matter_to_a_model(tmp_path):
    told = Dataset([sharded(write_scenes(tmp_path / "told", bands=3), range=(9000, 9999))])
    model = replace(told.sets[0].pixels, range=((0.0, 3000.0),) * 3)
    assert for_evaluation(model, told) == model
    assert for_training(model, told, NO_FLAGS).range == model.range
