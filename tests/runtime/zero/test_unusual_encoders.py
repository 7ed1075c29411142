"""Encoders that skip parameters, tie them, or hold tables train as they would in plain PyTorch."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from outrigger.methods.mocov3.method import MoCoSettings, MoCoV3
from outrigger.models.encoders import backward_order, build_encoder
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from outrigger.runtime.layers.mixed_precision import prepare
from outrigger_data.errors import UserError
from support.compiling import train_compiled
from support.harness import (
    Result,
    as_encoder,
    change,
    hold_rates,
    relative_error,
    run_loop,
    write_config,
)
from support.sample_data import write_images
from support.small_runs import METHODS, SMALL, train
from support.small_steps import LOW_SCALE, assert_same_step, batches, moco

WIDTH = 11
# Buckets of one layer leave during the backward pass, as a large model's do.
SMALL_BUCKETS = {"zero_optimization": {"reduce_bucket_size": 140}}


class Layers(nn.Module):
    """A stem, four layers that `kind` chooses among, and one that nothing uses."""

    def __init__(self, kind, norm=False):
        super().__init__()
        self.kind, self.calls = kind, 0
        self.last = nn.BatchNorm1d(WIDTH) if norm else nn.Identity()  # registered out of turn
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 8), nn.Flatten(), nn.Tanh())
        self.first = nn.BatchNorm1d(WIDTH) if norm else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.spare = nn.Linear(WIDTH, WIDTH)
        self.token = nn.Parameter(torch.ones(WIDTH))
        if kind == "tied":
            self.layers[1] = self.layers[0]
            self.layers[3].weight = self.layers[2].weight
            self.last = self.first
        if kind == "dropped norms":
            self.layers = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(4))

    def forward(self, x):
        x, layers = self.first(self.stem(x)), list(self.layers)
        self.calls += self.training
        is_first_rank = self.training and collectives.rank() == 0
        if self.kind == "experts":
            choice, y = x[:, :4].argmax(1), x.clone()
            for number in choice.unique().tolist():
                y[choice == number] = layers[number](x[choice == number])
            return self.last(y)
        if self.kind in ("layer drop", "dropped norms") and self.training:
            layers = [layer for layer in layers if torch.rand(()) < 0.4]
        elif (
            self.kind == "other order" or (self.kind == "strays" and self.calls > 1)
        ) and is_first_rank:
            layers.reverse()
        elif (self.kind == "token" and is_first_rank) or (
            self.kind == "training" and self.training
        ):
            x = x * self.token
        for layer in layers:
            is_reentrant = self.kind == "reentrant" and self.training and x.requires_grad
            x = x + (checkpoint(layer, x, use_reentrant=True) if is_reentrant else layer(x)).tanh()
        return self.last(x)


def build(kind, norm=False, **values):
    values = {"batch_size": 8, "grad_accum": 4, "weight_decay": 0.1, "precision": "fp32"} | values
    settings = MoCoSettings(data="unused", moco_t=0.5, **{"compile": False} | values)
    torch.manual_seed(0)
    encoder = as_encoder((Blocks() if kind == "blocks" else Layers(kind, norm)).eval(), WIDTH)
    encoder.backward_order = backward_order(encoder.module, encoder.module(torch.zeros(1, 3, 8, 8)))
    student = Network(encoder, nn.Linear(WIDTH, 9))
    rate = {"sgd": 0.1, "lars": 1.0, "adamw": 0.01}[settings.optimizer]
    return hold_rates(MoCoV3(settings, student, copy.deepcopy(student)), rate)


def changes(kind, steps=3, **values):
    """Return how each of the student's parameters has changed."""
    method = build(kind, **values)
    before = {f"student.{n}": p.detach().clone() for n, p in method.student.named_parameters()}
    after = run_loop(method, batches(steps)).tensors()
    return {name.removeprefix("student."): change(after, before, [name]) for name in before}


@pytest.fixture
def run(ranks, tmp_path):
    def run(config, kind, group=None, keys=SMALL_BUCKETS, **values):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        values |= {"ds_config": write_config(folder, config, **keys), "output_dir": folder / "run"}
        return (group or ranks(2))(changes, kind, **values)[0]

    return run


def joined(changed):
    return torch.cat(list(changed.values()))


