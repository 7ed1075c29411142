"""An epoch is an epoch, whatever the shards and the cluster."""

import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from outrigger.data.batch_layout import BatchLayout
from outrigger.data.repeats import Repeat
from outrigger.data.sample_order import WINDOW, Order
from outrigger_data.errors import UserError


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    return np.stack([order.positions(step, range(order.batch)) for step in steps])


@st.composite
def orders(draw):
    sizes = draw(st.lists(st.integers(0, 90), min_size=1, max_size=6).filter(sum))
    return Order(sizes, draw(st.integers(1, min(sum(sizes), 24))), draw(st.integers(0, 2**63 - 1)))


@given(orders(), st.integers(0, 500))
def test_an_epoch_takes_each_sample_at_most_once_and_leaves_less_than_a_batch(order, number):
    taken = epoch(order, number).ravel().tolist()
    assert len(set(taken)) == len(taken) > order.samples - order.batch
    assert set(taken) <= set(range(order.samples))


SETS = st.tuples(
    st.lists(st.integers(1, 30), min_size=1, max_size=4),
    st.sampled_from([0.1, 0.5, 0.7, 1, 2.5, 9]),
)


@given(st.lists(SETS, min_size=1, max_size=3), st.integers(0, 10**6))
def test_a_mix_holds_each_sample_as_asked_and_a_fraction_goes_round_them_all(sets, start):
    sets = [([30], 1), *sets]
    sizes = [size for own, _ in sets for size in own]
    order = Order(sizes, 1, start, [Repeat(len(own), times) for own, times in sets])
    draws = [order._drawn(order._epoch(start + n), np.arange(order.samples)) for n in range(15)]
    assert all(len(set(one)) == len(one) for one in draws)
    counts = np.stack([np.bincount(one % order.stored, minlength=order.stored) for one in draws])
    parts = np.split(counts, np.cumsum([sum(own) for own, _ in sets])[:-1], axis=1)
    for (own, times), part in zip(sets, parts, strict=True):
        assert set(part.ravel()) <= {int(times), np.ceil(times)}
        assert set(part.sum(axis=1)) == {round(times * sum(own))}
        assert np.ptp(part.cumsum(axis=0), axis=1).max() <= 1


def test_a_mixs_order_never_changes():
    order = Order([100, 7, 1], 4, 3, [Repeat(2, 0.5), Repeat(1, 9)])
    assert order.draws(20, range(4)).tolist() == [70, 431, 53, 78]


@given(orders(), st.integers(0, 1000))
def test_substitutes_come_from_outside_the_batch_and_differ_between_rows(order, step):
    batch = order.positions(step, range(order.batch)).tolist()
    spare = [p for row in range(order.batch) for p in order.substitutes(step, row, 8)]
    assert len(set(batch + spare)) == len(batch) + len(spare)
    assert bool(spare) == (order.samples > order.batch)


@pytest.mark.parametrize("sizes", [[108], [100, 7, 1]])
def test_epochs_and_seeds_differ_in_order_and_in_what_is_left_over(sizes):
    epochs = [epoch(Order(sizes, 8, seed), number) for seed in (0, 1) for number in (0, 1)]
    assert len({frozenset(taken.ravel()) for taken in epochs}) == 4
    assert len({frozenset(batch) for taken in epochs for batch in taken}) > 0.95 * 4 * 13


def test_a_ranks_rows_span_a_set_that_is_sorted_by_class():
    classes = Order([10_000], 256, seed=0).positions(5, range(32)) // 1000
    assert len(set(classes.tolist())) >= 8


def test_a_lane_moves_forward_and_shuffles_within_its_window():
    order = Order([10_000], 4, seed=0)
    lane = epoch(order, 0)[:, 0]
    along = (lane - lane[:WINDOW].min()) % 10_000
    assert (along // WINDOW == np.arange(2500) // WINDOW).all()
    assert (along != np.arange(2500)).mean() > 0.9


def test_the_order_of_version_1_never_changes():
    order = Order([100, 7, 1], 4, seed=3)
    assert [order.positions(step, range(4)).tolist() for step in (0, 26, 27)] == [
        [3, 50, 57, 85],
        [7, 45, 69, 95],
        [33, 101, 24, 67],
    ]
    assert order.view_seed(27, 5) == 10638084499333475464


def test_less_than_one_batch_is_refused():
    with pytest.raises(UserError, match="7 samples, fewer than one effective batch of 8"):
        Order([4, 3], 8, seed=0)


def test_micro_batches_are_consecutive_rows_divided_among_the_ranks():
    layout = BatchLayout(per_rank=2, micro_batches=3, ranks=2)
    rows = [[r for part in layout.rows(rank) for r in range(12)[part]] for rank in (0, 1)]
    assert rows == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]
    assert layout.in_batch_order(torch.tensor(rows)).tolist() == list(range(12))


def test_a_rank_finds_its_place_among_a_billion_samples_at_once():
    tracemalloc.start()
    started = time.process_time()
    order = Order([10_000] * 100_000, 4096, seed=0)
    (rows,) = BatchLayout(4, 1, 1024).rows(777)
    step = 57 * order.steps_per_epoch + 123_456
    own = order.positions(step, range(rows.start, rows.stop))
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds < 5
    assert peak < 300e6
    assert own.tolist() == order.positions(step, range(4096))[rows].tolist()
