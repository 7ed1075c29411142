"""A few steps of a tiny MoCo v3 on fixed pixels. All but the assertion runs inside a rank."""

import math

import pytest
import torch
from torch import nn

from outrigger.methods.mocov3.method import MoCoSettings, MoCoV3
from outrigger.models.network import Network
from outrigger.runtime.distributed import collectives
from support.harness import TinyConvNet, as_encoder, change, hold_rates, run_loop

LOW_SCALE = {"fp16": {"initial_scale_power": 8}}


def smooth_network(layers=1):
    """No BatchNorm, dropout or ReLU: a well-conditioned model that cannot notice a split."""
    middle = [module for _ in range(layers) for module in (nn.Linear(23, 23), nn.Tanh())]
    encoder = nn.Sequential(nn.Conv2d(3, 23, 8), nn.Flatten(), nn.Tanh(), *middle)
    return Network(as_encoder(encoder, 23), nn.Linear(23, 9))


def moco(model="smooth", rate=0.1, layers=1, teacher_momentum=0.9, **values):
    values = {"batch_size": 32, "weight_decay": 0.01, "precision": "fp32", "moco_t": 0.5} | values
    settings = MoCoSettings(data="unused", compile=False, moco_dim=8, moco_mlp_dim=21, **values)
    torch.manual_seed(0)
    if model == "smooth":
        student, teacher = smooth_network(layers), smooth_network(layers)
        teacher.load_state_dict(student.state_dict())
        method = MoCoV3(settings, student, teacher)
    else:
        method = MoCoV3.around(as_encoder(TinyConvNet(), 15), settings)
    return hold_rates(method, rate, teacher_momentum)


def batches(steps):
    generator = torch.Generator().manual_seed(1)
    shape = (steps, 2, 32, 8, 8, 3)
    return [list(step) for step in torch.randint(256, shape, generator=generator).byte()]


def train(steps=1, **values):
    """Return the run and the change of its student's weights."""
    method = moco(**values)
    before = {f"student.{n}": p.detach().clone() for n, p in method.student.named_parameters()}
    result = run_loop(method, batches(steps))
    return result, change(result.tensors(), before, before)


def assert_same_step(actual, expected):
    assert (actual.norm() / expected.norm()).item() == pytest.approx(1, abs=0.05)
    assert torch.cosine_similarity(actual, expected, dim=0) > 0.99


def poison(method, steps, where):
    """On the last rank alone, make an activation or a gradient infinite at `steps`."""
    rates, is_last = method.rates, collectives.rank() == collectives.world_size() - 1
    now = []
    method.rates = lambda step, length: now.append(step) or rates(step, length)

    def spoil(tensor):
        return tensor * math.inf if is_last and now[-1] in steps else tensor

    def hook(module, inputs, output):
        if where == "gradient":
            output.register_hook(spoil)
            return output
        return spoil(output)

    network = method.teacher if where == "teacher" else method.student
    network.encoder.conv2.register_forward_hook(hook)
    return method


def train_poisoned(steps, bad, where, **values):
    method = moco(model="norm", optimizer="adamw", rate=0.01, **{"save_every": 1} | values)
    return run_loop(poison(method, bad, where), batches(steps))


def follow_slowly(**values):
    method = moco(rate=0.0, teacher_momentum=0.9999, **values)
    with torch.no_grad():
        method.student.projector.weight.fill_(1.5)
        method.teacher.projector.weight.fill_(1.0)
    return run_loop(method, batches(3)).tensors()["teacher.projector.weight"]
