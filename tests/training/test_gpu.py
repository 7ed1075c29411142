"""A GPU gives what the CPU gives. Each test runs on the simulated device, and on CUDA if it can."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from outrigger.runtime.distributed import collectives
from outrigger.runtime.distributed.peak_memory import peak_memory
from outrigger.runtime.layers.batch_norm import BatchNorm
from outrigger.training.recipes import resolve
from support import small_runs, small_steps
from support.harness import CONFIGS, Result, relative_error, write_config
from support.labelled_sets import write_model, write_set
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, assert_close
from support.small_steps import LOW_SCALE, assert_same_step


@pytest.fixture
def step(tmp_path):
    def step(group, config, function=small_steps.train, **values):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        file = write_config(folder, config, **LOW_SCALE)
        return group(function, output_dir=folder / "run", ds_config=file, **values)[0]

    return step


@pytest.mark.parametrize(("precision", "optimizer"), [("fp16", "sgd"), ("bf16", "lars")])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_mixed_precision_step_is_the_cpus_fp32_step(
    step, ranks, on_gpus, config, precision, optimizer
):
    exact, expected = step(ranks(1), "zero0", optimizer=optimizer)
    result, actual = step(on_gpus, config, optimizer=optimizer, precision=precision)
    assert result.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.05)
    assert_same_step(actual, expected)
    matrix = slice(0, 23 * 3 * 8 * 8)  # LARS moves it so little that the biases would hide it
    assert_same_step(actual[matrix], expected[matrix])


@pytest.mark.parametrize(("config", "precision"), [("zero1", "fp16"), ("zero3", "bf16")])
def test_mixed_precision_keeps_fp32_statistics(step, ranks, on_gpus, config, precision):
    values = {"model": "norm", "optimizer": "sgd", "batch_size": 16, "grad_accum": 2}
    exact, expected = step(ranks(1), "zero0", **values)
    result, actual = step(on_gpus, config, precision=precision, **values)
    assert (actual.norm() / expected.norm()).item() == pytest.approx(1, abs=0.05)
    for name, tensor in result.tensors().items():
        if "running_var" in name:
            assert tensor.dtype == torch.float32
            assert relative_error(tensor, exact.tensors()[name]) < 0.01


def test_the_teacher_moves_by_less_than_bf16_can_hold(step, on_gpus):
    weight = step(on_gpus, "zero1", small_steps.follow_slowly, precision="bf16")
    assert (weight - 1).mean().item() == pytest.approx(0.5 * (1 - 0.9999**3), rel=0.01)


@pytest.mark.parametrize("config", ["zero0", "zero2", "zero2_offload", "zero3_offload"])
def test_an_overflow_is_skipped_and_reported_at_its_own_step(step, on_gpus, config):
    values = {"steps": 4, "bad": [1], "where": "gradient", "precision": "fp16", "save_every": 9}
    result = step(on_gpus, config, small_steps.train_poisoned, **values)
    assert result.column("skipped") == [False, True, False, False]
    assert result.column("loss_scale") == [256, 256, 128, 128]
    assert [norm is None for norm in result.column("grad_norm")] == result.column("skipped")


def synchronised_and_stock(shape, layout, dtype, affine):
    """Two views through our SyncBN, which is forced on even for one rank, and through PyTorch's."""
    torch.manual_seed(0)
    device, rank, ranks = collectives.device(), collectives.rank(), collectives.world_size()
    stock = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1], affine=affine)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = BatchNorm(copy.deepcopy(stock), "job").to(device)
    ours.views = 2
    x, upstream = (torch.randn(2, *shape) * 2 + 1).to(dtype), torch.randn(2, *shape).to(dtype)

    def own_rows(views):
        return torch.cat([view.chunk(ranks)[rank] for view in views])

    whole = x.double().requires_grad_()
    y = torch.stack([stock.double()(view) for view in whole])
    y.backward(upstream.double())
    own = own_rows(x).contiguous(memory_format=layout).to(device).requires_grad_()
    (own_y := ours(own)).backward(own_rows(upstream).to(device))
    assert own.grad.is_contiguous(memory_format=layout)
    actual = [own_y, own.grad, ours.running_var]
    actual += [collectives.all_sum(parameter.grad) for parameter in ours.parameters()]
    expected = [own_rows(y), own_rows(whole.grad), stock.running_var]
    expected += [parameter.grad for parameter in stock.parameters()]
    pairs = zip(actual, expected, strict=True)
    return [relative_error(a.detach().cpu().double(), e.detach()) for a, e in pairs]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]
)
@pytest.mark.parametrize(
    ("shape", "layout", "affine"),
    [
        ((6, 5, 3, 4), torch.channels_last, True),
        ((6, 5, 3, 4), torch.contiguous_format, True),
        ((6, 5), torch.contiguous_format, False),
    ],
)
def test_syncbn_is_batch_norm_of_the_whole_batch(on_gpus, shape, layout, affine, dtype, tolerance):
    for errors in on_gpus(synchronised_and_stock, shape, layout, dtype, affine):
        assert max(errors) < tolerance


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {kind: write_images(folder / kind, [40], kind) for kind in ("images", "pairs")}


