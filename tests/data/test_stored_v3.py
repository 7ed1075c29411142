"""Shards of index version 3 open whole, and give the views that paused runs saw."""

import numpy as np
import pytest
import torch

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.view_settings import with_settings
from outrigger.methods.registry import METHODS
from outrigger.training.recipes import resolve
from outrigger.training.training_data import fit_to_data
from support.paths import TESTS

STORED = TESTS / "stored/v3"
"""`bands` has five uint16 bands with nodata, and `slices` a volume that is scaled by itself."""


def first_views(name):
    values = {"data": STORED / name, "output_dir": "unused", "cropsize": 8, "batch_size": 4}
    settings, data = fit_to_data(resolve(values), Dataset([STORED / name]))
    views = with_settings(METHODS["mocov3"].views(settings), settings)
    loader = Loader(data, data.order(4, 0), views, BatchLayout(4, 1, 1), 0)
    with loader.batches(range(2), 0, torch.device("cpu")) as batches:
        return torch.stack([torch.stack(batch.views) for batch in batches]).numpy()


@pytest.mark.parametrize("name", ["bands", "slices"])
def test_stored_measurements_give_the_same_views(name):
    np.testing.assert_allclose(first_views(name), np.load(STORED / "views.npz")[name], atol=1e-3)
