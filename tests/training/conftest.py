"""Small data sets, and whole runs on them, for the modules that define none of their own."""

import pytest

from support.harness import Result, write_config
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, train


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {kind: write_images(folder / kind, [40, 7, 1], kind) for kind in ("images", "pairs")}


@pytest.fixture(scope="session")
def teacher(ranks, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    values = SMALL | METHODS["mocov3"] | {"precision": "fp32", "iters": 2}
    ranks(1)(train, values | {"data": data["images"], "output_dir": folder})
    return folder


@pytest.fixture
def run(ranks, data, tmp_path, request):
    def run(name, size=1, config="zero1", method="mocov3", changes=None, **values):
        base = SMALL | METHODS[method] | {"method": method, "precision": "fp32"}
        base["data"] = data["pairs" if method == "semcl" else "images"]
        base["ds_config"] = write_config(tmp_path, config, **(changes or {}))
        if method == "seed":
            base["distill"] = str(request.getfixturevalue("teacher"))
        ranks(size)(train, base | {"output_dir": tmp_path / name} | values)
        return Result.read(tmp_path / name)

    return run
