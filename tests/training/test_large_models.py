"""A student that is partitioned as it arrives, and a teacher whose average is sharded."""

import copy
import re
from unittest import mock

import psutil
import pytest
import torch

from outrigger.models.encoders import build_encoder
from outrigger.models.unfilled_weights import SparingMemory
from outrigger.runtime.distributed import collectives
from support.harness import Result, write_config
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, assert_close, assert_identical, train


@pytest.fixture
def run(tmp_path):
    base = SMALL | METHODS["mocov3"] | {"data": write_images(tmp_path / "data", [24]), "iters": 4}

    def run(group, name, config, work=train, **values):
        own = {"output_dir": tmp_path / name, "ds_config": write_config(tmp_path, config)}
        run.answers = group(work, base | own | values)
        return Result.read(tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("config", "precision", "place"),
    [("zero0", "bf16", "sharded"), ("zero3_offload", "bf16", "host"), ("zero1", "fp16", "host")],
)
def test_the_teachers_placement_changes_no_bit_and_no_checkpoint(
    ranks, run, config, precision, place
):
    values = {"precision": precision, "stop_grad_conv1": True, "resume": "auto"}
    whole = run(ranks(2), "whole", config, **values)
    run(ranks(2), "moved", config, **values, stop_after=1)
    run(ranks(2), "moved", config, **values, stop_after=3, teacher_placement=place)
    assert_identical(run(ranks(2), "moved", config, **values), whole)


def test_a_sharded_teacher_works_on_gpus_and_resumes_on_other_ranks(ranks, on_gpus, run):
    whole = run(ranks(1), "whole", "zero0", precision="fp32")
    values = {"precision": "fp32", "resume": "auto"}
    run(ranks(3), "moved", "zero2", **values, teacher_placement="sharded", stop_after=1)
    run(on_gpus, "moved", "zero3", **values, teacher_placement="host", stop_after=2)
    assert_close(run(on_gpus, "moved", "zero3", **values, teacher_placement="sharded"), whole)


def test_a_run_that_learns_nothing_keeps_its_unrounded_start_on_every_layout(ranks, run):
    values = {"lr": 1e-12, "stop_grad_conv1": True, "resume": "auto", "iters": 5}
    start = run(ranks(1), "start", "zero0", **values, precision="fp32", stop_after=1).tensors()
    weights = [n for n in start if re.fullmatch(r"(student|teacher)\..*\.(weight|bias)", n)]
    layouts = [(2, "zero1"), (1, "zero3"), (2, "zero0"), (2, "zero2_offload"), (2, "zero3")]
    for step, (size, config) in enumerate(layouts, 1):
        now = run(ranks(size), "still", config, **values, precision="bf16", stop_after=step)
        ours, theirs = ({name: one[name] for name in weights} for one in (now.tensors(), start))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-8)


def train_as_the_command_does(values):
    """Return the most bytes that the student's parameters held, between two that arrived."""
    from outrigger.runtime import parallelize

    prepare, most = parallelize.prepare, [0]

    def watched(network, dtype, sync_bn, take):
        def counting(names, whole):
            take(names, whole)
            most.append(sum(p.untyped_storage().nbytes() for p in network.parameters()))

        is_student = any(parameter.requires_grad for parameter in network.parameters())
        prepare(network, dtype, sync_bn, counting if is_student else take)

    with mock.patch.object(parallelize, "prepare", watched):
        train(values)
    return max(most)


def test_under_zero3_ranks_that_draw_nothing_start_from_the_seeds_weights(ranks, run):
    values = {"arch": "test_vit", "cropsize": 32, "precision": "fp32", "resume": "auto"}
    values |= {"moco_mlp_dim": 256, "optimizer": "sgd", "lr": 0.1}
    whole = run(ranks(1), "whole", "zero0", **values)
    run(ranks(2), "parts", "zero3", train_as_the_command_does, **values, stop_after=2)
    assert max(run.answers) < 1000  # bytes, in stand-ins
    assert_close(run(ranks(2), "parts", "zero3", train_as_the_command_does, **values), whole)


def growth_in_building(draws):
    before = psutil.Process().memory_info().rss
    with SparingMemory(draws):
        shape = {"embed_dim": 2048, "depth": 1, "num_heads": 8}
        student = build_encoder("test_vit", 32, model_args=shape).module
        teacher = copy.deepcopy(student)
    grown = psutil.Process().memory_info().rss - before
    with torch.no_grad():
        teacher.blocks[0].mlp.fc1.weight.fill_(7)
    assert (student.blocks[0].mlp.fc1.weight != 7).all()
    return grown / sum(p.nbytes for p in student.parameters())


def test_a_teacher_shares_the_students_memory_and_an_undrawn_student_has_none(ranks):
    assert ranks(1)(growth_in_building, False)[0] < 0.3
    assert ranks(1)(growth_in_building, True)[0] < 1.3


def teachers_random_tensor(folder):
    """A plug-in's encoder draws it after a large layer, and no state dict holds it."""
    import timm

    from outrigger.training.recipes import resolve
    from outrigger.training.starting_networks import build_method

    def with_random_tensor(pretrained=False, **options):
        model = timm.create_model("test_resnet", **options)
        torch.nn.Linear(256, 256)
        model.random_tensor = torch.randn(3)
        return model

    timm.models.register_model(with_random_tensor)
    file = folder / f"{collectives.rank()}.pth"
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), file)
    values = {"method": "seed", "distill": str(file), "teacher_arch": "with_random_tensor"}
    values |= {"arch": "test_resnet", "teacher_mean": [0.5], "teacher_std": [0.5], "queue": 256}
    settings = resolve(values | {"data": "unused", "output_dir": "unused", "cropsize": 32})
    return build_method(settings, stage=3, resumes=False).teacher.encoder.random_tensor.tolist()


def test_under_zero3_a_plugins_frozen_teacher_is_the_same_on_every_rank(ranks, tmp_path):
    first, second = ranks(2)(teachers_random_tensor, tmp_path)
    assert first == second
