"""`--augment-on device` gives the host's pixels, up to rounding."""

from dataclasses import replace

import pytest
import torch

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.dataset import Dataset
from outrigger.data.loader import Loader
from outrigger.data.views import View
from outrigger.methods.registry import default_views
from outrigger.runtime.distributed import collectives
from support.sample_data import write_images

STRONG = View(12, (0.2, 1), (0.4, 0.4, 0.4, 0.5), 1, 0.3, blur_p=0.5, solarize_p=0.3)
CASES = {
    "mocov3": default_views("mocov3", 24),
    "semcl": default_views("semcl", 16),
    "dinov2": default_views("dinov2", 28)[:3],
    "grey first": (replace(STRONG, grey_first=True),),
    "turned": (replace(STRONG, vflip_p=0.5, rot90_p=1), replace(STRONG, _width=20)),
    "blur past the edges": (replace(STRONG, size=4, blur_p=1, blur_sigma=(2, 3)),),
}


def differences(folder, views, device=None):
    data, batches = Dataset([folder]), []
    for place in ("host", "device"):
        loader = Loader(data, data.order(40, 0), views, BatchLayout(40, 1, 1), 0, place)
        with loader.batches(range(1), 0, device or collectives.device()) as steps:
            batches.append([view.cpu().int() for view in next(steps).views])
    return [(host - device).abs() for host, device in zip(*batches, strict=True)]


def check(found):
    """The host rounds to whole levels after most steps, and the device only once."""
    assert max(one.max() for one in found) <= 4
    assert max(one.float().mean((1, 2, 3)).max() for one in found) < 1


@pytest.mark.parametrize("case", CASES)
def test_the_pixels_are_the_hosts(tmp_path, case):
    folder = write_images(tmp_path / "data", [40], "pairs" if case == "semcl" else "images")
    check(differences(folder, CASES[case], torch.device("cpu")))


def test_the_pixels_are_the_hosts_on_gpus(on_gpus, tmp_path):
    for found in on_gpus(differences, write_images(tmp_path / "data", [40]), CASES["turned"]):
        check(found)
