"""Exports of encoders that have a pixel format."""

import json

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
import transformers

import outrigger
from outrigger.export.raw_input import preparing_code
from outrigger.models.encoder_spec import EncoderSpec
from outrigger.models.encoders import build_encoder
from outrigger.models.network import Network
from outrigger.models.pretrained.loading import architecture_for, load_pretrained
from outrigger.models.pretrained.sources import find_weights
from outrigger_data.images.measurements import Measurement
from support.measured_sets import sharded, write_measured_run, write_scenes
from support.weight_samples import card_code, pixel_format, write_run

BANDS = pixel_format(nodata=300.0)
MR = pixel_format(1, None, scale="image", range=None)


def assert_the_card_reproduces_embed(run, folder, pixels, format):
    out = outrigger.export(run, folder / "out", format=format)
    assert json.loads((out / "config.json").read_text())["outrigger"]["version"] == 3
    assert find_weights(str(out)).spec.trained_on == pixels
    scenes = write_scenes(folder / "scenes", pixels.measured, count=2)
    embedded = outrigger.embed(run, shards := sharded(scenes), workers=0)
    again = outrigger.embed(out, shards, workers=0)
    np.testing.assert_allclose(again["features"], embedded["features"], atol=1e-5)
    exec(card_code(out), scope := {})
    output = scope["model"](scope["prepare"](tifffile.imread(scenes / embedded["sources"][0])))
    features = getattr(output, "pooler_output", output)[0].detach()
    np.testing.assert_allclose(features, embedded["features"][0], atol=1e-4)
    return scope["model"]


@pytest.mark.parametrize(
    ("format", "arch", "pixels"),
    [
        ("timm", "test_vit", BANDS),
        ("timm", "test_resnet", MR),
        ("timm", "test_resnet", BANDS.keeping((4, 3, 2))),
        ("torchvision", "torchvision:squeezenet1_1", BANDS.keeping((8, 1))),
        ("transformers", "test_resnet", BANDS),
    ],
)
def test_the_cards_code_reproduces_embed(tmp_path, format, arch, pixels):
    run = write_measured_run(tmp_path / "run", pixels, arch)
    assert_the_card_reproduces_embed(run, tmp_path, pixels, format)


def test_the_cards_code_finds_a_fill_value_that_float32_rounds():
    pixels = pixel_format(1, None, dtype="float32", nodata=9999.9)
    exec("\n".join(preparing_code(EncoderSpec("resnet18", 8), pixels, 1)), scope := {})
    assert np.isnan(scope["bands_of"](np.full((8, 8), 9999.9, np.float32))).all()


@pytest.mark.parametrize("family", ["ViT", "PoolFormer"])  # timm has a twin of only the first
def test_a_model_from_transformers_goes_back_with_its_channels(tmp_path, family):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    if family == "PoolFormer":
        shape = {"hidden_sizes": [4] * 4, "depths": [1] * 4}
    config = getattr(transformers, f"{family}Config")(**shape)
    transformers.AutoModel.from_config(config).save_pretrained(source := str(tmp_path / "source"))
    arch, arguments = architecture_for(source, "resnet50", False)
    student = Network(build_encoder(arch, 32, model_args=arguments, pixels=BANDS))
    load_pretrained(source, arch, student, None)
    run = write_run(tmp_path / "run", student)
    if family == "PoolFormer":  # which has no pooler
        out = outrigger.export(run, tmp_path / "out", format="transformers")
        model = transformers.AutoModel.from_pretrained(out)
    else:
        model = assert_the_card_reproduces_embed(run, tmp_path, BANDS, "transformers")
    assert (type(model.config), model.config.num_channels) == (type(config), 13)


@pytest.mark.parametrize("pixels", [BANDS.keeping((9, 4, 3, 2)), MR])
def test_onnx_takes_the_measured_values(tmp_path, pixels):
    run = write_measured_run(tmp_path / "run", pixels)
    out = outrigger.export(run, tmp_path / "out", format="onnx")
    session, encoder = onnxruntime.InferenceSession(out / "model.onnx"), outrigger.load(run)
    assert [one.name for one in session.get_inputs()] == ["pixel_values"]
    assert "| Band | Colour |" in (out / "README.md").read_text()
    values = np.random.default_rng(0).integers(0, 4000, (3, 40, 48, pixels.measured)).astype("f4")
    values[0, :9], values[1, :5], values[2] = np.nan, pixels.nodata or -9999, 7
    mean, std = (np.array(encoder.pretrained_cfg[name], "f4") for name in ("mean", "std"))
    for whole in [None] if pixels.range else [None, ((5, 9000),)]:
        levels = np.stack([pixels.levels(Measurement(one, volume_range=whole)) for one in values])
        expected = encoder(torch.tensor((levels / 255 - mean) / std).permute(0, 3, 1, 2))
        feed = {"ranges": np.array(whole, "f4")} if whole else {}
        (features,) = session.run(None, feed | {"pixel_values": values.transpose(0, 3, 1, 2)})
        np.testing.assert_allclose(features, expected.detach(), atol=1e-4)
