"""In mixed precision, gradient accumulation and the teacher's EMA have fp32's accuracy."""

from contextlib import closing
from unittest import mock

import pytest
import torch

from outrigger.runtime.distributed import collectives
from outrigger.runtime.zero.optimizers import Hyperparameters
from support.harness import (
    CONFIGS,
    STAGES,
    make_trainer,
    own_rows,
    relative_error,
    write_config,
)
from support.small_steps import LOW_SCALE, batches, moco

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PLACES = ("device", "sharded", "host")


def accumulation_error(micro_batches, precision, **values):
    """Return the second update's distance from the exact sum of the gradients, in epsilons."""
    values |= {"batch_size": 2, "grad_accum": micro_batches, "optimizer": "sgd"}
    method = moco(precision=precision, **values)
    names = [name for name, _ in method.student.named_parameters()]
    pixels = torch.Generator().manual_seed(collectives.rank())
    with closing(make_trainer(method, 2).engine) as engine:
        arrived = {name: [] for name in names}
        for name, parameter in method.student.named_parameters():
            parameter.register_hook(lambda g, own=arrived[name]: own.append(g.flatten().clone()))
        for lr in (0.0, 1.0):  # the first step must leave nothing behind
            before = engine.collect(names, None, 0)
            for _ in range(micro_batches):
                view = torch.randint(200, 256, (2, 8, 8, 3), generator=pixels).byte()
                engine.backward(engine([view.to(collectives.device())]).mean())
            update = engine.update(Hyperparameters(lr, 1e-30, 0.0))
        after = engine.collect(names, None, 0)
    sums = [torch.stack(own[micro_batches:]).cpu().double().sum(0) for own in arrived.values()]
    exact = collectives.all_sum(torch.cat(sums)) / collectives.world_size() / update.loss_scale
    assert float(update.grad_norm) == pytest.approx(exact.norm().item(), rel=0.2)
    step = collectives.from_first_rank([(before[name] - after[name]).flatten() for name in after])
    return relative_error(torch.cat(step).double(), exact) / torch.finfo(HALVES[precision]).eps


@pytest.fixture
def accumulate(tmp_path):
    def accumulate(group, config, precision, micro_batches=20, **keys):
        file = write_config(tmp_path, config, **LOW_SCALE, zero_optimization=keys)
        values = {"ds_config": file, "output_dir": tmp_path}
        return group(accumulation_error, micro_batches, precision, **values)[0]

    return accumulate


@pytest.mark.parametrize("config", CONFIGS)
def test_gradients_accumulate_in_fp32(ranks, accumulate, config):
    """Rounding the sum once, and once more between the ranks, costs 0.3 epsilons."""
    for size, precision in ((2, "bf16"), (1, "fp16")):
        assert accumulate(ranks(size), config, precision) < 0.4


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ("zero1", {"overlap_comm": True, "reduce_bucket_size": 300}),
        ("zero1", {"offload_optimizer": {"device": "cpu"}}),
        ("zero2", {"reduce_scatter": False, "reduce_bucket_size": 300}),
        ("zero2", {"contiguous_gradients": False, "reduce_bucket_size": 300}),
        ("zero2", {"use_multi_rank_bucket_allreduce": False, "round_robin_gradients": True}),
        ("zero2_offload", {"contiguous_gradients": False, "reduce_bucket_size": 300}),
        ("zero3", {"reduce_scatter": False, "sub_group_size": 200}),
    ],
)
def test_they_do_so_however_the_gradient_travels(ranks, accumulate, config, keys):
    assert accumulate(ranks(2), config, "bf16", **keys) < 0.4


@pytest.mark.parametrize("config", CONFIGS)
def test_they_do_so_on_a_gpu(on_gpus, accumulate, config):
    assert accumulate(on_gpus, config, "bf16", micro_batches=3) < 0.4


def sent_as(limit, **values):
    with mock.patch("outrigger.runtime.zero.accumulation.BF16_RANKS", limit):
        with closing(make_trainer(moco(precision="bf16", **values), 1).engine) as engine:
            # One micro-batch pays for no sum.
            assert engine.deepspeed.get_data_types()[1] == torch.bfloat16
            assert not (engine._reduction and engine._reduction._total)
        return engine.deepspeed.communication_data_type, accumulation_error(2, "bf16", **values)


@pytest.mark.parametrize("config", STAGES)
def test_many_ranks_add_up_their_gradients_in_fp32(ranks, tmp_path, config):
    values = {"ds_config": write_config(tmp_path, config), "output_dir": tmp_path}
    for limit, expected in ((1, torch.float32), (2, torch.bfloat16)):
        dtype, error = ranks(2)(sent_as, limit, **values)[0]
        assert dtype == expected and error < 0.4


def ema_error(**values):
    """Return the teacher's largest distance from an exact EMA of the masters, and from its own
    rounding. It starts apart from the student, but for one of two frozen parameters."""
    method = moco(rate=0.01, optimizer="sgd", **values)
    layer = method.student.encoder[0].requires_grad_(False)
    with torch.no_grad():
        for name, parameter in method.teacher.named_parameters():
            parameter.mul_(1 if name == "encoder.0.weight" else 1.001)
    exact = {n: p.detach().double() for n, p in method.teacher.named_parameters()}
    frozen = {f"encoder.0.{n}": p.detach().clone() for n, p in layer.named_parameters()}
    trainer = make_trainer(method, 2)
    with closing(trainer.engine) as engine:
        for number, views in enumerate(batches(2)):
            student = engine.collect(list(engine.fragments), None, 0) | frozen
            for name in student:
                exact[name].lerp_(student[name].double(), 0.1)
            assert trainer.step(number, own_rows(trainer, views)).update.applied
        saved = trainer.ema_teachers["teacher"].collect(list(exact), 0)
    live = collectives.from_first_rank(saved)
    for name, parameter in method.teacher.named_parameters():
        assert torch.equal(parameter.cpu(), live[name].to(parameter.dtype)), name
    return max((relative_error(saved[name].double(), exact[name]) for name in saved), default=0)


@pytest.mark.parametrize("config", CONFIGS)
def test_the_teacher_averages_the_master_weights(ranks, tmp_path, config):
    values = {"ds_config": write_config(tmp_path, config, **LOW_SCALE), "output_dir": tmp_path}
    cases = [(2, "bf16", place) for place in PLACES] + [(1, "fp16", "device")]
    for size, precision, place in cases:
        own = {"precision": precision, "teacher_placement": place}
        assert ranks(size)(ema_error, **values, **own)[0] < 2e-7


@pytest.mark.parametrize(
    ("config", "place"),
    [("zero0", "device"), ("zero1", "host"), ("zero2_offload", "device"), ("zero3", "host")],
)
def test_it_does_so_on_a_gpu(on_gpus, tmp_path, config, place):
    values = {"ds_config": write_config(tmp_path, config), "output_dir": tmp_path}
    assert on_gpus(ema_error, **values, precision="bf16", teacher_placement=place)[0] < 2e-7
