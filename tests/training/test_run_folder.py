"""Mishaps to a run folder cost neither the training nor a file."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from outrigger.checkpoint.format import checkpoint_folders, find_checkpoint
from outrigger.checkpoint.records import read_records
from outrigger_data.errors import UserError
from support.harness import Result
from support.jobs import Job, on_hosts
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, assert_identical, register_models, train_unchanged

PAUSED_AT = 4


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("folder") / "data", [40])


@pytest.fixture(scope="module")
def values(data):
    return SMALL | METHODS["mocov3"] | {"data": data, "precision": "fp32", "save_every": 2}


@pytest.fixture(scope="module")
def unbroken(ranks, values, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    ranks(2)(train_unchanged, values | {"output_dir": folder})
    return Result.read(folder)


@pytest.fixture(scope="module")
def pause(ranks, values, tmp_path_factory):
    """Give a function that returns a paused run, at the path in its config.yaml."""
    kept, place = tmp_path_factory.mktemp("kept") / "run", tmp_path_factory.mktemp("place")
    ranks(2)(train_unchanged, values | {"output_dir": place / "run", "stop_after": PAUSED_AT})
    shutil.copytree(place / "run", kept)

    def pause():
        shutil.rmtree(place)
        return shutil.copytree(kept, place / "run")

    return pause


def train_as_typed(*arguments):
    """`outrigger train`, in a rank that has already joined its job."""
    from outrigger.cli import train as command
    from outrigger.training import run

    def run_rank(work, *_, mistake=None):
        if mistake:
            raise UserError(mistake)
        work()

    register_models()
    run.draw_curves = lambda *_: None
    with mock.patch("outrigger.runtime.launch.job.run_rank", run_rank):
        command.main([str(word) for word in arguments])


def resume(ranks, run, *flags, size=2):
    ranks(size)(train_as_typed, "--config", run / "config.yaml", "--resume", "auto", *flags)


def contents(folder):
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def remove(path):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def put_on_unmounted_disk(path):
    remove(path)
    path.symlink_to("../unmounted/disk")


def swap_file_and_folder(path):
    was_folder = path.is_dir()
    remove(path)
    path.write_text("text") if was_folder else path.mkdir()


def empty(path):
    was_folder = path.is_dir()
    remove(path)
    path.mkdir() if was_folder else path.touch()


def move_and_link(path):
    if path.exists() and not path.is_symlink():
        path.symlink_to(path.rename(Path(tempfile.mkdtemp(dir=path.parent)) / path.name))


def cut_short(path):
    if path.is_file():
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def garble(path):
    if path.is_file():
        path.write_bytes(path.read_bytes()[:-9] + b'\xff\0\n5\n{}\n{"step": "x"}\n')


MISHAPS = [
    *(remove, remove, put_on_unmounted_disk, swap_file_and_folder),
    *(empty, move_and_link, cut_short, garble),
]


def befall(run, chance):
    """Apply a few mishaps, and return where the run is now and what happened to it."""
    story = []
    for _ in range(chance.randint(1, 4)):
        inner = sorted(run.glob("checkpoints/step-*/*")) + sorted(run.glob("checkpoints/step-*"))
        outer = [path for path in sorted(run.iterdir()) if path.name != "config.yaml"]
        # The checkpoints matter most, and each log has to come up too.
        path = chance.choice(chance.choice([outer, outer, inner or outer, inner[-2:] or outer]))
        (mishap := chance.choice(MISHAPS))(path)
        story.append((mishap.__name__, str(path.relative_to(run))))
    if chance.random() < 0.3:
        story.append(("relocate", relocate := chance.choice([shutil.move, shutil.copytree])))
        options = {"symlinks": True} if relocate is shutil.copytree else {}
        run = Path(relocate(run, run.with_name("new"), **options))
    return run, story


def test_after_any_mishaps_a_run_ends_as_the_unbroken_one_or_is_refused_untouched(
    ranks, pause, unbroken
):
    outcomes = Counter()
    for seed in range(int(os.environ.get("OUTRIGGER_TEST_MISHAPS", 20))):
        chance = random.Random(seed)
        run, story = befall(pause(), chance)
        flags = ["--output-dir", run] * chance.randint(0, 1)
        before = contents(run.parent)
        try:
            ranks(2)(resume_on_all_ranks, run, flags)
        except UserError as refusal:
            assert "\n" not in str(refusal)
            assert contents(run.parent) == before, (seed, story)
            outcomes["refused"] += 1
            continue
        final = Result([], find_checkpoint(run))
        torch.testing.assert_close(final.tensors(), unbroken.tensors(), rtol=0, atol=0)
        if (run / "metrics.jsonl").is_file():
            losses = [(one["step"], one["loss"]) for one in read_records(run / "metrics.jsonl")]
            assert losses == sorted(set(losses) & set(enumerate(unbroken.column("loss"), 1)))
            assert losses[-1][0] == 6, (seed, story)
        if run.name == "new":
            old = {path: kept for path, kept in before.items() if run not in (path, *path.parents)}
            assert old.items() <= contents(run.parent).items(), (seed, story)
        outcomes["resumed"] += 1
    assert min(outcomes["refused"], outcomes["resumed"]) >= 4, outcomes


def resume_on_all_ranks(run, flags):
    """Rank 0's refusal is passed on, as the end of the job would be. A start from 0 is a fault."""
    from outrigger.runtime.distributed import collectives
    from outrigger.training import run as training
    from outrigger.training import run_folder

    def from_first_rank(value, real=collectives.from_first_rank):
        if isinstance(value := real(value), UserError):
            raise value
        return value

    def enter_folder(*arguments, real=training._enter_folder):
        try:
            checkpoint = real(*arguments)
        except UserError as refusal:
            if collectives.rank() == 0:
                from_first_rank(refusal)
            raise
        assert checkpoint, "the run starts again"
        return checkpoint

    with (
        mock.patch.object(collectives, "from_first_rank", from_first_rank),
        mock.patch.object(training, "_enter_folder", enter_folder),
    ):
        train_as_typed("--config", run / run_folder.CONFIG, "--resume", "auto", *flags)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_run_is_refused_until_it_is_given_its_folder(
    ranks, pause, unbroken, relocate
):
    old = pause()
    new = Path(relocate(old, old.with_name("new")))
    before = contents(old.parent)
    with pytest.raises(UserError, match=f"`--output-dir {new} --resume auto`"):
        resume(ranks, new)
    assert contents(old.parent) == before
    resume(ranks, new, "--output-dir", new)
    assert_identical(Result.read(new), unbroken)
    resume(ranks, new)  # its config.yaml now names its folder


