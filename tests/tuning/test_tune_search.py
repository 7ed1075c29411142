"""The tuner's space and its search, on recorded and on made-up trials."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from outrigger.runtime.zero.config.placement import place
from outrigger.runtime.zero.config.reading import read_config
from outrigger.settings.value_types import DS_CONFIGS
from outrigger.training.recipes import resolve
from outrigger.tuning import search_space
from outrigger.tuning.search import Result, Search
from outrigger.tuning.search_folder import write_json
from outrigger.tuning.search_space import Candidate
from support.recorded_trials import Recording, search_through

OWN = Candidate(1, False, 32, False, 10_000_000, False)


def placed(ranks=2, **values):
    base = {"data": "none", "output_dir": "none", "batch_size": 64, "precision": "fp32"}
    return place(resolve(base | values), ranks, torch.device("cpu"))


def whole_space(splits=(8, 16, 32)):
    return search_space.candidates(placed(), OWN, list(splits), True, 10**8)


def made_up_peak(c):
    state = (400, 300, 250, 200)[c.stage] - 100 * c.offload + c.bucket // 10**6
    return state + c.micro_batch * (10 if c.checkpointing else 40)


def made_up_speed(c):
    costs = (1, 1, 0.97, 0.8)[c.stage] * 0.7**c.offload * 0.75**c.checkpointing
    return 100 * costs * c.micro_batch / (c.micro_batch + 4)


def made_up(c, **changes):
    values = {"speed": made_up_speed(c), "spread": 0.01, "steps": 10, "peak": made_up_peak(c)}
    return Result(c, **values | changes)


def search_under(limit):
    return Search(OWN, {c: made_up_peak(c) for c in whole_space()}, limit)


def test_on_a_recorded_space_a_third_of_the_trials_find_a_config_that_fits():
    recording = Recording.read()
    for limit in recording.limits():
        pick, trials = recording.replay(limit)
        assert pick.peak <= limit
        assert trials <= len(recording.results) / 3


def test_on_a_recorded_space_the_pick_is_within_5_percent_of_the_best():
    recording = Recording.read()
    for limit in recording.limits():
        pick, _ = recording.replay(limit)
        assert pick.speed >= 0.95 * max(result.speed for result in recording.fitting(limit))


@settings(max_examples=25)
@given(limit=st.integers(200, 2000), bias=st.floats(0.85, 1.2))
def test_the_search_finds_the_fastest_that_fits_though_the_estimate_is_off(limit, bias):
    search = search_under(limit)

    def try_one(candidate):
        return made_up(candidate, peak=round(bias * made_up_peak(candidate)))

    results = search_through(search, try_one)
    fitting = [result for result in map(try_one, search.predicted) if result.peak <= limit]
    assert len(results) <= 20  # the default --max-trials
    if fitting:
        assert search.best(results).peak <= limit
        assert search.best(results).speed >= 0.95 * max(result.speed for result in fitting)
    else:
        assert search.best(results) is None


def test_running_out_of_memory_rules_out_all_that_is_larger():
    search = search_under(10**6)

    def try_one(c):
        return made_up(c) if made_up_peak(c) < 1000 else Result(c, "out of memory")

    results = search_through(search, try_one)
    failed = [made_up_peak(result.candidate) for result in results if result.failure]
    assert failed == sorted(failed, reverse=True)
    assert len(failed) <= 3
    assert search.best(results).candidate.micro_batch == 16


def test_when_nothing_runs_the_search_gives_up_early():
    assert len(search_through(search_under(10**6), lambda c: Result(c, "crashed"))) == 3


def test_one_crash_does_not_end_the_search():
    search = search_under(10**6)
    results = search_through(search, lambda c: Result(c, "crashed") if c == OWN else made_up(c))
    assert search.best(results).candidate == OWN.placed(0)


@pytest.mark.parametrize(
    "other",
    [
        OWN.placed(2),
        OWN.placed(1, offload=True),
        replace(OWN, checkpointing=True),
        replace(OWN, bucket=2_500_000),
        replace(OWN.placed(0), micro_batch=16),
    ],
    ids=str,
)
def test_within_noise_the_simpler_config_wins(other):
    def winner(speed, spread):
        results = [made_up(other, speed=speed, spread=spread), made_up(OWN, speed=100)]
        return search_under(10**6).best(results).candidate

    assert winner(101, 0.0) == winner(106, 0.15) == OWN
    assert winner(106, 0.01) == other


def test_no_candidate_changes_the_effective_batch_or_loses_the_users_settings(tmp_path):
    base = read_config("zero1") | {"gradient_accumulation_steps": 2, "steps_per_print": 7}
    for candidate in random.Random(0).sample(whole_space((8, 16, 32, 64)), 40):
        write_json(file := tmp_path / "tuned.json", search_space.ds_config(candidate, base))
        placement = placed(grad_accum=2, ds_config=str(file))
        assert placement.layout.effective == 128
        assert placement.config["steps_per_print"] == 7
        assert search_space.own_candidate(placement, candidate.checkpointing) == candidate


@pytest.mark.parametrize("name", DS_CONFIGS)
def test_the_named_files_are_the_usual_candidates(name):
    own = search_space.own_candidate(placed(ds_config=name), False)
    assert own == own.usual()
    tuned = search_space.ds_config(own, read_config("zero1"))["zero_optimization"]
    named = read_config(name)["zero_optimization"]
    assert {"overlap_comm": False} | tuned == {"overlap_comm": False} | named


@pytest.mark.parametrize(
    ("batch", "norm_ranks", "expected"),
    [
        (64, None, [1, 2, 4, 8, 16, 32]),
        (64, 1, [16, 32]),
        (64, 2, [8, 16, 32]),
        (12, 1, [6]),  # the user's own is below the floor already
    ],
)
def test_batchnorm_keeps_its_floor(batch, norm_ranks, expected):
    assert search_space.micro_batches(placed(batch_size=batch), norm_ranks) == expected