def assert_same(actual, expected):
    for name, values in expected.items():
        if values.any():
            assert relative_error(actual[name], values) < 1e-3, name
        else:
            assert not actual[name].any(), name


@pytest.mark.parametrize("optimizer", ["sgd", "lars"])
@pytest.mark.parametrize("kind", ["layer drop", "experts", "other order", "token"])
def test_stages_1_and_2_and_offload_give_the_update_of_stage_0(run, kind, optimizer):
    expected = run("zero0", kind, optimizer=optimizer)
    assert all(expected[f"encoder.layers.{number}.weight"].any() for number in range(4))
    assert not expected["encoder.spare.weight"].any()
    for config in ("zero1", "zero2", "zero2_offload"):
        assert_same(run(config, kind, optimizer=optimizer), expected)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ("zero1", {"zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 140}}),
        (
            "zero2",
            {"zero_optimization": {"contiguous_gradients": False, "reduce_bucket_size": 140}},
        ),
        ("zero2", SMALL_BUCKETS),
    ],
)
def test_skipped_layers_between_syncbn_neither_hang_nor_change_the_update(run, config, keys):
    values = {"norm": True, "optimizer": "sgd"}
    assert_same(
        run(config, "layer drop", keys=keys, **values), run("zero0", "layer drop", **values)
    )


@pytest.mark.parametrize("config", ["zero1", "zero2"])
def test_skipped_layers_in_mixed_precision_with_clipping(run, config):
    values = {"steps": 1, "optimizer": "sgd", "clip_grad": 0.05, "weight_decay": 0}
    expected = joined(run("zero0", "layer drop", **values))
    for precision, keys in (
        ("fp16", LOW_SCALE),
        ("bf16", {"data_types": {"grad_accum_dtype": "fp32"}}),
    ):
        actual = run(config, "layer drop", keys=keys | SMALL_BUCKETS, precision=precision, **values)
        assert_same_step(joined(actual), expected)


@pytest.mark.parametrize(("norm", "sync_bn"), [(False, False), (True, False), (True, True)])
def test_an_encoders_own_reentrant_checkpoints_lose_no_gradient(run, norm, sync_bn):
    """With BatchNorm for each rank, each view has its own pass, so a gradient comes twice."""
    values = {"norm": norm, "sync_bn": sync_bn, "optimizer": "sgd", "steps": 2}
    expected = run("zero0", "plain", **values)
    for config in ("zero1", "zero2", "zero2_offload"):
        assert_same(run(config, "reentrant", **values), expected)


def test_a_gpu_skips_layers_as_the_cpu_does(run, ranks, on_gpus):
    values = {"steps": 2, "optimizer": "lars", "grad_accum": 1, "batch_size": 32}
    expected = run("zero0", "layer drop", ranks(on_gpus.size), **values)
    assert_same(run("zero2", "layer drop", on_gpus, **values), expected)


def in_plain_pytorch(optimizer, steps):
    method = build("experts", optimizer=optimizer, output_dir="unused", batch_size=32, grad_accum=1)
    student, teacher = method.student.train(), method.teacher.train()
    before = {name: p.detach().clone() for name, p in student.named_parameters()}
    sgd, idle = torch.optim.SGD(student.parameters(), 0.1, 0.9, weight_decay=0.1), []
    for views in steps:
        with torch.no_grad():
            for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(parameter, 0.1)
            keys = teacher(views)
        sgd.zero_grad()
        method.loss(student(views), keys, slice(0, 32)).backward()
        idle.append(sum(layer.weight.grad is None for layer in student.encoder.layers))
        sgd.step()
    after = dict(student.named_parameters())
    return {name: change(after, before, [name]).detach() for name in before}, idle


def few_images_at_step_2():
    steps = batches(3)
    steps[1] = [
        view[:1].repeat(32, 1, 1, 1) + (torch.arange(32) % 2).byte().view(-1, 1, 1, 1)
        for view in steps[1]
    ]
    return steps


def experts_that_rest(**values):
    method = build("experts", optimizer="sgd", **values)
    before = {f"student.{n}": p.detach().clone() for n, p in method.student.named_parameters()}
    after = run_loop(method, few_images_at_step_2()).tensors()
    return {name.removeprefix("student."): change(after, before, [name]) for name in before}