def test_a_link_to_a_run_and_a_copy_of_its_config_alone_are_no_moved_runs(ranks, pause):
    run = pause()
    run.with_name("link").symlink_to(run)
    resume(ranks, run.with_name("link"), "--stop-after", 5)
    (run.with_name("project") / "checkpoints").mkdir(parents=True)
    shutil.copy(run / "config.yaml", run.with_name("project"))
    resume(ranks, run.with_name("project"))
    assert Result.read(run).column("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("mishap", "also_lost", "message"),
    [
        (put_on_unmounted_disk, ["last_checkpoint", "train.log"], "a link to .*cannot be read"),
        (swap_file_and_folder, [], "cannot be read: Not a directory"),
        (empty, ["train.log", "metrics.jsonl", ".lock"], "has no checkpoint left"),
        (remove, ["last_checkpoint", "metrics.jsonl"], "has no checkpoint left"),
    ],
)
def test_a_run_whose_checkpoints_are_gone_does_not_start_again(
    ranks, pause, mishap, also_lost, message
):
    mishap((run := pause()) / "checkpoints")
    for name in also_lost:
        remove(run / name)
    before = contents(run)
    with pytest.raises(UserError, match=message):
        resume(ranks, run, size=1)
    assert contents(run) == before


def test_a_folder_in_the_place_of_a_config_is_refused_before_anything_changes(ranks, pause):
    swap_file_and_folder((run := pause()) / "ds_config.json")
    before = contents(run)
    with pytest.raises(UserError, match=r"would overwrite \S+/ds_config.json"):
        resume(ranks, run, size=1)
    assert contents(run) == before


