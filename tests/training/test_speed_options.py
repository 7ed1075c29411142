"""The ways of going faster leave the training as it was."""

import gzip
import json

import pytest
import torch
import torch.distributed as dist

from outrigger.runtime.distributed import collectives
from outrigger.training.recipes import resolve
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, train


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    data = write_images(tmp_path_factory.mktemp("speed") / "data", [40])
    return SMALL | METHODS["mocov3"] | {"data": data, "precision": "fp32", "iters": 3}


def test_profile_writes_a_trace_of_three_steps(ranks, values, tmp_path):
    ranks(2)(train, values | {"output_dir": tmp_path, "profile": True, "iters": 5})
    events = json.loads(gzip.decompress((tmp_path / "profile/rank-0.json.gz").read_bytes()))
    names = {event.get("name", "") for event in events["traceEvents"]}
    assert sorted(n[-2:] for n in names if n.startswith("ProfilerStep")) == ["#2", "#3", "#4"]
    assert "aten::" in (tmp_path / "profile/rank-0.txt").read_text()


def joined_and_apart(values):
    """Return the embeddings, gradients, statistics and number of gathers of both ways."""
    from unittest import mock

    from outrigger.methods.registry import METHODS
    from outrigger.runtime.layers.mixed_precision import prepare
    from outrigger.runtime.parallelize import join_views
    from support.small_runs import register_models

    register_models()
    results = []
    for joins in (True, False):
        torch.manual_seed(0)
        student = METHODS["mocov3"].build(resolve(values)).student
        prepare(student, torch.float32, "job")
        if joins:
            join_views(student, always=False)
        torch.manual_seed(dist.get_rank())
        views = [torch.randint(top, (4, 16, 16, 3), dtype=torch.uint8) for top in (60, 140, 256)]
        with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gathers:
            embeddings = student(views)
        embeddings.backward(torch.randn(embeddings.shape))
        gradients = [parameter.grad for parameter in student.parameters()]
        results.append(((embeddings.detach(), gradients, student.state_dict()), gathers.call_count))
    return results


def test_views_in_one_pass_keep_their_own_statistics_and_share_collectives(ranks, values):
    for (joined, few), (apart, many) in ranks(2)(joined_and_apart, values | {"output_dir": "x"}):
        torch.testing.assert_close(joined, apart, rtol=1e-3, atol=1e-4)
        assert many == 3 * few > 0
