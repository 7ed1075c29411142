"""Exports of fine-tuned models hold the head and the class names."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image

import outrigger
from outrigger.models.encoders import noise
from outrigger.models.pretrained.loading import load_model
from support.task_runs import random_network, write_task_run
from support.weight_samples import pixel_format

CLASSES = ["cat", "007", "dög"]


@pytest.mark.parametrize(
    ("kind", "arch"),
    [
        ("classification", "test_vit"),
        ("classification", "test_convnext"),
        ("segmentation", "test_resnet"),
    ],
)
@torch.no_grad()
def test_the_default_export_loads_whole_and_as_an_encoder(tmp_path, kind, arch):
    network, pixels = random_network(kind, CLASSES, arch), noise(3, 32, 2)
    out = outrigger.export(write_task_run(tmp_path / "run", network), tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["outrigger"]["version"] == 4
    whole, features = outrigger.load(out), network.encoder(pixels)
    assert whole.classes == CLASSES
    torch.testing.assert_close(whole(pixels), network.logits(pixels))
    torch.testing.assert_close(load_model(str(out)).module(pixels), features)
    theirs = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    if kind == "classification":
        assert theirs.pretrained_cfg["label_names"] == CLASSES
    torch.testing.assert_close(
        theirs(pixels), features if kind == "segmentation" else whole(pixels)
    )


def onnx_logits(run, folder, inputs):
    session = onnxruntime.InferenceSession(outrigger.export(run, folder / "model.onnx"))
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == CLASSES
    return session.run(["logits"], {"pixel_values": inputs})[0]


def test_onnx_classifies_as_predict_does(tmp_path):
    run = write_task_run(
        tmp_path / "run", random_network("classification", CLASSES, "test_vit", depth=1)
    )
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(image).save(file := tmp_path / "a.png")
    written = outrigger.predict(run, file, tmp_path / "out.csv", workers=0)
    (row,) = csv.DictReader(written.path.read_text("utf-8").splitlines())
    logits = onnx_logits(run, tmp_path, outrigger.load(run).preprocess(file)[None].numpy())
    confidence, number = torch.tensor(logits[0]).softmax(0).max(0)
    assert row["label"] == CLASSES[number]
    assert float(row["confidence"]) == pytest.approx(confidence.item(), abs=1e-5)


def test_onnx_segments_raw_values_as_predict_does(tmp_path):
    network = random_network("segmentation", CLASSES, "test_vit", pixel_format(), depth=1)
    values = np.random.default_rng(0).integers(0, 4000, (32, 32, 13), np.uint16)
    tifffile.imwrite(
        file := tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig"
    )
    network.head.classifier.weight.data *= 0.01  # or one class would win everywhere
    for layer in (network.head.classifier, network.head.refinement[2]):
        layer.bias.data.zero_()
    run = write_task_run(tmp_path / "run", network)
    outrigger.predict(run, file, tmp_path / "out", workers=0)
    mask = tifffile.imread(tmp_path / "out/a.tif")
    logits = onnx_logits(run, tmp_path, values.transpose(2, 0, 1)[None].astype(np.float32))
    assert len(np.unique(mask)) > 1
    np.testing.assert_array_equal(logits[0].argmax(0), mask)
