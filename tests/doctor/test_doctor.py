"""`outrigger doctor` on real ranks: a sound machine, and each fault with its own advice."""

import json
import os
import shutil
import signal
import sys
import time
from functools import partial

import pytest

import outrigger
from support.fake_machines import show_gpu
from support.jobs import (
    lose_dns_once_the_ranks_have_met,
    on_hosts,
    session_members,
    start_process,
    wait_until,
)

NAMES = ["versions", "driver", "devices", "collectives", "shared memory", "shared folder"]
NAMES += ["compiler", "training", "offload"]


def be_doctor(prepare, flags):
    if prepare:
        prepare()
    sys.exit(outrigger.main(["doctor", "--json", *flags]))


def examine(folder, environments, *flags, prepare=None):
    """Return whether all is well, and the checks by name."""
    (folder / "output").write_text("")
    ranks = [start_process(folder, theirs, be_doctor, prepare, flags) for theirs in environments]
    try:
        wait_until(lambda: None not in [rank.exitcode for rank in ranks], 120)
        wait_until(lambda: not any(session_members(rank.pid) for rank in ranks), 3)
    finally:
        for rank in ranks:
            rank.kill()
    output = (folder / "output").read_text()
    report, *others = [json.loads(line) for line in output.splitlines() if line[:1] == "{"]
    assert not others, output
    assert {rank.exitcode for rank in ranks} == {0 if report["ok"] else 1}
    assert not list(folder.rglob("outrigger-doctor-*"))
    return report["ok"], {check["name"]: check for check in report["checks"]}


def failed(checks):
    return [name for name, check in checks.items() if check["ok"] is False]


def install_simulated_gpu():
    from support import simulated_gpu

    simulated_gpu.install()


def test_two_sound_hosts_with_gpus_pass_every_check(tmp_path):
    ok, checks = examine(tmp_path, on_hosts(1, 1), prepare=install_simulated_gpu)
    assert (ok, list(checks)) == (True, NAMES)
    assert checks["devices"]["detail"].startswith("simulated GPU")
    assert "GB/s" in checks["collectives"]["detail"]
    assert "zero2_offload in bf16" in checks["offload"]["detail"]


def on_second_rank(action):
    if os.environ["RANK"] == "1":
        action()


def test_an_old_driver_on_one_host_is_named(tmp_path):
    prepare = partial(on_second_rank, partial(show_gpu, "machine", "535.183.01"))
    ok, checks = examine(tmp_path, on_hosts(1, 1), prepare=prepare)
    assert (ok, failed(checks)) == (False, ["driver"])
    assert checks["driver"]["detail"].startswith("rank 1 on ")
    assert checks["driver"]["advice"].startswith("update the driver")
    assert checks["training"]["ok"] is None


def be_a_bare_container():
    shutil.disk_usage = lambda path, real=shutil.disk_usage: real(path)._replace(free=64 << 20)
    os.environ |= {"CXX": "absent-compiler", "GLOO_SOCKET_IFNAME": "absent0"}


def test_several_faults_each_get_their_own_advice(tmp_path):
    ok, checks = examine(tmp_path, on_hosts(2), "--output-dir", ".", prepare=be_a_bare_container)
    assert (ok, failed(checks)) == (False, ["collectives", "shared memory"])
    assert "GLOO_SOCKET_IFNAME" in checks["collectives"]["advice"]
    assert "--shm-size" in checks["shared memory"]["advice"]
    assert "name a compiler in CXX" in checks["compiler"]["advice"]


def move_to_another_disk():
    os.makedirs("elsewhere")  # noqa: PTH103
    os.chdir("elsewhere")


def test_hosts_that_share_no_folder_are_told(tmp_path):
    prepare = partial(on_second_rank, move_to_another_disk)
    _, checks = examine(tmp_path, on_hosts(1, 1), "--timeout", "9", prepare=prepare)
    assert failed(checks) == ["shared folder"]
    assert "--output-dir" in checks["shared folder"]["advice"]


def hang_in_collectives():
    from outrigger.runtime.distributed import collectives

    lose_dns_once_the_ranks_have_met()
    on_second_rank(partial(setattr, collectives, "all_gather", lambda tensor: time.sleep(1000)))


def test_a_collective_that_hangs_still_gives_a_report(tmp_path):
    ok, checks = examine(tmp_path, on_hosts(2), "--timeout", "5", prepare=hang_in_collectives)
    assert (ok, failed(checks), list(checks)) == (False, ["collectives"], NAMES)
    assert checks["collectives"]["detail"] == "it has not finished in 5 s"


def freeze(rank, module, function):
    if os.environ["RANK"] == str(rank):
        stop = lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
        setattr(sys.modules[f"outrigger.runtime.distributed.{module}"], function, stop)


def test_a_frozen_rank_is_named_and_the_others_leave(tmp_path):
    cases = {  # side by side, since each only waits
        (0, "collectives", "all_gather"): ("collectives", "rank 0"),
        (1, "collectives", "all_gather"): ("collectives", "rank 1"),
        (0, "collectives", "meet"): ("rendezvous", "the ranks could not meet"),
    }
    jobs = []
    for number, case in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        work = be_doctor, partial(freeze, *case), ["--timeout", "5", "--output-dir", "."]
        jobs.append([start_process(folder, theirs, *work) for theirs in on_hosts(2)])
    try:
        for number, ((frozen, *_), (name, blamed)) in enumerate(cases.items()):
            (healthy := jobs[number][1 - frozen]).join(60)
            lines = (tmp_path / str(number) / "output").read_text().splitlines()
            (report,) = [json.loads(line) for line in lines if line[:1] == "{"]
            checks = {check["name"]: check for check in report["checks"]}
            assert (healthy.exitcode, failed(checks)) == (1, [name])
            assert checks[name]["detail"].startswith(blamed)
            assert f"rank {1 - frozen}" not in checks[name]["detail"]
    finally:
        for rank in (rank for job in jobs for rank in job):
            rank.kill()


def test_a_lone_rank_that_freezes_is_reported_by_its_launcher(tmp_path, monkeypatch, capsys):
    from outrigger.cli import doctor

    stop = "import os, signal\nif 'RANK' in os.environ: os.kill(os.getpid(), signal.SIGSTOP)"
    (tmp_path / "sitecustomize.py").write_text(stop)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "LOADING_SECONDS", 0)
    assert outrigger.main(["doctor", "--timeout", "1", "--json", "--device", "cpu"]) == 1
    (check,) = json.loads(capsys.readouterr().out)["checks"]
    assert (check["ok"], check["detail"]) == (False, "no rank has answered in 1 s")


def test_a_host_that_never_starts_is_reported(tmp_path):
    ok, checks = examine(tmp_path, on_hosts(1, 1)[:1], "--timeout", "1")
    assert (ok, failed(checks)) == (False, ["rendezvous"])
    assert "--master_addr" in checks["rendezvous"]["advice"]


def test_a_library_outside_its_range_gets_its_install_command(monkeypatch):
    from outrigger.doctor import software

    monkeypatch.setattr(software.collectives, "exchange", lambda name, value, seconds: [value])
    monkeypatch.setattr(software.metadata, "requires", lambda name: ["timm<0.1", "x; extra=='a'"])
    assert software.versions(1).advice == "run `pip install 'timm<0.1'`"


@pytest.mark.gpu
def test_this_machines_gpus_pass(tmp_path):
    assert outrigger.main(["doctor", "--device", "cuda", "--output-dir", str(tmp_path)]) == 0
