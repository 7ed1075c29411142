"""The baseline that the benchmarks time against trains just as Outrigger does."""

import math

import pytest
import torch
from torch import nn

from benchmarks.throughput.contenders import Contender, Plain
from benchmarks.throughput.runs import Run
from benchmarks.throughput.training import check_losses
from outrigger.methods.registry import METHODS
from outrigger.models.network import Network
from support.harness import TinyConvNet, as_encoder


def gap_to_the_baseline(name, folder):
    # The learning rates are high, so that a wrong update shows in the next loss.
    own = {
        "mocov3": {"lr": 300, "moco_m": 0.7, "moco_mlp_dim": 21, "moco_dim": 8},
        "semcl": {"lr": 0.3, "moco_m": 0.7, "moco_mlp_dim": 21, "moco_dim": 8},
        "seed": {"lr": 3, "distill": "none", "dim": 8, "queue": 16, "distill_t": 0.01},
    }
    shared = {"data": folder, "output_dir": folder, "cropsize": 8, "batch_size": 8}
    kind = METHODS[name]
    settings = kind.Settings(**shared, **own[name], sync_bn=False, precision="fp32")
    losses = []
    for who in (Plain, Contender):
        torch.manual_seed(0)
        teacher = [Network(as_encoder(TinyConvNet(), 15), nn.Linear(15, 8))] * (name == "seed")
        with Run(kind.around(as_encoder(TinyConvNet(), 15), *teacher, settings)) as run:
            contender = who(run, photos=[])
            contender.start()
            losses.append(torch.tensor(contender.first_losses(4)))
    return (losses[1] / losses[0] - 1).abs().max().item()


@pytest.mark.parametrize("name", ["mocov3", "semcl", "seed"])
def test_the_baseline_has_our_losses_on_two_ranks(ranks, tmp_path, name):
    gaps = ranks(2)(gap_to_the_baseline, name, tmp_path)
    assert all(gap < 1e-4 for gap in gaps)


@pytest.mark.parametrize("second", [4.02, math.nan])
def test_contenders_that_train_differently_are_not_timed(second):
    baseline = {"precision": "fp32", "losses": [5.0, 4.0]}
    check_losses({"baseline": baseline, "eager": baseline | {"losses": [5.0, 4.002]}})
    with pytest.raises(AssertionError, match="first losses differ"):
        check_losses({"baseline": baseline, "eager": baseline | {"losses": [5.0, second]}})