@pytest.fixture
def run(data, tmp_path):
    def run(name, group, method="mocov3", **values):
        base = SMALL | METHODS[method] | {"method": method, "precision": "fp32", "iters": 4}
        base["data"] = data["pairs" if method == "semcl" else "images"]
        group(small_runs.train, base | {"output_dir": tmp_path / name} | values)
        return Result.read(tmp_path / name)

    return run


def export(run, out):
    import outrigger

    small_runs.register_models()
    return outrigger.main(["export", str(run), str(out), "--overwrite"])


@pytest.mark.parametrize(
    ("method", "config"), [("mocov3", "zero2"), ("semcl", "zero1"), ("seed", "zero3")]
)
def test_each_method_trains_resumes_and_exports_as_on_the_cpu(
    run, ranks, on_gpus, data, tmp_path, method, config
):
    import timm

    values = {"method": method, "save_every": 9}
    if method == "semcl":  # AdamW's first step turns a gradient within rounding of 0 into ±lr
        values["optimizer"] = "sgd"
    if method == "seed":
        run("teacher", ranks(1), iters=1)
        values["distill"] = str(tmp_path / "teacher")
    expected = run("cpu", ranks(1), **values)
    values |= {"ds_config": config, "workers": 1, "resume": "auto"}
    run("gpu", on_gpus, stop_after=1, **values)
    actual = run("gpu", on_gpus, **values)
    assert actual.column("step") == [1, 2, 3, 4]
    assert_close(actual, expected)

    assert ranks(1, on_gpus.accelerator)(export, tmp_path / "gpu", tmp_path / "export") == [0]
    small_runs.register_models()
    exported = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True)
    for name, tensor in exported.state_dict().items():
        assert torch.equal(tensor, actual.tensors()[f"student.encoder.{name}"])


@pytest.mark.parametrize(
    ("arch", "cropsize", "config"), [("short_vit", 32, "zero3"), ("small_swin", 32, "zero2")]
)
def test_transformers_train_in_bf16_and_are_scored(
    run, ranks, on_gpus, data, arch, cropsize, config
):
    values = {"arch": arch, "cropsize": cropsize, "iters": 1, "batch_size": 40}
    values |= {"val_data": data["images"], "moco_t": 1.0}
    exact = run("cpu", ranks(1), **values)
    values |= {"ds_config": config, "precision": "bf16", "activation_checkpointing": True}
    half = run("gpu", on_gpus, **values)
    assert half.column("skipped") == [False]
    assert half.column("loss") == pytest.approx(exact.column("loss"), rel=0.02)
    first, second = (
        json.loads((result.checkpoint.path.parents[1] / "knn.jsonl").read_bytes().splitlines()[0])
        for result in (exact, half)
    )
    assert second["top1"] == pytest.approx(first["top1"], abs=5)


