import json
from unittest import mock

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from outrigger.api.frozen_models import load_frozen
from outrigger.cli import eval as command
from outrigger.data.dataset import Dataset
from outrigger.data.evaluation_batches import RandomCrop
from outrigger.evaluation import augmented_probe, linear_probe
from outrigger.evaluation.features import Features
from outrigger.runtime.distributed import collectives
from outrigger_data.errors import UserError
from support.labelled_sets import write_model, write_set

CLASSES = list("abcdefgh")


def clusters(count, seed):
    """Overlapping classes, in features whose scales and means are far from 1 and 0."""
    centres = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(8, (count,), generator=random)
    values = centres[labels] + torch.randn(count, 6, generator=random)
    values = (values + 5) * torch.logspace(-0.5, 0.5, 6) * 1000
    return torch.cat([values, torch.zeros(count, 1)], dim=1), labels


def share(values, labels, classes=CLASSES):
    own = slice(collectives.rank(), None, collectives.world_size())
    return Features(values[own], labels[own], torch.arange(len(labels))[own], classes)


def grid(train, val, rates=(1e-5, 0.1), epochs=4):
    return linear_probe.grid_probe(share(*train), share(*val), rates, epochs)


def with_too_low_a_grid(train, val):
    with mock.patch.object(linear_probe, "RATES", (1e-9, 1e-8)):
        return grid(train, val, ()), grid(train, val, linear_probe.RATES)


def test_the_default_grid_is_widened_past_an_end_and_a_given_one_is_not(ranks):
    ((widened, given),) = ranks(1)(with_too_low_a_grid, clusters(1000, 1), clusters(100, 2))
    assert given.lr <= 1e-8 < widened.lr
    assert widened.held_out_top1[widened.lr] > given.held_out_top1[given.lr]


def test_the_grid_reaches_logistic_regression_and_is_the_same_on_two_ranks(ranks):
    train, val = clusters(2001, 1), clusters(1001, 2)
    oracle = LogisticRegression(max_iter=1000).fit(train[0] / 1000 - 5, train[1])
    (result,) = ranks(1)(grid, train, val)
    assert result.lr == 0.1
    assert result.accuracy.top1 == pytest.approx(
        100 * oracle.score(val[0] / 1000 - 5, val[1]), abs=1.5
    )
    assert result.accuracy.top1 < result.accuracy.top5 < 100
    assert result.accuracy.samples == 1001
    assert ranks(2)(grid, train, val) == [result, result]


def test_the_validation_labels_have_no_say_in_the_rate(ranks):
    train, (values, labels) = clusters(401, 1), clusters(201, 2)
    (right,) = ranks(1)(grid, train, (values, labels))
    (wrong,) = ranks(1)(grid, train, (values, (labels + 1) % 8))
    (renamed,) = ranks(1)(grid, train, (values, 7 - labels, CLASSES[::-1]))
    assert (wrong.lr, wrong.held_out_top1) == (right.lr, right.held_out_top1)
    assert wrong.accuracy.top1 < 15 < 50 < right.accuracy.top1
    assert renamed == right


def test_a_rate_that_diverges_is_never_reported_as_a_score(ranks):
    train, val = clusters(101, 1), clusters(11, 2)
    result, _ = ranks(2)(grid, train, val, (0.1, torch.inf), 1)
    assert (result.lr, result.held_out_top1[torch.inf]) == (0.1, None)
    with pytest.raises(UserError, match="diverged at every learning rate"):
        ranks(2)(grid, train, val, (torch.inf,), 1)


def test_a_tenth_of_each_class_is_held_out_and_never_fitted():
    labels = torch.tensor([0] * 70 + [1] * 20 + [2] * 10)
    fitted, held = linear_probe.hold_out(labels, torch.Generator())
    assert labels[held].bincount().tolist() == [7, 2, 1]
    assert sorted([*fitted.tolist(), *held.tolist()]) == list(range(100))
    with pytest.raises(UserError, match="9 sound samples"):
        linear_probe.hold_out(labels[:9], torch.Generator())


def test_seeds_rate_warms_up_from_the_base_rate_and_drops_at_60_and_80():
    rates = [
        augmented_probe.lr_at(epoch, 100, 30, 512) for epoch in (0, 1, 4, 5, 59, 60, 79, 80, 99)
    ]
    assert rates == pytest.approx([30, 36, 54, 60, 60, 6, 6, 0.6, 0.6])


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    write_model(folder / "model")
    train = write_set(folder / "train", 25, corrupt={3})
    val = write_set(folder / "val", 7, ("blue", "red"), seed=1)
    paths = folder / "model", "--train-data", train, "--val-data", val
    return ["linear", *map(str, paths), "--cropsize", "32", "-j", "0", "--json"]


def fit_beside_plain_pytorch(argv):
    args = command.parse(argv)
    encoder, (data,), _ = load_frozen(args, 4, args.crop_pct, Dataset(args.train_data))
    before = {name: tensor.clone() for name, tensor in encoder.network.state_dict().items()}
    probes, corrupt = augmented_probe.fit(encoder, data, 96, lr=3, epochs=2, batch=7)
    torch.testing.assert_close(encoder.network.state_dict(), before, rtol=0, atol=0)

    random, layer = torch.Generator().manual_seed(0), nn.Linear(96, 3)
    nn.init.zeros_(layer.bias)
    layer.weight.data = 0.01 * torch.randn(3, 96, generator=random)
    optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)
    for epoch, rate in enumerate((3, 3 + (3 * 7 / 256 - 3) / 5)):
        optimizer.param_groups[0]["lr"] = rate
        for batch in torch.randperm(25, generator=random).split(7):
            batch = batch[batch != 3]
            crops = [RandomCrop(32)(data.read(p).images[0], 25 * epoch + p) for p in batch.tolist()]
            values = encoder.network.features(torch.stack([torch.tensor(c) for c in crops]))
            optimizer.zero_grad()
            nn.functional.cross_entropy(layer(values), batch % 3).backward()
            optimizer.step()
    return probes.layers.get(0), list(layer.parameters()), corrupt


@pytest.mark.parametrize("size", [1, 2])
def test_seeds_probe_is_plain_sgd_on_new_crops_and_leaves_the_encoder_alone(ranks, flags, size):
    ours, expected, corrupt = ranks(size)(fit_beside_plain_pytorch, flags)[0]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    assert corrupt == 1


@pytest.mark.parametrize(
    "more", [("-e", "3", "-b", "8"), ("--protocol", "seed", "-e", "12", "-b", "25", "--lr", "3")]
)
def test_the_command_learns_the_colours_alike_on_one_and_two_ranks(ranks, flags, more):
    args = command.parse([*flags, *more])
    (printed,) = ranks(1)(command.run, args)
    result = json.loads(printed)
    counts = [result[name] for name in ("top1", "train_samples", "val_samples", "corrupt")]
    assert counts == [100, 24, 7, 1]
    assert ranks(2)(command.run, args) == [printed, printed]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--crop-pct", "87.5"], "--crop-pct is '87.5', but it should be less than or equal to 1"),
        (["--lr", "nan"], "--lr is 'nan', but it should be a finite number"),
        (["--protocol", "seed", "--lr", "1", "2"], "takes one --lr"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, more, message):
    with pytest.raises(UserError, match=message):
        command.run(command.parse([*flags, *more]))
