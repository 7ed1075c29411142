"""Each fault ends the job with its message and exit code, and leaves no process behind."""

import errno
import os
import re
import signal
import time
from functools import partial

import psutil
import pytest

from outrigger.checkpoint.format import checkpoint_folders
from support.harness import Result
from support.jobs import (
    Job,
    errors,
    lose_dns_once_the_ranks_have_met,
    on_hosts,
    wait_for_steps,
    wait_until,
)
from support.sample_data import write_images

FOREVER = ("--iters", 10**6)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("faults") / "data", [40])


@pytest.fixture
def start(tmp_path, data):
    def start(*arguments, slots=(2,), **options):
        return Job(tmp_path, on_hosts(*slots), "--data", data, *arguments, **options)

    return start


def before_step(number, rank, action):
    from outrigger.training.trainer import Trainer

    def step(trainer, index, views, real=Trainer.step):
        if index + 1 == number and os.environ["RANK"] == str(rank):
            action()
        return real(trainer, index, views)

    Trainer.step = step


def during_save(step, action):
    """Rank 1 writes half a file of that step's checkpoint, and then does `action`."""
    from outrigger.training import checkpoint_saving

    def write(file, data, real=checkpoint_saving.write_durably):
        struck = f"step-{step}." in str(file) and os.environ["RANK"] == "1"
        real(file, data[: len(data) // 2] if struck else data)
        if struck:
            action()

    checkpoint_saving.write_durably = write


def read_a_dead_disk():
    time.sleep(1000)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_mistake_on_every_rank_is_the_only_output(start):
    with start("--epohcs", 3) as job:
        assert job.finish() == ([1, 1], "error: unknown flag --epohcs; did you mean --epochs?\n")


@pytest.mark.parametrize("how", ["SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP", "STOP", "time"])
def test_a_request_to_stop_saves_one_step_on_all_ranks(start, how):
    if how == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("running under nohup")
    with start(*FOREVER, *(["--time-limit", 0.01] * (how == "time"))) as job:
        wait_for_steps(job.run, 1)
        if how == "STOP":
            (job.run / "STOP").touch()
        elif how != "time":
            os.killpg(job.ranks[1].pid, getattr(signal, how))  # the rank and its worker
        codes, output = job.finish()
    result = Result.read(job.run)
    why = {"STOP": "the run folder had a STOP file", "time": "--time-limit has passed"}
    assert (codes, errors(output)) == ([0, 0], [])
    assert f"step {len(result.metrics)}, because {why.get(how, 'a signal arrived')}" in output
    assert result.checkpoint.step == len(result.metrics)
    assert not (job.run / "STOP").exists()


def signal_on_the_way_out():
    from outrigger.runtime.distributed import collectives

    def disconnect(real=collectives.disconnect):
        real()
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)

    collectives.disconnect = disconnect


def test_a_signal_does_not_fail_a_job_that_is_already_leaving(start):
    with start(*FOREVER, "--time-limit", 0.01, prepare=signal_on_the_way_out) as job:
        assert job.finish()[0] == [0, 0]


def close_the_terminal():
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.close(reading)


def test_a_run_whose_output_nobody_reads_still_saves(start):
    prepare = partial(before_step, 2, 0, close_the_terminal)
    with start("--iters", 3, "-p", 1, prepare=prepare) as job:
        assert job.finish()[0] == [0, 0]
    assert Result.read(job.run).checkpoint.step == 3


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank_ends_a_peer_that_no_collective_would_wake(start, killed):
    """So it is under NCCL, which does not notice a dead peer."""
    other = 1 - killed
    with start(*FOREVER, prepare=partial(before_step, 2, other, read_a_dead_disk)) as job:
        wait_for_steps(job.run, 1)
        time.sleep(0.5)
        job.ranks[killed].kill()
        codes, output = job.finish(30)
    assert (codes[killed], codes[other]) == (-signal.SIGKILL, 1)
    (message,) = errors(output)
    assert re.search(rf"rank {killed} on \S+ has died|lost contact with rank 0", message)
    assert f"stack of rank {other}" in job.log()
    assert "in read_a_dead_disk" in job.log()


def meet_briefly():
    from outrigger.runtime.launch import job

    job.RENDEZVOUS_SECONDS = 0


@pytest.mark.parametrize("started", [0, 1])
def test_a_host_that_never_starts_ends_the_other(tmp_path, data, started):
    alone = [on_hosts(1, 1)[started]]
    with Job(tmp_path, alone, "--data", data, "--timeout", 1, prepare=meet_briefly) as job:
        codes, output = job.finish(30)
    assert codes == [1]
    (message,) = re.findall(r"^error: (.*)", output, re.MULTILINE)
    assert message.startswith("the ranks could not meet at 127.0.0.1:")
    assert "Traceback" not in output


def test_a_killed_worker_ends_the_job_though_dns_is_down(start):
    with start(*FOREVER, prepare=lose_dns_once_the_ranks_have_met) as job:
        wait_for_steps(job.run, 1)
        (worker,) = psutil.Process(job.ranks[1].pid).children()
        worker.kill()
        codes, output = job.finish(30)
    assert codes == [1, 1]
    (message,) = errors(output)
    assert re.match(r"a loader's worker of rank 1 on \S+ has died", message)
    assert "rank 1 DEBUG the run stopped\nTraceback" in job.log()
    assert "stack of rank 0" in job.log()


def test_a_hang_ends_the_job_after_the_timeout_with_every_stack(start):
    prepare = partial(before_step, 2, 1, read_a_dead_disk)
    with start(*FOREVER, "--timeout", 2, prepare=prepare) as job:
        wait_for_steps(job.run, 1)
        codes, output = job.finish(2 + 20)
    assert codes == [1, 1]
    (message,) = errors(output)
    assert "has made no progress for 2 s" in message
    stacks = dict(re.findall(r"stack of rank (\d), MainThread:\n((?:  .*\n)+)", job.log()))
    assert "in all_gather" in stacks["0"]
    assert "in read_a_dead_disk" in stacks["1"]


@pytest.mark.parametrize("silent", [0, 1])
def test_a_host_that_falls_silent_ends_the_others(start, silent):
    """A stopped process keeps its connections open and answers nothing, like a cut link."""
    with start(*FOREVER, "--timeout", 2, slots=(1, 1)) as job:
        wait_for_steps(job.run, 2)
        os.kill(job.ranks[silent].pid, signal.SIGSTOP)
        wait_until(lambda: job.ranks[1 - silent].exitcode is not None, 2 + 20)
        job.ranks[silent].kill()
        codes, output = job.finish()
    assert codes[1 - silent] == 1
    (message,) = errors(output)
    assert "has made no progress for 2 s" in message
    assert ("no answer from rank 1" in output) == (silent == 1)
    assert f"stack of rank {1 - silent}" in job.log()


@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        (die, [1, -signal.SIGKILL], "has died|lost contact"),
        (fill_the_disk, [1, 1], "step-3 could not be written: No space left on device"),
    ],
)
def test_a_failed_save_leaves_the_previous_checkpoint_good(start, fault, expected, message):
    flags = ("--iters", 4, "--save-every", 1, "--keep", 1, "--resume", "auto")
    with start(*flags, prepare=partial(during_save, 3, fault)) as job:
        codes, output = job.finish()
    assert codes == expected
    assert re.search(message, *errors(output))
    assert Result.read(job.run).checkpoint.step == 2
    with start(*flags, slots=(1,)) as job:
        assert job.finish()[0] == [0]
    assert [path.name for path in (job.run / "checkpoints").iterdir()] == ["step-4"]
    assert Result.read(job.run).column("step") == [1, 2, 3, 4]


