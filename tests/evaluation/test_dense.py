import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

import outrigger
from outrigger.data.dataset import Dataset
from outrigger.evaluation import dense
from outrigger.evaluation.labels import match_mask_classes
from outrigger.evaluation.patch_features import Bank, PatchEncoder
from outrigger.models.network import Network
from outrigger.models.pretrained.loading import load_model
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError
from support.jobs import in_fresh_process, on_hosts
from support.labelled_sets import write_model, write_set
from support.segmented_sets import COLOURS, scenes, write_scenes

SIZE, TRAIN, VAL = 64, 21, 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    write_model(folder / "model")
    write_scenes(folder / "train", TRAIN)
    write_scenes(folder / "val", VAL, seed=1, classes=("road", "car", "sky", "tree"))
    return folder


def small_model(folder):
    return load_model(str(folder / "model"), cropsize=SIZE, output_stride=8)


def evaluate(folder, train="train", most_bytes=1 << 30, protocol=dense.nearest_neighbours):
    encoder, train, val = small_model(folder), Dataset([folder / train]), Dataset([folder / "val"])
    network = Network(encoder).eval().to(collectives.device())
    cells = PatchEncoder(network, match_mask_classes(train, val), batch_size=4, workers=0)
    with pytest.MonkeyPatch.context() as patch:  # so that every loop runs several times
        for name, value in (("QUERY_CHUNK", 100), ("BANK_CHUNK", 500), ("UPSAMPLED_VALUES", 4000)):
            patch.setattr(dense, name, value)
        bank = cells.bank(train, range(len(train)), most_bytes)
        scores = dense.score(cells, protocol(bank), val, range(len(val)), examples=5)
    return scores, Bank(bank.features.cpu(), bank.shares.cpu(), bank.sampled, bank.corrupt)


@torch.no_grad()
def by_the_protocol(folder):
    """With full matrices, and scikit-learn's IoU."""
    encoder = small_model(folder)
    mean, std = (torch.tensor(values) for values in (encoder.spec.mean, encoder.spec.std))

    def cells(pixels):
        small = np.array(Image.fromarray(pixels).resize((SIZE, SIZE), Image.Resampling.BILINEAR))
        inputs = ((torch.from_numpy(small) / 255 - mean) / std).permute(2, 0, 1)[None]
        return F.normalize(encoder.module.forward_features(inputs)[0].flatten(1).T)

    def shares(mask):
        small = F.interpolate(torch.tensor(mask)[None, None].float(), SIZE, mode="nearest-exact")
        planes = torch.cat([small == number for number in range(3)], dim=1)
        return F.avg_pool2d(planes.float(), 8)[0].flatten(1).T

    bank = torch.cat([cells(pixels) for pixels, _ in scenes(TRAIN, 0)])
    labels = torch.cat([shares(mask) for _, mask in scenes(TRAIN, 0)])
    bank, labels = bank[labels.any(1)], F.normalize(labels[labels.any(1)], p=1)
    truth, said = [], []
    for pixels, mask in scenes(VAL, 1):
        nearest, places = (cells(pixels) @ bank.T).topk(30)
        votes = ((nearest / 0.02).softmax(1)[..., None] * labels[places]).sum(1)
        whole = F.interpolate(votes.T.reshape(1, 3, 8, 8), mask.shape, mode="bilinear")
        truth += mask[mask >= 0].tolist()
        said += whole[0].argmax(0).numpy()[mask >= 0].tolist()
    accuracy = 100 * np.equal(truth, said).mean()
    return 100 * jaccard_score(truth, said, average=None), accuracy, len(bank)


