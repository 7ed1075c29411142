"""A job never runs on other hardware than the user meant."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import outrigger
from outrigger.runtime.distributed import devices, environment
from outrigger.runtime.distributed.topology import RankResources, Topology
from outrigger.runtime.launch.launcher import free_port
from outrigger_data.errors import UserError
from support.fake_machines import show_gpu
from support.jobs import TINY, Job, in_fresh_process, on_hosts
from support.labelled_sets import write_model, write_set
from support.sample_data import write_images


@pytest.mark.parametrize(
    ("machine", "variables", "message"),
    [
        ({"driver": "535.183.01"}, {}, "needs NVIDIA's driver 580 or later, .* has 535.183.01"),
        ({"device_file": False}, {}, "load NVIDIA's driver or, for a container"),
        ({"driver": "580.95"}, {"SLURM_JOB_ID": "7"}, "ask SLURM for GPUs"),
        ({"driver": "580.95"}, {"CUDA_VISIBLE_DEVICES": "9"}, "compare CUDA_VISIBLE_DEVICES=9"),
        ({"driver": "580.95"}, {}, r"cannot use \(No CUDA GPUs are available\); see what"),
    ],
)
def test_auto_refuses_a_gpu_that_it_cannot_use(tmp_path, monkeypatch, machine, variables, message):
    show_gpu(tmp_path, patch=monkeypatch, **machine)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"{message}.*; or add --device cpu"):
        devices.count_gpus("auto")
    assert devices.count_gpus("cpu") == 0


def test_a_cpu_build_beside_a_gpu_is_refused(tmp_path, monkeypatch):
    show_gpu(tmp_path, "580.95", patch=monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="install a CUDA build"):
        devices.count_gpus("auto")


@pytest.mark.parametrize(
    ("name", "value"),
    [("CUDA_VISIBLE_DEVICES", ""), ("CUDA_VISIBLE_DEVICES", "-1"), ("DS_ACCELERATOR", "cpu")],
)
def test_auto_takes_the_cpu_if_the_environment_asks_for_it(tmp_path, monkeypatch, name, value):
    show_gpu(tmp_path, patch=monkeypatch)
    monkeypatch.setenv(name, value)
    assert devices.count_gpus("auto") == 0
    with pytest.raises(UserError):
        devices.count_gpus("cuda")


@pytest.mark.parametrize(
    "words",
    [
        "train --data d --output-dir o",
        "eval knn m --train-data d --val-data d",
        "embed m --data d --output f.npz",
        "tune --output t.json",
    ],
)
def test_cuda_is_refused_without_a_gpu(tmp_path, monkeypatch, capsys, words):
    show_gpu(tmp_path, device_file=False, vendor="0x8086", patch=monkeypatch)
    monkeypatch.chdir(tmp_path)
    assert devices.count_gpus("auto") == 0
    assert outrigger.main([*words.split(), "--device", "cuda"]) == 1
    assert capsys.readouterr().err.startswith("error: --device cuda needs a GPU, and this machine")


def second_host_has(what):
    if os.environ["RANK"] == "0":
        from support import simulated_gpu

        simulated_gpu.install()
    elif what == "an old driver":
        show_gpu("machine", "535.183.01")


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("an old driver", r"rank 1 on \S+: PyTorch \S+ is built for CUDA 13, "),
        ("no GPU", r"rank 1 on \S+ would run on the CPU, and rank 0 on \S+ on GPUs; "),
    ],
)
def test_one_bad_host_among_good_ones_ends_the_job_in_one_line(tmp_path, what, message):
    flags = "--data", write_images(tmp_path / "data", [12])
    with Job(tmp_path, on_hosts(1, 1), *flags, prepare=partial(second_host_has, what)) as job:
        codes, output = job.finish(30)
    assert codes == [1, 1]
    assert re.fullmatch(f"error: {message}.*\n", output)


def topology(*ranks, cores=None):
    """Each rank is (host, the launcher's local rank, a letter for each GPU that it sees)."""
    return Topology(
        [
            RankResources(host, host, 0, 0.0, local, cores[n] if cores else [0], list(gpus))
            for n, (host, local, gpus) in enumerate(ranks)
        ]
    )


@pytest.mark.parametrize(
    ("ranks", "expected", "hides"),
    [
        ([("a", 0, "AB"), ("a", 1, "AB"), ("b", 0, "CD")], [0, 1, 0], False),
        ([("a", 0, "A"), ("b", 1, "BC"), ("b", 0, "BC")], [0, 1, 0], False),  # unequal slots
        ([("a", 0, "A"), ("a", 1, "B"), ("a", 2, "C")], [0, 0, 0], True),  # --gpus-per-task 1
        ([("a", 0, "AB"), ("a", 1, "CD"), ("a", 2, "EF")], [0, 1, 0], True),  # and 2
        ([("a", 0, "AB"), ("a", 1, "AB"), ("a", 2, "CD"), ("a", 3, "CD")], [0, 1, 0, 1], True),
        ([("a", 0, "AB"), ("b", 0, "AB")], [0, 1], False),  # two launchers on one machine
        ([("a", 0, ""), ("a", 1, "")], None, False),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(ranks, expected, hides):
    assert topology(*ranks).assign_gpus() == expected
    assert topology(*ranks).hides_gpus() == hides


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([("a", 0, "A"), ("a", 1, "A")], "a has 2 ranks for the 1 GPUs that they can see"),
        ([("a", 0, "AB"), ("a", 1, "BA")], "rank 0 on a, rank 1 on a would share a GPU"),
    ],
)
def test_ranks_never_share_a_gpu(ranks, message):
    with pytest.raises(UserError, match=message):
        topology(*ranks).assign_gpus()


@pytest.mark.parametrize(
    "cores",
    [
        [range(24)] * 3,
        [range(8), range(8, 16), range(16, 24)],  # --bind_cores_to_rank
        [range(16), range(16), range(16, 24)],  # bound to sockets
    ],
)
def test_cores_are_divided_once(cores):
    host = topology(*[("a", n, "") for n in range(3)], cores=[list(some) for some in cores])
    assert [host.cores_of(rank) for rank in range(3)] == [8, 8, 8]


def train_and_say_threads(*flags):
    del os.environ["OMP_NUM_THREADS"]  # which the suite sets, and users do not
    assert outrigger.main(["train", *TINY.split(), *flags]) == 0
    print(f"threads: {torch.get_num_threads()}", file=sys.stderr)


def test_a_lone_rank_takes_every_core_and_can_still_fork_its_workers(tmp_path):
    write_images(tmp_path / "data", [12])
    flags = "--data data --val-data data --output-dir run --iters 2 --workers 1"
    in_fresh_process(tmp_path, on_hosts(1), train_and_say_threads, *flags.split())
    assert f"threads: {len(os.sched_getaffinity(0))}\n" in (tmp_path / "output").read_text()


@pytest.mark.parametrize(
    ("slots", "chosen", "expected"),
    [
        ("0,1", "0,2", "0,2"),
        ("0,1", "4, 6,7", "4,6"),
        ("1", "GPU-aa,GPU-bb", "GPU-bb"),
        ("2,3", "2,3", "2,3"),
        ("0,1,2", "4,6", "4,6"),
    ],
)
def test_slots_count_within_the_chosen_gpus(slots, chosen, expected):
    assert environment.slots_within(slots, chosen) == expected


def test_a_hostfile_does_not_move_the_ranks_to_other_gpus(tmp_path):
    """Through DeepSpeed's real launcher, with its CUDA accelerator."""
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    (tmp_path / "spy.py").write_text(  # one write, or the two ranks' words interleave
        "import os\nos.write(1, b'SEES ' + os.environb[b'CUDA_VISIBLE_DEVICES'])\nos._exit(0)"
    )
    launcher = "--hostfile hosts --no_ssh_check --master_addr 127.0.0.1 --module outrigger"
    command = [Path(sys.executable).with_name("deepspeed"), *launcher.split()]
    done = subprocess.run(
        [*command, "train", "--plugin", "spy.py"],
        cwd=tmp_path,
        env=os.environ | {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "Setting CUDA_VISIBLE_DEVICES=0,1" in done.stdout, done.stderr
    assert done.stdout.count("SEES GPU-aa,GPU-bb") == 2


def command(*words):
    sys.exit(outrigger.main(list(words)))


def test_the_tasks_of_srun_evaluate_together(tmp_path):
    write_model(tmp_path / "model")
    write_set(tmp_path / "set", 9)
    step = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_NODEID": 0}
    step |= {"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_STEP_NODELIST": "127.0.0.1"}
    step["MASTER_PORT"] = free_port()
    tasks = [step | {"SLURM_PROCID": n, "SLURM_LOCALID": n} for n in range(2)]
    words = "eval knn model --train-data set --val-data set --cropsize 32 --json"
    in_fresh_process(tmp_path, tasks, command, *words.split())
    (result,) = re.findall(r"^\{.*", (tmp_path / "output").read_text(), re.MULTILINE)
    assert json.loads(result)["val_samples"] == 9