def before_steps(actions):
    from outrigger.training import run
    from outrigger.training.monitoring import curves
    from outrigger.training.trainer import Trainer

    def step(trainer, index, views, real=Trainer.step):
        for action in actions.get(index + 1, []):
            action()
        return real(trainer, index, views)

    Trainer.step, run.draw_curves = step, curves.draw_curves


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_killed_before_its_first_save_starts_again(ranks, data, tmp_path):
    flags = ("--data", data, "--iters", 3, "--workers", 0, "--resume", "auto")
    with Job(tmp_path, on_hosts(1), *flags, prepare=partial(before_steps, {3: [die]})) as job:
        assert job.finish()[0] == [-signal.SIGKILL]
    for lost in ("last_checkpoint", "train.log", "metrics.jsonl"):
        run = shutil.copytree(job.run, tmp_path / f"without-{lost}")
        remove(run / lost)
        resume(ranks, run, "--output-dir", run, "--stop-after", 1, size=1)
        assert Result.read(run).column("step") == [1]


LOGS = ["metrics.jsonl", "knn.jsonl", "tensorboard", "train.log", "profile", "curves.png"]


def test_a_job_outlives_its_logs_and_begins_them_again(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    actions = {
        2: [partial(put_on_unmounted_disk, run / name) for name in LOGS],
        5: [partial(remove, run / name) for name in LOGS],
    }
    flags = ("--data", data, "--val-data", data, "--iters", 5, "--workers", 0, "--profile")
    flags += ("--eval-every", 3)
    with Job(tmp_path, on_hosts(1), *flags, prepare=partial(before_steps, actions)) as job:
        codes, output = job.finish()
    assert codes == [0]
    assert "Traceback" not in output
    assert output.count("metrics.jsonl could not be written") == 1
    assert Result.read(run).column("step") == [5]
    assert json.loads((run / "knn.jsonl").read_text())["step"] == 5
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [5]
    assert (run / "curves.png").exists()


@pytest.mark.parametrize("mishap", [put_on_unmounted_disk, swap_file_and_folder])
def test_a_run_resumes_and_ends_though_no_log_can_be_written(ranks, pause, unbroken, mishap):
    run = pause()
    (run / "profile").mkdir()
    for name in LOGS:
        mishap(run / name)
    flags = {"output_dir": run, "resume": "auto", "profile": True}
    ranks(2)(train_unchanged, flags, run / "config.yaml")
    final = Result([], find_checkpoint(run))
    torch.testing.assert_close(final.tensors(), unbroken.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize("lines", [None, '{"step": 1, "loss": 2.0}\n5\n{"step": 2, "lo'])
def test_curves_are_drawn_from_whatever_is_left(tmp_path, lines):
    from outrigger.training.monitoring.curves import draw_curves

    if lines:
        (tmp_path / "metrics.jsonl").write_text(lines)
    draw_curves(tmp_path, "accuracy", ())
    assert (tmp_path / "curves.png").exists() == bool(lines)


def forget_the_temporary_folder():
    """As in a process that was started with its TMPDIR, and not forked."""
    tempfile.tempdir = None
    multiprocessing.current_process()._config.pop("tempdir", None)


def test_workers_hand_over_their_pixels_under_a_long_tmpdir(data, tmp_path):
    (long := tmp_path / ("job-" * 40)).mkdir()
    environment = [on_hosts(1)[0] | {"TMPDIR": long}]
    flags = ("--data", data, "--val-data", data, "--iters", 1, "--workers", 1)
    with Job(tmp_path, environment, *flags, prepare=forget_the_temporary_folder) as job:
        assert job.finish(60)[0] == [0]
    assert [record["step"] for record in read_records(job.run / "knn.jsonl")] == [0, 1]
    assert [path.name for path in checkpoint_folders(job.run)] == ["step-1"]
