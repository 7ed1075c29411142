"""DINOv2's losses and masks, against plain versions with full matrices."""

import pytest
import torch
from torch.nn import functional as F

from outrigger.data.batch import Batch
from outrigger.data.batch_layout import BatchLayout
from outrigger.methods.dinov2.block_masks import draw_masks
from outrigger.methods.losses import prototype_cross_entropy as blockwise
from outrigger.methods.losses.koleo import koleo
from outrigger.methods.step import Step
from outrigger.runtime.distributed import collectives
from outrigger.tuning.allocation_tracking import AllocationTracker
from support.harness import relative_error


def unit(*shape):
    return F.normalize(torch.randn(*shape), dim=-1)


def plain_sinkhorn(logits):
    shares = logits.double().exp()
    for _ in range(3):
        shares = shares / shares.sum(dim=0)
        shares = shares / shares.sum(dim=1, keepdim=True)
    return shares.float()


@pytest.mark.parametrize("kind", ["center", "sinkhorn"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)]
)
@pytest.mark.parametrize(("views", "teachers"), [(1, 1), (5, 2)])
def test_blocks_give_the_value_and_gradients_of_full_matrices(
    monkeypatch, kind, dtype, tolerance, views, teachers
):
    monkeypatch.setitem(blockwise.BLOCK_BYTES, "cpu", 1 << 16)
    monkeypatch.setitem(blockwise.PIECE, "cpu", 1 << 12)
    monkeypatch.setattr(blockwise, "is_native", lambda _: True)  # the products of a GPU
    torch.manual_seed(0)
    student, teacher = unit(77, views, 16).requires_grad_(), unit(77, teachers, 16)
    ours, theirs = unit(501, 16).to(dtype).requires_grad_(), unit(501, 16).to(dtype)
    weights, mixes = 1e-4 * torch.rand(77, views), torch.rand(views, teachers).softmax(dim=1)

    logits = teacher @ theirs.float().T / 0.04
    if kind == "center":
        targets = blockwise.Targets(theirs, 0.04, torch.randn(501))
        wanted = (logits + targets.bias).softmax(dim=2)
    else:
        targets = blockwise.sinkhorn(teacher.flatten(0, 1), theirs, 0.04, lambda sums: sums)
        wanted = plain_sinkhorn(logits.flatten(0, 1)).view_as(logits)
    logs = (student @ ours.float().T / 0.1).log_softmax(dim=2)
    expected = -(weights * ((mixes @ wanted) * logs).sum(dim=2)).sum()
    actual = blockwise.prototype_cross_entropy(
        student, ours, 0.1, teacher, targets, weights, mixes if views > 1 else None
    )
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance)
    scaled = (torch.autograd.grad(1024 * loss, (student, ours)) for loss in (actual, expected))
    for found, plain in zip(*scaled, strict=True):
        assert relative_error(found.float(), plain.float()) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("device", "most"), [("cpu", 150e6), ("gpu", 1.2e9)])
def test_5500_tokens_and_65536_prototypes_take_bounded_memory(monkeypatch, dtype, device, most):
    """On shapes alone. benchmarks/memory/losses.py uses real memory."""
    monkeypatch.setattr(blockwise, "device_kind", lambda _: device)
    with torch.device("meta"):
        student, teacher = unit(5500, 1, 256).requires_grad_(), unit(5500, 256)
        ours, theirs = torch.empty(2, 65_536, 256, dtype=dtype)
        with AllocationTracker() as tracker:
            targets = blockwise.sinkhorn(teacher, theirs, 0.04, lambda sums: sums)
            arguments = 0.1, teacher[:, None], targets, torch.ones(5500, 1)
            blockwise.prototype_cross_entropy(student, ours.requires_grad_(), *arguments).backward()
    assert tracker.timeline().peak(0) - 4 * ours.numel() < most


def test_a_rank_without_masked_patches_has_no_loss_and_zero_gradients():
    student, prototypes = unit(0, 1, 8).requires_grad_(), unit(9, 8).requires_grad_()
    targets = blockwise.sinkhorn(unit(0, 8), unit(9, 8), 0.04, lambda sums: sums)
    arguments = 0.1, unit(0, 1, 8), targets, torch.ones(0, 1)
    (loss := blockwise.prototype_cross_entropy(student, prototypes, *arguments)).backward()
    assert loss == 0
    assert not prototypes.grad.any()


def micro_batches(layout, rank, step=0, seed=0):
    views = [torch.empty(layout.per_rank * layout.micro_batches, 0)]
    return Step(step, None, Batch(views), layout, rank, seed).micro_batches


def koleo_of_own_rows(features, group):
    ranks = collectives.world_size()
    (micro,) = micro_batches(BatchLayout(len(features) // ranks, 1, ranks), collectives.rank())
    own = features[micro.own].clone().requires_grad_()
    (loss := koleo(own, micro, group)).backward()
    return loss.item() / ranks, own.grad / ranks


@pytest.mark.parametrize(("group", "sizes"), [(3, [3] * 4), (4, [4] * 3), (5, [5, 7]), (64, [12])])
def test_koleo_looks_within_groups_wherever_the_ranks_divide(ranks, group, sizes):
    features = torch.randn(12, 2, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = 0
    for points in F.normalize(features, dim=2).split(sizes):
        for view in points.unbind(1):
            nearest = (view @ view.T).fill_diagonal_(-2).argmax(dim=1)
            expected -= ((view - view[nearest]).norm(dim=1) + 1e-8).log().sum() / 12
    expected.backward()
    losses, gradients = zip(*ranks(2)(koleo_of_own_rows, features.detach(), group), strict=True)
    assert sum(losses) == pytest.approx(expected.item(), abs=1e-6)
    torch.testing.assert_close(torch.cat(gradients), features.grad)


def masks_of(layout, **draws):
    masks = torch.zeros(layout.effective, 2, 16 * 20, dtype=torch.bool)
    for rank in range(layout.ranks):
        for micro in micro_batches(layout, rank, **draws):
            masks[micro.rows] = draw_masks(micro, layout.effective, (16, 20))
    return masks


def test_masks_depend_on_seed_step_and_row_alone():
    masks = masks_of(BatchLayout(24, 1, 1))
    assert torch.equal(masks, masks_of(BatchLayout(4, 2, 3)))
    assert not torch.equal(masks, masks_of(BatchLayout(24, 1, 1), step=1))
    assert not torch.equal(masks, masks_of(BatchLayout(24, 1, 1), seed=1))


def test_half_the_crops_have_masks_of_blocks_with_evenly_spread_shares():
    masks = masks_of(BatchLayout(200, 1, 1)).view(400, 16, 20)
    shares = masks.float().mean(dim=(1, 2)).sort().values
    assert not shares[:200].any()
    torch.testing.assert_close(shares[200:], torch.linspace(0.1, 0.5, 200), rtol=0, atol=0.015)
    assert (masks[:, 1:] & masks[:, :-1]).sum() > 0.7 * masks.sum()  # scattered ones have 0.3
