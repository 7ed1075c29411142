"""Each kind of collapse is measured and warned of, and healthy embeddings are not."""

import pytest
import torch
from torch.nn import functional as F

from outrigger.training.monitoring.collapse import (
    CollapseWatch,
    Health,
    measure_blank,
    measure_spread,
    measure_view_gap,
)


def healthy():
    return torch.randn(512, 1, 16) + torch.randn(512, 2, 16)


KEYS = {
    "same embedding": lambda: 1 + 0.001 * healthy(),
    "single line": lambda: healthy() * torch.tensor([1.0] + [0.001] * 15),
    "no closer": lambda: torch.randn(512, 2, 16),
}


def watch(kinds, caplog):
    torch.manual_seed(0)
    watcher = CollapseWatch(512, grace=300)
    with caplog.at_level("INFO"):
        for step, kind in enumerate(kinds, 1):
            keys = F.normalize(kind(), dim=2)
            values = (*measure_spread(keys[:, 0]), measure_view_gap(keys))
            watcher.observe(step, Health(*map(float, values), blank=0))
    return caplog.messages


@pytest.mark.parametrize("cause", KEYS)
def test_a_collapse_is_warned_of_once_with_its_cause_and_so_is_its_end(cause, caplog):
    warning, recovery = watch([healthy] * 5 + [KEYS[cause]] * 210 + [healthy] * 30, caplog)
    assert warning.startswith("collapse at step")
    assert cause in warning
    assert "recovered" in recovery


def test_healthy_embeddings_and_a_brief_dip_get_no_warning(caplog):
    dips = [KEYS["same embedding"]] * 4 + [healthy] + [KEYS["single line"]] * 100
    assert watch([healthy] * 20 + dips + [healthy] * 20, caplog) == []


@pytest.mark.parametrize("cause", KEYS)
def test_random_weights_get_time_to_leave_the_state_that_they_start_in(cause, caplog):
    assert watch([KEYS[cause]] * 290 + [healthy] * 30, caplog) == []
    assert watch([KEYS[cause]] * 310, caplog)[0].startswith("collapse at step 301")


def test_the_measures_have_their_stated_values():
    corners = torch.cat([torch.eye(5), -torch.eye(5)])
    assert [value.item() for value in measure_spread(corners)] == pytest.approx([1, 5])
    keys = F.normalize(healthy() + 1, dim=2)
    cosines = keys[:, 0] @ keys[:, 1].T
    gap = cosines.diag().mean() - cosines[~torch.eye(512, dtype=torch.bool)].mean()
    assert measure_view_gap(keys).item() == pytest.approx(gap.item(), abs=1e-5)
    views = torch.tensor([200, 60, 90], dtype=torch.uint8).repeat(4, 32, 32, 1)
    views[0, 16:] = 0
    assert measure_blank(views) == 0.75
