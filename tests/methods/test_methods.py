"""Each method's schedules, views and loss, against references that share no code with them."""

import json

import pytest
import torch
from torch.nn import functional as F

from outrigger.data.views import View
from outrigger.methods.losses import queue_cross_entropy
from outrigger.methods.registry import METHODS
from outrigger.methods.schedules import Length, one_cycle
from outrigger.models.network import Network
from support.harness import as_encoder
from support.paths import TESTS

SCHEDULES = json.loads((TESTS / "reference" / "schedules.json").read_text())


def method(name, **values):
    values |= {"distill": "unused"} if name == "seed" else {}
    settings = METHODS[name].Settings(data="d", output_dir="o", **values)
    networks = (Network(as_encoder(torch.nn.Identity(), 3)) for _ in range(2))
    return METHODS[name](settings, *networks)


def column(method, length, name):
    return [getattr(method.rates(step, length), name) for step in range(length.steps)]


def test_mocov3_cosine():
    case = SCHEDULES["mocov3_cosine"]
    moco = method("mocov3", lr=0.3, batch_size=256, grad_accum=2, warmup_epochs=2, moco_m_cos=True)
    for name in ("lr", "teacher_momentum"):
        assert column(moco, Length(40, 4), name) == pytest.approx(case[name], rel=1e-12)
    assert set(column(method("mocov3"), Length(40, 4), "teacher_momentum")) == {0.99}


def test_semcl_one_cycle():
    case, semcl = SCHEDULES["semcl_one_cycle"], method("semcl", lr=0.004, batch_size=64)
    assert column(semcl, Length(40, 7), "lr") == pytest.approx(case["lr"], rel=1e-9)
    assert column(semcl, Length(40, 7), "momentum") == pytest.approx(case["optimizer_momentum"])


@pytest.mark.parametrize(("steps", "share"), [(1, 0.125), (3, 0.125), (10, 0.125), (17, 0.5)])
def test_one_cycle_is_pytorchs_at_any_length(steps, share):
    optimizer = torch.optim.SGD([torch.zeros(1)], momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2.0, total_steps=steps, pct_start=share)
    for step in range(steps):
        group = optimizer.param_groups[0]
        assert one_cycle(step, steps, 2.0, share) == pytest.approx((group["lr"], group["momentum"]))
        optimizer.step()
        theirs.step()


def test_one_cycle_starts_at_its_peak_when_the_rise_is_one_step():
    assert one_cycle(0, 8, 2.0, 0.125) == pytest.approx((2.0, 0.85))  # PyTorch divides by zero


@pytest.mark.parametrize("name", ["seed_cosine", "seed_step"])
def test_seed_sets_its_rate_by_epoch(name):
    seed = method("seed", batch_size=1024, cos=name == "seed_cosine", schedule=[12, 16])
    expected = [lr for lr in SCHEDULES[name]["lr_by_epoch"] for _ in range(3)]
    assert column(seed, Length(60, 3), "lr") == pytest.approx(expected, rel=1e-12)


def views(name, **values):
    built = method(name, **values)
    return built.views(built.settings)


def test_the_views_are_the_published_ones():
    first = View(224, (0.08, 1), (0.4, 0.4, 0.2, 0.1), 0.8, 0.2, blur_p=1)
    second = View(224, (0.08, 1), (0.4, 0.4, 0.2, 0.1), 0.8, 0.2, blur_p=0.1, solarize_p=0.2)
    assert views("mocov3") == (first, second)
    assert views("semcl") == (View(224, None), first, second)

    def v2(size, area):
        return View(size, area, (0.4, 0.4, 0.4, 0.1), 0.8, 0.2, blur_p=0.5)

    v1 = View(224, (0.2, 1), (0.4, 0.4, 0.4, 0.4), 1, 0.2, grey_first=True)
    assert views("seed") == views("seed", teacher_ssl="moco") == (v2(224, (0.2, 1)),)
    assert views("seed", teacher_ssl="moco", student_mlp=False) == (v1,)
    assert views("seed", teacher_ssl="simclr") == (v1,)
    patches = [v2(96, (0.05, 0.14))] * 6
    assert views("seed", teacher_ssl="swav", small_patches=True) == (v2(224, (0.14, 1)), *patches)


