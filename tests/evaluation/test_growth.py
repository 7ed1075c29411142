"""What must not grow with the longest path or the number of classes."""

import sys
import zipfile

import numpy as np
import torch

from outrigger.cli import embed
from outrigger.evaluation import embeddings, knn
from outrigger.evaluation.features import Features
from outrigger.runtime.launch import job
from outrigger_data.shards.writer import Sample, write_dataset
from support.capped import capped
from support.foreign_tars import picture, write_tar
from support.labelled_sets import write_model


def embed_with(*flags):
    embeddings.NOTABLE_PADDING = 100_000_000
    return embed.main(["model", "--output", "f.npz", "--cropsize", "8", "-j", "0", *flags])


def test_one_long_source_costs_neither_disk_nor_memory(tmp_path):
    write_model(tmp_path / "model")
    sources = [*(f"é/{n}.png" for n in range(99)), "x" * 300_000]  # 120 MB, once padded
    write_dataset([Sample((picture(0),), ("png",), None, s) for s in sources], tmp_path / "set")
    code, said = capped(tmp_path, embed_with, "--data", "set", megabytes=100)
    assert code == 0, said
    assert "sources has 300,000 characters, so numpy.load will need 120.0 MB" in said
    assert (tmp_path / "f.npz").stat().st_size < 200_000
    assert np.load(tmp_path / "f.npz")["sources"].tolist() == sources
    with zipfile.ZipFile(tmp_path / "f.npz") as archive:  # so they can still be mapped
        assert archive.getinfo("features.npy").compress_type == zipfile.ZIP_STORED


def test_a_null_source_is_empty(tmp_path):
    write_model(tmp_path / "model")
    fields = {"0.png": picture(0), "0.json": b'{"url": null}', "1.png": picture(1), "1.json": b"{"}
    code, said = capped(tmp_path, embed_with, "--data", str(write_tar(tmp_path / "a.tar", fields)))
    assert code == 0 and "2 samples record no source" in said
    assert np.load(tmp_path / "f.npz")["sources"].tolist() == ["", ""]


def score_many_classes(classes=21_000):
    """Each query has an exact twin in the bank, and half of them have the twin's label."""
    values, names = torch.eye(100), list(map(str, range(classes)))
    labels, twins = torch.arange(100) * 210, torch.arange(2000) % 100
    train = Features(values, labels, torch.arange(100), names)
    val = Features(values[twins], labels[twins] + twins % 2, torch.arange(2000), names)
    job.run_alone(lambda: print(knn.knn_accuracy(train, val, classes), file=sys.stderr))


def test_knn_does_not_hold_a_vote_for_every_query_and_class(tmp_path):
    code, said = capped(tmp_path, score_many_classes, megabytes=200)  # they would take 336 MB
    assert code == 0 and "top1=50.0, top5=50.0, samples=2000" in said, said
