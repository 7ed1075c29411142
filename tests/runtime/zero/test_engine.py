"""The update is the same on every stage, in every precision, however the batch is split."""

import math
from contextlib import closing, contextmanager

import pytest
import torch
import torch.distributed as dist

from outrigger.checkpoint.format import checkpoint_folders
from outrigger.runtime.distributed.collectives import GATHER_INTO_ONE
from outrigger.runtime.launch import job
from outrigger.runtime.zero.config.restrictions import RESTRICTED
from outrigger.runtime.zero.optimizers import squared_norms
from outrigger_data.errors import UserError
from support.harness import CONFIGS, STAGES, make_trainer, own_rows, relative_error, write_config
from support.small_steps import (
    LOW_SCALE,
    assert_same_step,
    batches,
    follow_slowly,
    moco,
    smooth_network,
    train,
    train_poisoned,
)

# ZeRO's switches that change how the gradient or the weights travel.
SUPPORTED = [
    ("zero2", {"reduce_scatter": False, "allgather_partitions": False}),
    ("zero2", {"contiguous_gradients": False, "use_multi_rank_bucket_allreduce": False}),
    ("zero2", {"cpu_offload": True, "retain_gpu_grad_partition_until_step": True}),
    ("zero3", {"zero_hpz_partition_size": 2, "memory_efficient_linear": False}),
    ("zero3", {"stage3_use_all_reduce_for_fetch_params": True, "cpu_offload_param": True}),
    ("zero3", {"stage3_allgather_sequential": True}),
]
# These size buffers, serve DeepSpeed's own checkpoints or optimizers, or are tested by themselves.
HARMLESS = """stage reduce_bucket_size allgather_bucket_size overlap_comm sub_group_size
    load_from_fp32_weights elastic_checkpoint offload_param offload_optimizer
    cpu_offload_use_pin_memory stage3_prefetch_bucket_size stage3_param_persistence_threshold
    stage3_model_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance
    stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
    ignore_unused_parameters round_robin_gradients parameter_alignment pipeline_loading_checkpoint
    override_module_apply log_trace_cache_warnings enable_sanity_checks
    save_muon_momentum_buffer_in_memory"""


@pytest.fixture
def run(ranks, tmp_path):
    def run(size, config, changes=None, function=train, **values):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        file = write_config(folder, config, **(changes or {}))
        answers = ranks(size)(function, output_dir=folder / "run", ds_config=file, **values)
        return answers[0] if function is train else answers

    return run


@pytest.mark.parametrize("optimizer", ["sgd", "lars"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_half_precision_step_moves_the_weights_as_fp32_does(run, config, precision, optimizer):
    exact, expected = run(1, "zero0", optimizer=optimizer)
    result, actual = run(2, config, LOW_SCALE, optimizer=optimizer, precision=precision)
    assert result.column("loss_scale") == [256 if precision == "fp16" else 1]
    assert result.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.05)
    assert_same_step(actual, expected)
    # LARS moves matrices so little that the biases would hide an error in them.
    matrix = slice(0, 23 * 3 * 8 * 8)
    assert_same_step(actual[matrix], expected[matrix])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("config", STAGES)
def test_half_precision_accumulates_and_keeps_fp32_statistics(run, config, precision):
    values = {"model": "norm", "optimizer": "sgd", "batch_size": 16, "grad_accum": 2}
    exact, expected = run(1, "zero0", **values)
    result, actual = run(2, config, LOW_SCALE, precision=precision, **values)
    assert (actual.norm() / expected.norm()).item() == pytest.approx(1, abs=0.05)
    for name, tensor in result.tensors().items():
        if "running_var" in name:
            assert tensor.dtype == torch.float32
            assert relative_error(tensor, exact.tensors()[name]) < 0.01


@pytest.mark.parametrize("optimizer", ["lars", "adamw"])
@pytest.mark.parametrize("config", CONFIGS)
def test_accumulation_gives_the_update_of_the_whole_batch(run, config, optimizer):
    values = {"steps": 2, "optimizer": optimizer, "rate": 1.0 if optimizer == "lars" else 0.01}
    whole, expected = run(1, "zero0", batch_size=32, **values)
    split, actual = run(2, config, batch_size=8, grad_accum=4, **values)
    assert split.column("loss") == pytest.approx(whole.column("loss"), abs=1e-5)
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ("zero2", {"train_micro_batch_size_per_gpu": 2}),
        ("zero2", {"zero_optimization": {"round_robin_gradients": True}}),
        ("zero1", {"zero_optimization": {"parameter_alignment": True, "reduce_bucket_size": 100}}),
        ("zero3", {"zero_optimization": {"sub_group_size": 200}}),
        ("zero3_offload", {"zero_optimization": {"offload_param": {"device": "cpu"}}}),
        ("zero1", {"prescale_gradients": True, "gradient_predivide_factor": 4.0}),
        *((config, {"zero_optimization": keys}) for config, keys in SUPPORTED),
    ],
)
def test_other_deepspeed_settings_leave_the_update_alone(run, config, changes):
    _, expected = run(1, "zero0", steps=2, rate=1.0)
    assert relative_error(run(2, config, changes, steps=2, rate=1.0)[1], expected) < 1e-4