def stop_during_step(number, values):
    from outrigger.training.trainer import Trainer

    def step(trainer, index, views, real=Trainer.step):
        if index + 1 == number and collectives.rank() == 0:
            (values["output_dir"] / "STOP").touch()
        return real(trainer, index, views)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        small_runs.train(values)


def test_a_request_to_stop_takes_one_further_step_and_saves_it(on_gpus, data, tmp_path):
    values = SMALL | METHODS["mocov3"] | {"data": data["images"], "output_dir": tmp_path}
    on_gpus(stop_during_step, 2, values | {"precision": "fp32", "save_every": 9})
    result = Result.read(tmp_path)
    assert (result.column("step"), result.checkpoint.step) == ([1, 2, 3], 3)
    assert "because the run folder had a STOP file" in (tmp_path / "train.log").read_text()


def command(name, *words):
    from importlib import import_module

    module = import_module(f"outrigger.cli.{name}")
    return module.run(module.parse([*map(str, words), "--cropsize", "32", "-b", "16"]))


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    import timm  # noqa: F401

    folder = tmp_path_factory.mktemp("labelled")
    write_model(folder / "model")
    write_set(folder / "train", 41, spread=8, corrupt={4})
    write_set(folder / "val", 23, seed=1, spread=8)
    return folder


@pytest.mark.parametrize(
    "words", ["knn", "linear -e 1 --lr 0.01 0.1", "linear --protocol seed -e 1 --lr 1"]
)
def test_an_evaluation_gives_the_cpus_score(ranks, on_gpus, labelled, words):
    kind, *flags = words.split()
    flags += ["--train-data", labelled / "train", "--val-data", labelled / "val", "--json"]
    words = "eval", kind, labelled / "model", *flags
    assert json.loads(on_gpus(command, *words)[0]) == json.loads(ranks(1)(command, *words)[0])


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 1e-5), ("fp16", 1e-5, 5e-3), ("auto", 1e-5, 3e-2)]
)
def test_features_are_the_cpus_up_to_the_precision(
    ranks, on_gpus, labelled, tmp_path, precision, least, most
):
    words = "embed", labelled / "model", "--data", labelled / "val", "--output"
    ranks(1)(command, *words, tmp_path / "cpu.npz")
    on_gpus(command, *words, tmp_path / "gpu.npz", "--precision", precision)
    actual, expected = (np.load(tmp_path / f"{name}.npz")["features"] for name in ("gpu", "cpu"))
    assert actual.dtype == np.float32
    assert least <= np.linalg.norm(actual - expected) / np.linalg.norm(expected) < most


def trial_with_a_greedy_first_step(values):
    """Return the trial's answer, and the size of the workspace that its first step took."""
    from outrigger.runtime.distributed import devices
    from outrigger.training.trainer import Trainer
    from outrigger.tuning import trial_steps

    workspace = 2 * peak_memory() + (1 << 28)

    def step(trainer, index, views, real=Trainer.step):
        if index == 0:
            torch.empty(workspace, dtype=torch.uint8, device=collectives.device())
            assert devices.gpus().max_memory_allocated() >= workspace
        return real(trainer, index, views)

    small_runs.register_models()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        patch.setattr(trial_steps, "MOST_STEPS", 3)
        return trial_steps.measure(resolve(values), generated=True), workspace


def test_a_trial_of_the_tuner_leaves_out_the_first_steps_workspace(on_gpus, tmp_path):
    values = SMALL | METHODS["mocov3"] | {"data": "unused", "output_dir": tmp_path}
    answer, workspace = on_gpus(trial_with_a_greedy_first_step, values | {"precision": "bf16"})[0]
    assert answer["steps"] == 3
    assert 0 < answer["peak"] < workspace


@pytest.mark.gpu
def test_cuda_profiles_and_then_compiles_and_follows_the_cpu(run, ranks, tmp_path):
    expected = run("cpu", ranks(1))
    run("gpu", ranks(1, "cuda"), stop_after=1, profile=True)
    assert_close(run("gpu", ranks(1, "cuda"), resume="auto", compile=True), expected)
    assert "aten::" in (tmp_path / "gpu/profile/rank-0.txt").read_text()
