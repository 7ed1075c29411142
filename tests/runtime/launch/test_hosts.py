"""Several hosts: launchers' environments, agreement, BatchNorm within a host, a slow rank."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from outrigger.runtime.distributed import environment
from outrigger.runtime.distributed.rendezvous import meet
from outrigger.runtime.launch.launcher import free_port
from outrigger.training.monitoring.stragglers import STEPS, StragglerWatch
from support.harness import Result, write_config
from support.jobs import Job, on_hosts
from support.sample_data import write_images

SLURM = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_PROCID": "18",
    "SLURM_LOCALID": "2",
    "SLURM_NODEID": "2",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("hosts") / "data", [40])


def train(folder, environments, *arguments, **options):
    folder.mkdir(exist_ok=True)
    with Job(folder, environments, "--iters", 3, "-j", 0, *arguments, **options) as job:
        return job.finish()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n1", "n1"),
        ("a,b[1-2]", "a"),
        ("gpu[007-009,12],x", "gpu007"),
        ("r[2,4]-n[08-10]-ib,x[1-2]", "r2-n08-ib"),
    ],
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert environment.first_node(nodes) == first


def test_a_task_of_srun_becomes_a_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SLURM))
    environment.become_slurm_rank()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "MASTER_ADDR")
    assert [os.environ[name] for name in names] == ["18", "20", "2", "4", "gpu07"]
    assert int(os.environ["MASTER_PORT"]) in environment.SLURM_PORTS


@pytest.mark.parametrize(
    "given",
    [
        {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"},  # the batch script
        SLURM | {"SLURM_PTY_PORT": "40000"},
        SLURM | {"SLURM_STEP_NUM_TASKS": "1"},
        SLURM | {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "a"},
    ],
)
def test_other_processes_under_slurm_are_left_alone(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    environment.become_slurm_rank()
    assert os.environ == given


def test_unequal_hosts_under_slurm_train_as_one_rank_does(tmp_path, data):
    step = {"SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_TASKS_PER_NODE": "1,2"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_port()}
    places = [(0, 0, 0), (1, 1, 0), (2, 1, 1)]
    names = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")
    tasks = [SLURM | step | dict(zip(names, place, strict=True)) for place in places]
    codes, output = train(tmp_path / "slurm", tasks, "--data", data, "--ds-config", "zero2")
    assert codes == [0, 0, 0]
    assert re.search(r"ranks +1 on \S+, 2 on ", output)
    train(tmp_path / "alone", on_hosts(1), "--data", data)
    spread, alone = (Result.read(tmp_path / name / "run") for name in ("slurm", "alone"))
    assert spread.column("loss") == pytest.approx(alone.column("loss"), abs=1e-4)


def test_batch_norm_within_hosts_sees_the_rows_of_that_host(tmp_path, data):
    """Rank 0, whose statistics are saved, shares a host with rank 1: rows 0 to 7 of 12."""
    flags = ("--data", data, "--iters", 1, "--log-keys")
    codes, output = train(tmp_path, on_hosts(2, 1), *flags, "--sync-bn-scope", "host")
    assert codes == [0, 0, 0]
    assert "BatchNorm within each host" in output
    saved = Result.read(tmp_path / "run").tensors()

    from outrigger.data.batch_layout import BatchLayout
    from outrigger.data.dataset import Dataset
    from outrigger.data.loader import Loader
    from outrigger.data.sample_order import Order
    from outrigger.methods.registry import METHODS
    from outrigger.training.recipes import resolve

    settings, samples = resolve({}, tmp_path / "run/config.yaml"), Dataset([data])
    torch.manual_seed(0)
    method = METHODS["mocov3"].build(settings)
    order = Order(samples.shard_sizes, 12, 0)
    loader = Loader(samples, order, method.views(settings), BatchLayout(12, 1, 1), 0)
    with loader.batches(range(1), 0, torch.device("cpu")) as batches:
        method.student([view[:8] for view in next(batches).views])
    for name, expected in method.student.state_dict().items():
        if "running_" in name:
            torch.testing.assert_close(saved[f"student.{name}"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("what", ["flag", "file", "data"])
def test_a_rank_that_was_given_another_run_is_named(tmp_path, data, what):
    shared, own, message = {
        "flag": (["--data", data], ["--lr", 0.1], r"--lr 0.1, but rank 0 on \S+ has --lr 0.6;"),
        "file": (
            ["--data", data],
            ["--ds-config", write_config(tmp_path, "zero1", zero_optimization={"stage": 2})],
            "DeepSpeed's zero_optimization.stage 2, but",
        ),
        "data": ([], ["--data", write_images(tmp_path / "d", [40], seed=1)], "data_fingerprint"),
    }[what]
    usual = [] if shared else ["--data", data]
    codes, output = train(tmp_path, on_hosts(1, 2), *shared, own={0: usual, 1: own, 2: usual})
    assert codes == [1, 1, 1]
    assert re.fullmatch(rf"error: the ranks do not .*: rank 1 on \S+ has {message}.*\n", output)
    assert not (tmp_path / "run").exists()


def test_hosts_that_mount_the_run_folder_at_different_paths_resume(tmp_path, data):
    (tmp_path / "shared").mkdir()
    for rank in (0, 1):
        (tmp_path / f"view-{rank}").symlink_to("shared")
    own = {rank: ["--output-dir", f"view-{rank}/run"] for rank in (0, 1)}
    for stop in (1, 2):
        flags = ("--data", data, "--resume", "auto", "--stop-after", stop)
        assert train(tmp_path, on_hosts(1, 1), *flags, own=own, prepare=hide_other_view)[0] == [
            0,
            0,
        ]
    assert Result.read(tmp_path / "shared/run").column("step") == [1, 2]


def hide_other_view():
    from outrigger.checkpoint import format

    def load_file(path, real=format.load_file):
        assert f"view-{os.environ['RANK']}" in path.parts
        return real(path)

    format.load_file = load_file


@pytest.mark.parametrize("earlier", [[], [0], [0, 1], [0, 1, 2]])
def test_restarted_ranks_meet_anew_in_the_store_of_an_earlier_attempt(earlier):
    store = torch.distributed.HashStore()

    def attempt(ranks, seconds):
        with ThreadPoolExecutor() as threads:
            calls = []
            for rank in reversed(ranks):  # rank 0 comes last
                calls.append(threads.submit(meet, store, rank, 3, timedelta(seconds=seconds)))
                time.sleep(0.06)
        return {None if call.exception() else call.result() for call in calls}

    before = attempt(earlier, 20 if len(earlier) == 3 else 0.2)
    (prefix,) = attempt([0, 1, 2], 20)
    assert prefix not in {None, *before}


def slow_down_rank_1():
    from outrigger.training.monitoring import stragglers
    from outrigger.training.teacher import EmaTeacher

    def follow(*arguments, real=EmaTeacher.follow):
        time.sleep(0.15 * (os.environ["RANK"] == "1"))
        real(*arguments)

    stragglers.STEPS, EmaTeacher.follow = 10, follow


def test_the_log_names_a_slow_rank(tmp_path, data):
    flags = ("--data", data, "--iters", 10, "--save-every", 100)
    assert train(tmp_path, on_hosts(2), *flags, prepare=slow_down_rank_1)[0] == [0, 0]
    log = (tmp_path / "run/train.log").read_text()
    assert re.search(r"WARNING rank 1 on \S+ is slow: .* its loader keeps up", log)


def verdicts(lateness, starved=0.0):
    """`lateness` is `(steps, ranks)`, in a step of 1 s."""
    watch = StragglerWatch()
    steps = [(1.0, list(late.max() - late), list(late * starved)) for late in lateness]
    return [slow for step in steps if (slow := watch.observe(*step))]


def test_only_a_rank_that_is_late_often_and_by_much_is_slow_and_it_is_named_once():
    jitter = np.random.default_rng(0).uniform(0, 0.2, (4 * STEPS, 8))
    assert verdicts(jitter) == []
    assert verdicts(0 * jitter + 0.01 * (np.arange(8) == 5)) == []
    once = jitter.copy()
    once[7, 5] = 100
    assert verdicts(once) == []
    (slow,) = verdicts(jitter + 0.3 * (np.arange(8) == 5), starved=1.0)
    assert (slow.rank, slow.by_its_loader) == (5, True)
    assert slow.share == pytest.approx(0.3, abs=0.05)