def zero_keys():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    return {field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()}


def test_each_of_zeros_keys_is_supported_or_refused(ranks):
    refused = {key.removeprefix("zero_optimization.") for key in RESTRICTED}
    supported = {key for _, keys in SUPPORTED for key in keys}
    assert ranks(1)(zero_keys)[0] - refused - supported == set(HARMLESS.split())


def time_outs(**values):
    with closing(make_trainer(moco(**values), 1).engine) as engine:
        group = engine.deepspeed.data_parallel_group
        assert group is not dist.group.WORLD
        own = group._get_backend(torch.device("cpu")).options._timeout
    return [t.total_seconds() for t in (own, dist.distributed_c10d._get_default_timeout("nccl"))]


def test_deepspeeds_own_process_group_has_our_time_out(run):
    assert run(2, "zero2", function=time_outs)[0] == [job.COLLECTIVE_SECONDS + 60] * 2


@pytest.mark.parametrize("config", CONFIGS)
def test_an_overflow_does_not_stay_in_the_fp32_sum(run, config):
    values = {"function": train_poisoned, "where": "gradient", "precision": "bf16"}
    changes = {"data_types": {"grad_accum_dtype": "fp32"}}  # as other trainers' files have it
    result = run(2, config, changes, steps=3, bad=[1], batch_size=16, grad_accum=2, **values)[0]
    assert result.column("skipped") == [False, True, False]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("config", CONFIGS)
def test_clipping_shortens_the_step_to_the_stated_norm(run, config, precision):
    values = {"optimizer": "sgd", "weight_decay": 0, "rate": 1.0, "precision": precision}
    result, step = run(2, config, LOW_SCALE, clip_grad=0.01, **values)
    assert result.column("grad_norm")[0] > 0.1
    assert step.norm().item() == pytest.approx(0.01, rel=0.002)


def test_adamw_in_half_precision_starts_from_step_zero_and_unrounded_weights(run):
    """Stage 0 takes a trial step when it starts, and every stage rounds before it copies."""
    values = {"optimizer": "adamw", "rate": 1e-5, "weight_decay": 0, "precision": "bf16"}
    _, step = run(1, "zero0", **values)
    assert step.abs().median().item() == pytest.approx(1e-5, rel=0.01)


def inspect_teacher(**values):
    trainer = make_trainer(moco(**values), 1)
    with closing(trainer.engine):
        trainer.step(0, own_rows(trainer, batches(1)[0]))
        known = {fragment.master for fragment in trainer.engine.fragments.values()}
        known |= set(trainer.engine.deepspeed.parameters())
        storages = {tensor.untyped_storage().data_ptr() for tensor in known}
        return [
            (
                p.shape,
                hasattr(p, "ds_id"),
                p.requires_grad,
                p.untyped_storage().data_ptr() in storages,
            )
            for p in trainer.method.teacher.parameters()
        ], [p.numel() for p in trainer.method.student.parameters()]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("config", CONFIGS)
def test_the_teacher_is_whole_and_unknown_to_the_optimizer(run, config, precision):
    for teacher, student in run(2, config, function=inspect_teacher, precision=precision):
        assert teacher == [(p.shape, False, False, False) for p in smooth_network().parameters()]
        assert any(student) != config.startswith("zero3"), "only stage 3 partitions the student"


@pytest.mark.parametrize("config", ["zero1", "zero3"])
def test_the_teacher_moves_by_less_than_bf16_can_hold(run, config):
    weight = run(2, config, function=follow_slowly, precision="bf16")[0]
    assert (weight - 1).mean().item() == pytest.approx(0.5 * (1 - 0.9999**3), rel=0.01)