@pytest.mark.parametrize(
    ("size", "config"), [(2, "zero0"), (2, "zero1"), (2, "zero2_offload"), (1, "zero3")]
)
def test_an_expert_that_no_rank_used_rests_as_in_plain_pytorch(ranks, tmp_path, size, config):
    expected, idle = in_plain_pytorch("sgd", few_images_at_step_2())
    assert idle[0] == 0 < idle[1]
    values = {"ds_config": write_config(tmp_path, config), "output_dir": tmp_path / "run"}
    assert_same(ranks(size)(experts_that_rest, **values)[0], expected)


@pytest.mark.parametrize("optimizer", ["lars", "adamw"])
@pytest.mark.parametrize("config", ["zero3", "zero3_offload"])
def test_stage_3_trains_what_only_training_uses_and_spares_the_rest(run, config, optimizer):
    expected = run("zero0", "training", optimizer=optimizer)
    assert expected["encoder.token"].any()
    assert not expected["encoder.spare.weight"].any()
    assert_same(run(config, "training", optimizer=optimizer), expected)


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        ("zero3", "layer drop", r"one rank has reached encoder\..*use --ds-config zero2"),
        ("zero3", "experts", "use --ds-config zero2"),
        ("zero3", "token", "encoder.token gets a gradient only at times"),
        ("zero3", "strays", "reached encoder.layers.3 where it first ran encoder.layers.0"),
        ("zero1", "dropped norms", "use --no-sync-bn"),
    ],
)
def test_layers_that_are_collectives_stop_ranks_that_part_ways(run, config, kind, message):
    with pytest.raises(UserError, match=f"does not run the same layers .*{message}"):
        run(config, kind)


