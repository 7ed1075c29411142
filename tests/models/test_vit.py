"""The leaner ways through a ViT compute what timm's does."""

import copy

import pytest
import timm
import torch

from outrigger.models import vit_tokens
from outrigger.models.stochastic_depth import drop_paths
from outrigger.tuning.allocation_tracking import AllocationTracker
from support.small_runs import register_models
from support.weight_samples import noise, trained


def vit(arch="test_vit"):
    register_models()
    torch.manual_seed(0)
    return trained(timm.create_model(arch, num_classes=0, img_size=64)).train()


def gradients(module, output):
    return torch.autograd.grad(output.square().sum(), list(module.parameters()))


@pytest.mark.parametrize("arch", ["test_vit", "small_dinov3"])
def test_remaking_cheap_activations_saves_memory_and_changes_no_bit(arch):
    plain, kept = vit(arch), []
    vit_tokens.offer_tokens(lean := copy.deepcopy(plain))
    outputs = []
    for module in (plain, lean):
        with AllocationTracker() as tracker:
            outputs.append(module(noise(64, 8)))
        kept.append(tracker.alive[0])
    tokens = 8 * (16 + plain.num_prefix_tokens)
    widths = sum(2 * plain.embed_dim + block.mlp.fc1.out_features for block in plain.blocks)
    assert kept[0] - kept[1] == pytest.approx(4 * tokens * widths, rel=0.01)
    torch.testing.assert_close(
        gradients(lean, outputs[1]), gradients(plain, outputs[0]), rtol=0, atol=0
    )


@pytest.mark.parametrize("arch", ["test_vit", "small_dinov3"])
def test_drop_path_computes_only_the_rows_that_it_keeps(monkeypatch, arch):
    plain, rows = vit(arch), []
    drop_paths(lean := copy.deepcopy(plain), 0.25)
    lean.blocks[0].mlp.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    class Masked(torch.nn.Module):
        def forward(self, branch):
            return branch * (torch.rand(8).argsort().argsort() < 6)[:, None, None] / 0.75

    for block in plain.blocks:
        block.drop_path1 = block.drop_path2 = Masked()
    results = []
    for module in (lean, plain):
        torch.manual_seed(1)
        results.append((output := module(noise(64, 8)), gradients(module, output)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    lean.eval()(noise(64, 8))
    assert rows == [6, 8]


def test_a_masked_patch_hides_its_pixels_and_is_found_behind_the_registers():
    vit_tokens.offer_tokens(module := vit("small_dinov3"))
    masks = torch.zeros(2, 16, dtype=torch.bool)
    masks[1, 6] = True
    masking, pixels = (masks, torch.ones(1, module.embed_dim)), noise(64)
    (changed := pixels.clone())[1, :, 16:32, 32:48] = 0
    classes, tokens = vit_tokens.tokens(module, pixels, masking)
    assert torch.equal(tokens, vit_tokens.tokens(module, changed, masking)[1])
    assert not torch.equal(tokens[1], vit_tokens.tokens(module, pixels)[1][1])
    assert torch.equal(classes, tokens[:, 0])
    assert torch.equal(
        vit_tokens.patches_at(module, tokens, torch.tensor([22]))[0], tokens[1, 5 + 6]
    )