def test_dinov2_has_the_views_of_its_authors_code():
    def view(size, area, blur_p, solarize_p=0):
        colours = {"jitter": (0.4, 0.4, 0.2, 0.1), "jitter_p": 0.8, "grey_p": 0.2}
        return View(
            size, area, **colours, blur_p=blur_p, solarize_p=solarize_p, interpolation="bicubic"
        )

    whole = view(224, (0.32, 1), 0), view(224, (0.32, 1), 0.9, 0.2)
    assert views("dinov2") == (*whole, *[view(96, (0.05, 0.32), 0.5)] * 8)
    small = views("dinov2", cropsize=28, crop_min=0.5, blur=False, local_crops=1)
    assert small == (view(28, (0.5, 1), 0), view(28, (0.5, 1), 0, 0.2), view(12, (0.05, 0.5), 0))


@pytest.mark.parametrize("name", ["mocov3", "semcl", "seed"])
def test_the_flags_for_small_images_reach_every_view(name):
    made = views(name, cropsize=32, crop_min=0.5, blur=False)
    assert {(view.size, view.blur_p) for view in made} == {(32, 0)}
    assert made[-1].crop_area == (0.5, 1)


def unit(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("mocov3", {"moco_t": 0.3}, 2),
        ("semcl", {}, 6),
        ("semcl", {"loss_mode": "mocov3"}, 6),
        ("seed", {"queue": 20, "small_patches": True}, 7),
    ],
)
def test_chance_and_score_mean_what_they_say(name, values, count):
    torch.manual_seed(0)
    built, rows = method(name, batch_size=4, grad_accum=2, **values), slice(4, 8)
    built.state = {"queue": unit(20, 16), "small_queue": unit(20, 16)}
    keys = unit(8, count, 16)
    blind = torch.zeros(4, count, 16)
    assert built.loss(blind, keys, rows).item() == pytest.approx(built.chance_loss())
    perfect = keys[rows] if name == "seed" else keys[rows].roll(-1, dims=1)
    assert built.score(perfect, keys, rows).item() == pytest.approx(1)
    assert built.score(-perfect, keys, rows).item() == 0


@pytest.mark.parametrize("teacher_temp", [1e-4, 0.05])
@pytest.mark.parametrize("block", [1, 700, 1 << 20])
def test_the_chunked_loss_is_the_plain_one_in_value_and_gradient(monkeypatch, block, teacher_temp):
    monkeypatch.setitem(queue_cross_entropy.BLOCK, "cpu", block)
    torch.manual_seed(0)
    teacher, queue, student = unit(12, 16), unit(301, 16), unit(12, 16).requires_grad_()
    queue[[7, 300]] = teacher[:2]  # ties with a row's own embedding split the target
    loss = queue_cross_entropy.queue_cross_entropy(student, teacher, queue, 0.2, teacher_temp)
    (3 * loss).backward()

    s, t = student.detach().double().requires_grad_(), teacher.double()

    def logits(x):
        return torch.cat([(x * t).sum(1, keepdim=True), x @ queue.double().T], dim=1)

    plain = F.cross_entropy(logits(s) / 0.2, (logits(t) / teacher_temp).softmax(dim=1))
    (3 * plain).backward()
    assert loss.item() == pytest.approx(plain.item(), abs=1e-5)
    torch.testing.assert_close(student.grad, s.grad.float(), atol=1e-5, rtol=1e-4)


def test_a_queue_of_100_takes_batches_of_32_in_order_and_wraps():
    seed = method("seed", batch_size=32, queue=100, small_patches=True)
    seed.state = {name: torch.full((100, 1), -1.0) for name in seed.queues}
    seed.state["oldest"] = torch.tensor(0)
    numbers = torch.arange(128.0)[:, None, None] + 1000 * torch.arange(7.0)[None, :, None]
    for keys in numbers.split(32):
        seed.remember(keys)
    expected = [*range(100, 128), *range(28, 100)]
    assert seed.state["queue"].flatten().tolist() == expected
    assert seed.state["small_queue"].flatten().tolist() == [n + 1000 for n in expected]
    assert seed.state["oldest"] == 28