def test_dense_knn_follows_the_protocol_on_any_ranks_and_device(ranks, on_gpus, folder):
    ious, accuracy, cells = by_the_protocol(folder)
    assert 40 < ious.mean() < 95
    for group in (ranks(1), ranks(3), on_gpus):
        for scores, bank in group(evaluate, folder):
            assert (len(bank.features), bank.sampled, len(scores.examples)) == (cells, False, 5)
            expected = dict(zip(COLOURS, [*ious, None], strict=True))
            assert scores.class_iou == pytest.approx(expected, abs=0.05)
            assert scores.miou == pytest.approx(ious.mean(), abs=0.05)
            assert scores.pixel_accuracy == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("most_bytes", [80_000, 4000])
def test_past_its_bound_the_bank_is_one_sample_on_any_ranks(ranks, folder, most_bytes):
    (_, alone), (_, shared) = (
        ranks(n)(evaluate, folder, most_bytes=most_bytes)[-1] for n in (1, 2)
    )
    assert alone.sampled
    assert most_bytes / 2 < alone.features.nbytes + alone.shares.nbytes <= most_bytes
    assert torch.equal(alone.features, shared.features) and torch.equal(alone.shares, shared.shares)


def probe_of(bank):
    return dense.linear_probe(bank)(bank.features).detach().softmax(dim=1)


def test_the_probe_is_scikit_learns_logistic_regression(ranks):
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (600,), generator=random)
    features = torch.randn(600, 5, generator=random) + torch.eye(3, 5)[labels] + 2
    standard = (features - features.mean(0)) / features.std(0, correction=0)
    oracle = LogisticRegression(C=1 / (600 * dense.PROBE_DECAY), tol=1e-8).fit(standard, labels)
    bank = Bank(features, F.one_hot(labels).float(), sampled=False, corrupt=0)
    for found in ranks(2)(probe_of, bank):
        np.testing.assert_allclose(found, oracle.predict_proba(standard), atol=2e-3)


def test_the_probe_segments_on_a_gpu_as_on_the_cpu(ranks, on_gpus, folder):
    cpu, gpu = (g(evaluate, folder, protocol=dense.linear_probe)[0][0] for g in (ranks(1), on_gpus))
    assert cpu.miou > 40
    assert gpu.miou == pytest.approx(cpu.miou, abs=1)


def test_a_corrupt_image_is_left_out_with_its_mask(ranks, folder):
    write_scenes(folder / "rotten", TRAIN, corrupt=range(0, TRAIN, 4))
    whole, (_, part) = ranks(2)(evaluate, folder)[0][1], ranks(2)(evaluate, folder, "rotten")[0]
    assert part.corrupt == 6
    same = torch.cdist(part.features, whole.features).argmin(dim=1)
    assert torch.equal(part.shares, whole.shares[same])


def test_sets_that_cannot_be_compared_are_refused(folder, tmp_path):
    plain, val = Dataset([write_set(tmp_path / "plain", 3)]), Dataset([folder / "val"])
    with pytest.raises(UserError, match=r"--train-data .* has no masks; .* shard segmentation"):
        match_mask_classes(plain, val)
    other = Dataset([write_scenes(tmp_path / "other", 2)])
    other.sets[0].classes[:] = "0123"
    with pytest.raises(UserError, match=r"lacks: 'road'.* the same --classes"):
        match_mask_classes(other, val)


def command(*words):
    data = "--train-data train --val-data val --cropsize 64 --output-stride 8 -j 0"
    assert outrigger.main(["eval", "dense", "model", *data.split(), *words]) == 0


def test_the_command_prints_each_class_and_draws_predictions(folder):
    in_fresh_process(folder, on_hosts(2), command, "--json", "--preview", "sheet.png")
    result = json.loads((folder / "output").read_text().splitlines()[-1])
    assert result["miou"] == pytest.approx(by_the_protocol(folder)[0].mean(), abs=0.05)
    assert (result["val_samples"], result["class_iou"]["car"]) == (VAL, None)
    assert Image.open(folder / "sheet.png").height > VAL * 280
    in_fresh_process(folder, on_hosts(1), command, "--protocol", "linear")
    assert "dense linear probe: mIoU" in (printed := (folder / "output").read_text())
    assert printed.splitlines()[-1].split() == ["-", "car"]
