"""`deepspeed --hostfile HOSTS launch/train.py` between two hosts, over real ssh and pdsh."""

import re
import time

import psutil
import pytest

from support.harness import Result
from support.jobs import in_fresh_process, on_hosts, train, wait_for_steps, wait_until
from support.paths import ROOT
from support.sample_data import write_images
from support.two_hosts import two_hosts

pytestmark = pytest.mark.cluster

SCRIPT = ROOT / "launch/train.py"
SHARED = "-a test_resnet --cropsize 32 -b 12 --precision fp32 --sync-bn"
METHODS = {
    "mocov3": "--data images --moco-dim 8 --moco-mlp-dim 16",
    "semcl": "--data pairs --moco-dim 8 --moco-mlp-dim 16",
    "seed": "--data images --distill teacher --queue 50 --distill-t 0.05",
}


def flags(method="mocov3", steps=4, output="run"):
    own = f"--method {method} {METHODS[method]} --iters {steps} --output-dir {output}"
    return f"{SHARED} {own}".split()


@pytest.fixture
def hosts(tmp_path, tmp_path_factory):
    for kind in ("images", "pairs"):
        write_images(tmp_path / kind, [40, 7], kind)
    with two_hosts(tmp_path_factory.mktemp("hosts")) as started:
        yield started


def launch(hosts, folder, slots, *arguments):
    (folder / "HOSTS").write_text("node-a slots={}\nnode-b slots={}\n".format(*slots))
    return hosts[0].start(folder, "deepspeed", "--hostfile", "HOSTS", SCRIPT, *arguments)


def finish(hosts, folder, *commands):
    codes = [command.wait(400) for command in commands]
    wait_until(lambda: not any(host.python_processes() for host in hosts), 60)
    return codes, (folder / "output").read_text()


def assert_losses_are_one_machines(folder, method):
    in_fresh_process(folder, on_hosts(1), train, flags(method, output="alone"), None)
    spread, alone = (Result.read(folder / name).column("loss") for name in ("run", "alone"))
    print(f"{method}: the losses differ by {max(map(abs, map(float.__sub__, spread, alone))):.1e}")
    assert spread == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "slots", "config"),
    [("mocov3", (1, 2), "zero2"), ("semcl", (1, 1), "zero3"), ("seed", (1, 1), "zero1")],
)
def test_two_hosts_train_as_one_machine_does(hosts, tmp_path, method, slots, config):
    if method == "seed":
        in_fresh_process(tmp_path, on_hosts(1), train, flags(output="teacher"), None)
    job = launch(hosts, tmp_path, slots, *flags(method), "--ds-config", config)
    codes, output = finish(hosts, tmp_path, job)
    assert codes == [0], output
    assert "{} on node-a, {} on node-b".format(*slots) in output
    assert_losses_are_one_machines(tmp_path, method)


def test_torchrun_joins_two_hosts(hosts, tmp_path):
    place = ["torchrun", "--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "node-a"]
    nodes = [
        host.start(tmp_path, *place, "--node-rank", number, SCRIPT, *flags())
        for number, host in enumerate(hosts)
    ]
    codes, output = finish(hosts, tmp_path, *nodes)
    assert codes == [0, 0], output
    assert "1 on node-a, 1 on node-b" in output
    assert_losses_are_one_machines(tmp_path, "mocov3")


def test_ending_the_command_saves_the_run_and_leaves_no_orphan(hosts, tmp_path):
    job = launch(hosts, tmp_path, (1, 1), *flags(steps=10**6), "--save-every", 10**6)
    wait_for_steps(tmp_path / "run", 3)
    psutil.Process(job.pid).children()[0].terminate()  # `deepspeed`, below nsenter
    finish(hosts, tmp_path, job)
    result = Result.read(tmp_path / "run")
    assert result.column("step") == list(range(1, result.checkpoint.step + 1))
    assert "paused after step" in (tmp_path / "run/train.log").read_text()


def test_a_cut_link_ends_the_job_on_both_sides(hosts, tmp_path):
    job = launch(hosts, tmp_path, (1, 1), *flags(steps=10**6), "--timeout", 5, "--save-every", 3)
    wait_for_steps(tmp_path / "run", 5)
    assert hosts[1].run("ip", "link", "set", "eth0", "down") == 0
    cut = time.monotonic()
    codes, output = finish(hosts, tmp_path, job)
    print(f"every process had ended {time.monotonic() - cut:.0f} s after the cut")
    assert time.monotonic() - cut < 60
    assert codes != [0]
    assert re.search(r"error: rank 0 on node-a has made no progress for 5 s", output), output
    assert "no answer from rank 1 on node-b" in output
    log = (tmp_path / "run/train.log").read_text()
    assert "stack of rank 0" in log
    assert "stack of rank 1" in log
    assert Result.read(tmp_path / "run").checkpoint.step >= 3