@pytest.mark.parametrize("config", ["zero0", "zero2", "zero3"])
def test_tied_parameters_and_shared_layers_train_in_mixed_precision(run, config):
    values = {"steps": 1, "optimizer": "sgd", "norm": True, "batch_size": 32, "grad_accum": 1}
    actual = run(config, "tied", precision="bf16", **values)
    assert_same_step(joined(actual), joined(run("zero0", "tied", **values)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.layer(self.norm(x)).tanh()


class Blocks(nn.Module):
    """The first block's input needs no gradient, the second runs twice, the third is bypassed."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, 8).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        first, twice, bypassed = self.blocks
        return bypassed.layer(bypassed.norm(twice(twice(first(self.stem(x).flatten(1))))))


@pytest.mark.parametrize("recomputes", [False, True])
def test_stage_3_loses_no_gradient_of_a_block_that_it_gathers_whole(run, recomputes):
    expected = run("zero0", "blocks", optimizer="sgd")
    assert all(values.any() for name, values in expected.items() if "blocks" in name)
    keys = {"zero_optimization": {"stage3_max_reuse_distance": 0, "reduce_bucket_size": 140}}
    values = {"optimizer": "sgd", "activation_checkpointing": recomputes}
    assert_same(run("zero3", "blocks", keys=keys, **values), expected)


class Recomputed(nn.Module):
    """Blocks with BatchNorm under the encoder's own checkpoints, and a sliced `nn.Sequential`."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.blocks = kind, nn.Conv2d(3, WIDTH, 8), nn.ModuleList()
        for _ in range(2 * (kind != "inside")):
            self.blocks.append(block := Block())
            block.norm = nn.BatchNorm1d(WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.stem(x).flatten(1)
        for block in self.blocks or [self.last]:
            is_reentrant = self.kind != "around"
            x = checkpoint(block, x, use_reentrant=is_reentrant) if x.requires_grad else block(x)
        return x


class SlicesItsHead(Network):
    def through_heads(self, features):
        return nn.functional.normalize(self.projector[1:](self.projector[0](features)))


def state_after_own_checkpoints(kind, compiles, **values):
    def work(values):
        method = build("plain", **values, optimizer="sgd", grad_accum=1, batch_size=32)
        head = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, 9))
        method.student = SlicesItsHead(as_encoder(Recomputed(kind), WIDTH), head)
        method.teacher = copy.deepcopy(method.student)
        run_loop(method, batches(2))

    train_compiled(values, falls_back=kind == "inside", work=work) if compiles else work(values)


@pytest.mark.parametrize(
    ("kind", "config"), [("around", "zero3"), ("reentrant", "zero1"), ("inside", "zero1")]
)
def test_compiling_leaves_an_encoders_own_checkpoints_right(ranks, tmp_path, kind, config):
    for compiles, name in ((False, "zero0"), (True, config)):
        values = {"ds_config": write_config(tmp_path, name), "output_dir": tmp_path / name}
        ranks(2)(state_after_own_checkpoints, kind, compiles, **values)
    actual, expected = (Result.read(tmp_path / name).tensors() for name in (config, "zero0"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_the_probe_freezes_nothing_and_the_summary_lists_what_is_frozen(ranks, tmp_path):
    values = SMALL | METHODS["mocov3"] | {"data": write_images(tmp_path / "data", [12]), "iters": 1}
    values |= {"output_dir": tmp_path / "run", "stop_grad_conv1": True, "warmup_epochs": 0}
    ranks(1)(train_registered_experts, values | {"arch": "experts", "cropsize": 8})
    log = (tmp_path / "run/train.log").read_text()
    assert re.findall("frozen: (.*)", log) == ["encoder.stem.0.weight, encoder.stem.0.bias"]
    state = Result.read(tmp_path / "run").checkpoint.tensors("optimizer.momentum_buffer")
    assert sum(state[f"encoder.layers.{number}.weight"].any() for number in range(4)) > 1


def train_registered_experts(values):
    from outrigger.plugin import register_encoder

    register_encoder("experts")(lambda: Layers("experts"))
    train(values | {"precision": "fp32"})


def test_gradients_come_in_the_order_that_the_probe_found():
    encoder, came = build_encoder("test_resnet", 32), []
    for name, parameter in encoder.module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: came.append(name))
    encoder.module(torch.randn(2, 3, 32, 32)).sum().backward()
    layers = [
        [name.rpartition(".")[0] for name in names] for names in (came, encoder.backward_order)
    ]
    assert layers[0] == layers[1]


class Rotary(nn.Module):
    def __init__(self, is_careless):
        super().__init__()
        self.before, self.after = nn.Linear(8, 8), nn.Linear(8, 8)
        self.is_careless = is_careless
        self.register_buffer("angles", torch.linspace(0, 301.3, 8))
        self.register_buffer("mask", torch.tensor([0.0, -100.0]))
        self.register_buffer("periods", torch.linspace(1, 77.7, 8))
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x):
        x = self.before(x.mean(1))
        turned = x * self.angles.cos()
        turned = turned @ x if self.is_careless else turned
        return self.after(turned * self.periods.sin() - self.centre).mean(1)


def error_in_bf16(is_careless):
    torch.manual_seed(0)
    network = Network(as_encoder(Rotary(is_careless), 8)).eval()
    expected = network.features(view := batches(1)[0][0]).detach()
    prepare(network, torch.bfloat16, False)
    types = {name for name, b in network.encoder.named_buffers() if b.dtype == torch.bfloat16}
    return relative_error(network.features(view).detach().float(), expected), types


def test_a_table_stays_fp32_unless_the_encoder_cannot_take_that(ranks):
    error, types = ranks(1)(error_in_bf16, False)[0]
    assert error < 0.01
    assert types == {"mask"}
    assert ranks(1)(error_in_bf16, True)[0][1] == {"mask", "angles"}


def saved_buffers(**values):
    settings = moco(precision="bf16", **values).settings
    method = MoCoV3.around(as_encoder(Rotary(is_careless=True), 8), settings)

    def move_masks(_):
        for network in (method.student, method.teacher):
            network.encoder.mask.add_(1)

    method.remember = move_masks
    return run_loop(method, batches(1)).tensors()


def test_a_checkpoint_has_the_buffers_unrounded_and_as_they_now_are(ranks, tmp_path):
    saved = ranks(1)(saved_buffers, output_dir=tmp_path)[0]
    for part in ("student", "teacher"):
        assert torch.equal(saved[f"{part}.encoder.angles"], Rotary(True).angles)
        torch.testing.assert_close(saved[f"{part}.encoder.mask"], torch.tensor([1.0, -99.0]))
