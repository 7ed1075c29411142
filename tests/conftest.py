import os
from pathlib import Path

import pytest
from hypothesis import settings

from outrigger import plugin_loading
from support.ranks import Ranks

os.environ["HF_HUB_OFFLINE"] = "1"  # the suite must pass without a model hub
# PyTorch asks DNS about each rank that connects. A lost packet must not outlast a test's time-out.
os.environ["RES_OPTIONS"] = "timeout:1 attempts:1"
# Tests run side by side. OpenMP's threads would spin, each waiting for one that has no core.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(os.environ.get("OUTRIGGER_TEST_DATA", Path(__file__).parents[2] / "shared/data"))

ALWAYS_COMPILED = {"test_trajectory_is_met_compiled[mocov3_lars-zero3]"}


def pytest_addoption(parser):
    parser.addoption(
        "--trajectories",
        type=Path,
        metavar="DIR",
        help="a folder of reference trajectories, with their cases.json, in place of the suite's",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and "cluster" not in item.config.option.markexpr:
        pytest.skip("needs root and sshd; `make test-cluster` runs it")
    is_slow = item.get_closest_marker("compiled") and item.name not in ALWAYS_COMPILED
    if is_slow and "compiled" not in item.config.option.markexpr:
        pytest.skip("builds real kernels; `make test-compiled` runs it")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_plugins(monkeypatch):
    """What a test registers must not become a `--plugin` of later tests' commands."""
    monkeypatch.setattr(plugin_loading, "_known", [*plugin_loading._known])


@pytest.fixture(scope="session")
def shared_data():
    """Other people's real images, which may not be copied into the project."""
    if not SHARED_DATA.is_dir():
        pytest.skip(f"no real images in {SHARED_DATA}; see OUTRIGGER_TEST_DATA in the docs")
    return SHARED_DATA


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2)(function, *args)` runs the function on two real ranks."""
    groups = {}

    def group(size, accelerator="cpu"):
        return groups.setdefault((size, accelerator), Ranks(size, accelerator))

    yield group
    for started in groups.values():
        started.stop()


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpus(request, ranks):
    """Two ranks, or one on a machine with one GPU. So each GPU test also runs without a GPU."""
    import torch

    size = min(2, torch.cuda.device_count()) if request.param == "cuda" else 2
    return ranks(size, request.param)


@pytest.fixture
def two_threads():
    """For what must not depend on the number of PyTorch's threads, or must fork beside them."""
    import torch

    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