def test_a_second_job_is_refused_and_so_is_a_changed_resume(start, tmp_path, data):
    with start(*FOREVER, slots=(1,)) as first:
        wait_for_steps(first.run, 1)
        (tmp_path / "other").mkdir()
        flags = ("--data", data, *FOREVER, "--output-dir", first.run, "--resume", "auto")
        with Job(tmp_path / "other", on_hosts(2), *flags) as second:
            assert second.finish() == ([1, 1], f"error: another job is writing to {first.run}\n")
        first.ranks[0].terminate()
        assert first.finish()[0] == [0]
    saved = checkpoint_folders(first.run)
    with Job(tmp_path / "other", on_hosts(2), *flags, "--lr", 0.3) as changed:
        codes, output = changed.finish()
    assert codes == [1, 1]
    assert "--lr was 0.6 and is now 0.3" in errors(output)[0]
    assert checkpoint_folders(first.run) == saved


def never_connect():
    from outrigger.runtime.distributed import collectives

    meet_briefly()
    collectives.barrier = read_a_dead_disk


def test_a_first_collective_that_hangs_ends_the_job_and_names_the_network(start):
    with start("--timeout", 4, prepare=never_connect) as job:
        codes, output = job.finish(40)
    assert codes == [1, 1]
    (message,) = errors(output)
    assert re.search("gloo has not joined them in 4 s; .* GLOO_SOCKET_IFNAME", message)