@contextmanager
def counting_collectives():
    calls, names = [], ("all_gather", "all_reduce", "broadcast", "reduce", GATHER_INTO_ONE)
    originals = {name: getattr(dist, name) for name in names}
    for name, real in originals.items():
        setattr(dist, name, lambda *a, real=real, **k: calls.append(1) or real(*a, **k))
    try:
        yield calls
    finally:
        vars(dist).update(originals)


def count_collectives(**values):
    trainer = make_trainer(moco(**values), 1)
    with closing(trainer.engine):
        engine, counts = trainer.engine, []

        def counted(*args, step=engine.optimizer.step):
            with counting_collectives() as calls:
                step(*args)
            counts.append(len(calls))

        engine.optimizer.step = counted
        trainer.step(0, own_rows(trainer, batches(1)[0]))
        with counting_collectives() as calls:
            trainer.ema_teachers["teacher"].follow(0.9)
        return sum(counts), len(calls)


@pytest.mark.parametrize(
    ("config", "expected"),
    [("zero0", (0, 0, 0, 0)), ("zero2", (1, 0, 1, 1)), ("zero3", (1, 1, 1, 1))],
)
def test_lars_and_the_teacher_need_at_most_one_collective_each(run, config, expected):
    values = {"function": count_collectives, "layers": 12}
    assert run(2, config, **values)[0] + run(2, config, **values, precision="bf16")[0] == expected


@pytest.mark.parametrize(
    ("precision", "where"), [("fp16", "gradient"), ("bf16", "teacher"), ("fp32", "student")]
)
@pytest.mark.parametrize("config", CONFIGS)
def test_an_overflow_on_one_rank_skips_the_step_on_all(run, config, precision, where):
    values = {"function": train_poisoned, "where": where, "precision": precision}
    clean = run(2, config, LOW_SCALE, steps=1, bad=[], **values)[0]
    ends_badly = run(2, config, LOW_SCALE, steps=2, bad=[1], **values)[0]
    before, after = clean.tensors(), ends_badly.tensors()
    for name in before:
        if name.startswith("teacher") and "running" not in name:
            assert after[name].isfinite().all(), name
        else:
            assert torch.equal(after[name], before[name]), name

    recovers = run(2, config, LOW_SCALE, steps=3, bad=[1], **values)[0]
    assert recovers.column("skipped") == [False, True, False]
    assert recovers.column("loss_scale") == ([256, 256, 128] if precision == "fp16" else [1, 1, 1])
    assert math.isfinite(recovers.column("loss")[2])
    assert recovers.checkpoint.manifest["engine"]["updates"] == 2


@pytest.mark.parametrize("steps", [5, 20])
def test_a_loss_that_stays_non_finite_stops_the_run_and_keeps_its_checkpoint(run, tmp_path, steps):
    with pytest.raises(UserError, match="loss has not been finite since step 3,"):
        run(2, "zero2", function=train_poisoned, steps=steps, bad=range(2, 99), where="student")
    assert [path.name for path in checkpoint_folders(tmp_path / "0/run")] == ["step-1", "step-2"]


def test_a_gradient_that_no_loss_scale_cures_stops_the_run(run):
    values = {"steps": 60, "bad": range(99), "where": "gradient", "precision": "fp16"}
    with pytest.raises(UserError, match=r"gradient has not been finite .* loss scale of 1,"):
        run(1, "zero1", LOW_SCALE, function=train_poisoned, **values)


def test_weights_that_became_infinite_are_not_saved(run, tmp_path):
    with pytest.raises(UserError, match="of the student is no longer finite"):
        run(1, "zero1", optimizer="sgd", rate=1e38, weight_decay=1e6)
    assert checkpoint_folders(tmp_path / "0/run") == []


def test_a_setting_that_deepspeed_refuses_is_a_clear_error(run):
    with pytest.raises(UserError, match="DeepSpeed refuses reduce_bucket in "):
        run(1, "zero2", {"zero_optimization": {"reduce_bucket": 5}})


def test_norms_of_large_tensors_are_exact_enough_to_agree_across_partitions():
    values = torch.randn(4096 * 4096, generator=torch.Generator().manual_seed(0))
    exact = values.double().square().sum().item()
    assert squared_norms([values]).item() == pytest.approx(exact, rel=2e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_step_on_which_the_loss_scale_grows_is_a_whole_step(run, config):
    values = {"steps": 3, "optimizer": "sgd", "rate": 0.01}
    growing = {"fp16": {"initial_scale_power": 6, "loss_scale_window": 1}}
    result, actual = run(2, config, growing, precision="fp16", **values)
    assert result.column("loss_scale") == [64, 64, 128]
    assert relative_error(actual, run(1, "zero0", **values)[1]) < 0.01
