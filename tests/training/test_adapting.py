"""The controls for adapting a pretrained encoder, against plain PyTorch."""

import copy
import functools
import math

import pytest
import torch
from safetensors.torch import load_file

import outrigger
from outrigger.methods.mocov3.method import MoCoV3
from outrigger.methods.schedules import Rates
from outrigger.models.blocks import block_numbers
from outrigger.models.encoders import build_encoder
from outrigger.training.recipes import resolve
from outrigger_data.errors import UserError
from support.harness import (
    CONFIGS,
    Result,
    change,
    make_trainer,
    relative_error,
    run_loop,
    write_config,
)
from support.labelled_sets import write_model
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, assert_close, register_models, train

STEPS, DECAY = 3, 0.5
GROUPED = {
    "layer_decay": DECAY,
    "decay_norm_bias": False,
    "weight_decay": 0.1,
    "weight_decay_end": 0.5,
}


@pytest.mark.parametrize(
    ("arch", "blocks", "numbers"),
    [
        (
            "resnet18",
            4,
            {"bn1.weight": 0, "layer1.1.bn2.bias": 1, "layer4.0.conv1.weight": 4},
        ),
        ("torchvision:resnet18", 4, {"conv1.weight": 0, "layer2.0.downsample.1.bias": 2}),
        (
            "vit_small_patch14_reg4_dinov2",
            12,
            {
                "reg_token": 0,
                "pos_embed": 0,
                "blocks.0.ls1.gamma": 1,
                "blocks.11.mlp.fc1.bias": 12,
                "norm.weight": 13,
            },
        ),
        (
            "swin_tiny",
            4,
            {"patch_embed.norm.bias": 0, "layers.1.downsample.norm.bias": 2, "norm.bias": 5},
        ),
        (
            "convnext_atto",
            4,
            {"stem.0.weight": 0, "stages.0.blocks.1.gamma": 1, "head.norm.bias": 5},
        ),
        ("efficientnet_b0", 7, {"bn1.bias": 0, "blocks.0.0.bn1.bias": 1, "conv_head.weight": 8}),
    ],
)
def test_blocks_are_numbered_from_the_stem(arch, blocks, numbers):
    with torch.device("meta"):
        found, count = block_numbers(build_encoder(arch, 224).module, arch, "")
    assert (count, {name: found[name] for name in numbers}) == (blocks, numbers)


def build(optimizer, **values):
    register_models()
    heads = {"moco_dim": 8, "moco_mlp_dim": 13, "precision": "fp32", "batch_size": 8}
    own = {"arch": "small_resnet", "data": "unused", "optimizer": optimizer}
    settings = resolve(SMALL | heads | GROUPED | own | values)
    torch.manual_seed(0)
    method, lr = MoCoV3.build(settings), {"adamw": 1e-3, "sgd": 0.01, "lars": 0.1}[optimizer]
    for parameter in method.student.parameters():  # no zero stops a gradient, or hides its decay
        parameter.data += 0.1 * torch.randn_like(parameter)
    method.rates = lambda step, length: Rates(lr, 0.9, 1.0)
    return method, lr


def pixels():
    generator = torch.Generator().manual_seed(1)
    tints = torch.randint(128, (STEPS, 2, 8, 1, 1, 3), generator=generator)
    noise = torch.randint(128, (STEPS, 2, 8, 16, 16, 3), generator=generator)
    return [list(step) for step in (tints + noise).byte()]


@functools.cache
def in_plain_pytorch(optimizer):
    method, lr = build(optimizer, output_dir="unused")
    student, teacher, groups = method.student.train(), method.teacher.train(), []
    before = copy.deepcopy(dict(student.named_parameters()))
    for name, parameter in student.named_parameters():
        stage = int(name[13]) if name.startswith("encoder.layer") else 0
        depth = 5 - stage if name.startswith("encoder.") else 0
        groups.append({"params": [parameter], "lr": lr * DECAY**depth})
    plain = (
        torch.optim.AdamW(groups) if optimizer == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    )
    for step, views in enumerate(pixels()):
        decay = 0.5 + (0.1 - 0.5) * (1 + math.cos(math.pi * step / STEPS)) / 2
        plain.zero_grad()
        method.loss(student(views), teacher(views).detach(), slice(0, 8)).backward()
        for group in plain.param_groups:
            (parameter,) = group["params"]
            group["weight_decay"] = decay * (parameter.ndim > 1 and optimizer != "lars")
            if optimizer == "lars" and parameter.ndim > 1:
                gradient = parameter.grad.add_(parameter.data, alpha=decay)
                gradient.mul_(0.001 * parameter.data.norm() / gradient.norm())
        plain.step()
    return {n: change(dict(student.named_parameters()), before, [n]).detach() for n in before}


