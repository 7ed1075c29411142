"""The module that `load` returns: its preprocessing, and its use as any function's model."""

import copy
import json
import pickle

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import outrigger
from outrigger.runtime.distributed import collectives
from support.labelled_sets import write_model, write_set


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def noise(*shape, top=256):
    return np.random.default_rng(shape).integers(0, top, shape).astype(np.min_scalar_type(top - 1))


def assert_preprocessed_as_embedded(encoder, shards, folder, readers):
    embedded = outrigger.embed(encoder, shards, workers=0)
    preprocess = pickle.loads(pickle.dumps(encoder.preprocess))  # as for a DataLoader's workers
    for read in readers:
        pixels = torch.stack([preprocess(read(folder / name)) for name in embedded["sources"]])
        torch.testing.assert_close(encoder(pixels), torch.from_numpy(embedded["features"]))


def test_preprocessing_is_what_embed_applies(model, tmp_path):
    (folder := tmp_path / "images").mkdir()
    (turned := Image.Exif())[0x0112] = 6
    Image.fromarray(noise(50, 90, 3)).save(folder / "turned.jpg", exif=turned)
    Image.fromarray(noise(70, 41, 4)).save(folder / "transparent.png")
    Image.fromarray(noise(20, 25)).save(folder / "grey.png")
    Image.fromarray(noise(40, 40, 3)).convert("CMYK").save(folder / "print.tif")
    shards = outrigger.shard(folder, tmp_path / "shards", progress=False)
    encoder = outrigger.load(model, cropsize=32, mean=(0.1, 0.2, 0.3), std=0.4, device="cpu")
    assert_preprocessed_as_embedded(
        encoder, shards, folder, [str, Image.open, type(folder).read_bytes]
    )
    assert encoder.preprocess(noise(20, 25)).equal(encoder.preprocess(folder / "grey.png"))
    with pytest.raises(outrigger.UserError, match="cannot read this Tensor"):
        encoder.preprocess(torch.zeros(3, 8, 8))


def test_preprocessing_picks_and_scales_bands_as_a_models_8_bit_shards_did(model, tmp_path):
    (folder := tmp_path / "scenes").mkdir()
    tifffile.imwrite(folder / "a.tif", noise(40, 50, 6, top=4000), planarconfig="contig")
    shards = outrigger.shard(folder, tmp_path / "shards")
    file = outrigger.export(model, tmp_path / "export", cropsize=32) / "config.json"
    config = json.loads(file.read_text())
    config["outrigger"]["encoder"]["scaling"] = {
        "bands": [5, 1, 2],
        "range": [[9, 3000]] * 3,
        "nodata": None,
    }
    file.write_text(json.dumps(config))
    assert_preprocessed_as_embedded(outrigger.load(file.parent), shards, folder, [str])


@pytest.mark.parametrize("arch", ["test_resnet", "test_vit"])
def test_a_module_is_used_with_its_present_weights_and_left_as_it_was(arch, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model(arch), tmp_path / "m", safe_serialization=True)
    data, encoder = write_set(tmp_path / "set", 9), outrigger.load(tmp_path / "m", cropsize=32)
    start = outrigger.embed(encoder, data, workers=0)
    pixels = torch.randn(4, 3, 32, 32)
    encoder.train()(pixels).square().sum().backward()
    torch.optim.Adam(encoder.parameters(), 0.01).step()
    before = copy.deepcopy(encoder.double())

    out = outrigger.export(encoder, tmp_path / "out")
    embedded = outrigger.embed(encoder, data, workers=0)
    score = outrigger.evaluate(encoder, data, data, workers=0)
    exported = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    torch.testing.assert_close(exported(pixels), copy.deepcopy(before).float().eval()(pixels))
    assert np.array_equal(embedded["features"], outrigger.embed(out, data, workers=0)["features"])
    assert not np.allclose(embedded["features"], start["features"], atol=1e-3)
    name = f"a {type(encoder).__name__} module"
    assert score == outrigger.evaluate(out, data, data, workers=0) | {"model": name}

    torch.testing.assert_close(encoder.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert encoder.training and all(one.requires_grad for one in encoder.parameters())


def test_a_module_with_other_layers_than_its_architectures_is_refused(model, tmp_path):
    encoder = outrigger.load(model)
    encoder.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(outrigger.UserError, match=r"^the module does not fit .*adapter\.weight"):
        outrigger.export(encoder, tmp_path / "out")


def loaded_on_a_gpu(model, folder):
    device = collectives.device()
    encoder = outrigger.load(model, device=device)
    assert {one.device.type for one in encoder.parameters()} == {device.type} != {"cpu"}
    out = outrigger.export(encoder, folder / f"out{collectives.rank()}")
    assert next(encoder.parameters()).device.type == device.type
    torch.testing.assert_close(outrigger.load(out).state_dict(), outrigger.load(model).state_dict())


def test_load_takes_a_device_and_the_module_stays_there(on_gpus, model, tmp_path):
    on_gpus(loaded_on_a_gpu, model, tmp_path)