def changes(optimizer, **values):
    method, _ = build(optimizer, **values)
    before = {f"student.{n}": p.detach().clone() for n, p in method.student.named_parameters()}
    after = run_loop(method, pixels()).tensors()
    return {name.removeprefix("student."): change(after, before, [name]) for name in before}


def check_groups(group, folder, optimizer, config, **keys):
    values = {"output_dir": folder / "run", "ds_config": write_config(folder, config, **keys)}
    actual = group(changes, optimizer, **values)[0]
    for name, expected in in_plain_pytorch(optimizer).items():
        assert relative_error(actual[name], expected) < 1e-2, name


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
@pytest.mark.parametrize("config", CONFIGS)
def test_layer_decay_with_exclusions_is_plain_pytorchs_groups(ranks, tmp_path, config, optimizer):
    keys = {"zero_optimization": {"sub_group_size": 1000}} if config == "zero3" else {}
    check_groups(ranks(2), tmp_path, optimizer, config, **keys)


def test_a_gpu_has_the_same_groups(on_gpus, tmp_path):
    check_groups(on_gpus, tmp_path, "sgd", "zero1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("adapting") / "data", [40])


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
def test_groups_survive_a_resume_on_another_stage(ranks, data, tmp_path, optimizer):
    values = SMALL | METHODS["mocov3"] | GROUPED | {"data": data, "precision": "fp32", "iters": 4}
    values |= {"optimizer": optimizer, "lr": 0.02 if optimizer == "adamw" else 2}
    ranks(1)(train, values | {"output_dir": tmp_path / "whole", "ds_config": "zero0"})
    values |= {"output_dir": tmp_path / "moved", "resume": "auto"}
    ranks(2)(train, values | {"ds_config": write_config(tmp_path, "zero3"), "stop_after": 2})
    ranks(2)(train, values | {"ds_config": "zero2"})
    moved = Result.read(tmp_path / "moved")
    assert_close(moved, Result.read(tmp_path / "whole"))
    assert moved.column("weight_decay")[::2] == pytest.approx([0.1, 0.3])


@pytest.mark.parametrize(
    ("config", "precision", "freeze_bn"), [("zero1", "fp32", False), ("zero3", "bf16", True)]
)
def test_what_is_frozen_exports_bit_for_bit_as_it_came(
    ranks, data, tmp_path, config, precision, freeze_bn
):
    start = write_model(tmp_path / "start").state_dict()
    values = SMALL | METHODS["mocov3"] | {"data": data, "arch": "test_resnet", "cropsize": 32}
    values |= {"pretrained": str(tmp_path / "start"), "freeze_blocks": 2, "freeze_bn": freeze_bn}
    values |= {"ds_config": write_config(tmp_path, config), "precision": precision}
    values |= {"optimizer": "adamw", "lr": 1, "warmup_epochs": 0, "moco_m": 0.5, "iters": 4}
    ranks(2)(train, values | {"output_dir": tmp_path / "run", "stop_after": 2})
    ranks(2)(train, values | {"output_dir": tmp_path / "run", "resume": "auto"})
    for flag in ("--no-teacher", "--teacher"):
        assert (
            outrigger.main(["export", str(tmp_path / "run"), str(tmp_path / f"e{flag}"), flag]) == 0
        )
        for name, tensor in load_file(tmp_path / f"e{flag}/model.safetensors").items():
            is_statistic = "running" in name or "num_batches" in name
            is_frozen = not name.startswith(("layer3", "layer4")) or (freeze_bn and is_statistic)
            assert torch.equal(tensor, start[name]) == is_frozen, name


def drop_rates(**values):
    method = MoCoV3.build(resolve({"data": "unused", "arch": "test_vit", "cropsize": 32} | values))
    make_trainer(method, 1).engine.close()
    networks = method.student, method.teacher
    return [network.encoder.blocks[-1].drop_path1.drop_prob for network in networks]


def test_only_the_student_drops_paths(ranks, tmp_path):
    assert ranks(1)(drop_rates, drop_path=0.25, output_dir=tmp_path)[0] == [0.25, 0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"arch": "test_resnet", "freeze_blocks": 5}, "is 5, but test_resnet has 4"),
        ({"arch": "torchvision:squeezenet1_1", "freeze_blocks": 1}, "cannot be told apart"),
        ({"arch": "torchvision:squeezenet1_1", "drop_path": 0.1}, "needs one of timm's models"),
        ({"arch": "densenet121", "drop_path": 0.1}, "densenet121 has no drop-path"),
    ],
)
def test_a_control_that_the_encoder_lacks_is_refused(values, message):
    with pytest.raises(UserError, match=message), torch.device("meta"):
        MoCoV3.build(resolve({"data": "unused", "output_dir": "unused"} | values))
