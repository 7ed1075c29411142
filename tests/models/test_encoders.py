import copy
import json
import math

import pytest
import torch
import torchvision
from torch import nn

from outrigger.models.encoders import (
    EncoderSpec,
    build_encoder,
    encoder_from_spec,
    freeze_stem,
)
from outrigger.models.network import Network
from outrigger.runtime.parallelize import checkpoint_blocks
from outrigger_data.errors import UserError


def images(size, batch=2):
    generator = torch.Generator().manual_seed(size)
    return torch.randn(batch, size, size, 3, generator=generator).permute(0, 3, 1, 2)


def frozen(encoder):
    return {name for name, p in encoder.module.named_parameters() if not p.requires_grad}


@pytest.mark.parametrize(
    ("arch", "size", "width", "transformer"),
    [
        ("resnet18", 32, 512, False),
        ("mobilenetv3_large", 32, 1280, False),
        ("convnext_atto", 32, 320, False),
        ("test_vit", 32, 64, True),
        ("torchvision:resnet18", 32, 512, False),
        ("shufflenet_v2_x0_5", 32, 1024, False),
        ("mobilenet_v3_small", 32, 1024, False),
        ("squeezenet1_1", 64, 512, False),
        ("googlenet", 32, 1024, False),
    ],
)
def test_an_encoder_pools_and_trains_every_parameter(arch, size, width, transformer):
    encoder = build_encoder(arch, size)
    features = encoder.module(images(size))
    features.sum().backward()
    assert (features.shape, encoder.width, encoder.transformer) == ((2, width), width, transformer)
    assert [name for name, p in encoder.module.named_parameters() if p.grad is None] == []


def test_a_seed_and_a_stored_spec_rebuild_the_same_encoder():
    torch.manual_seed(1)
    first = build_encoder("test_resnet", 32, output_stride=16, style="seed", extra_sizes=[96])
    stored = json.loads(json.dumps(first.spec.to_dict()))
    torch.manual_seed(1)
    second = encoder_from_spec(EncoderSpec.from_dict(stored))
    assert (second.spec, second.spec.to_dict()) == (first.spec, stored)
    assert all(v == 0 for k, v in first.module.state_dict().items() if "num_batches" in k)
    assert torch.equal(first.module(images(32)), second.module(images(32)))


@pytest.mark.parametrize(
    ("arch", "size", "options", "message"),
    [
        ("resnet5O", 32, {}, "did you mean.*resnet50"),
        ("torchvision:resnet19", 32, {}, "did you mean.*torchvision:resnet18"),
        ("resnet18.a9", 32, {}, "resnet18.a1_in1k"),
        ("test_vit", 40, {}, "use 32 or 48"),
        ("squeezenet1_1", 8, {}, "cannot take 8 px"),
        ("test_vit", 32, {"output_stride": 16}, "--output-stride 16"),
        ("resnet18", 32, {"output_stride": 4}, "8, 16 or 32"),
        ("torchvision:resnet18", 32, {"output_stride": 8}, "timm's version"),
    ],
)
def test_what_cannot_be_built_is_refused_with_advice(arch, size, options, message):
    with pytest.raises(UserError, match=message):
        build_encoder(arch, size, **options)


def test_vit_small_is_the_papers():
    encoder = build_encoder("vit_small", 48)
    vit = encoder.module
    assert (encoder.width, len(vit.blocks), vit.blocks[0].attn.num_heads) == (384, 12, 12)
    assert frozen(encoder) == {"pos_embed"}
    assert not vit.pos_embed[0, 0].any()
    row, column, i = 1, 2, 5
    frequency = 10000 ** (-i / 96)
    expected = [f(at * frequency) for at in (row, column) for f in (math.sin, math.cos)]
    assert vit.pos_embed[0, 1 + 3 * row + column, i::96].tolist() == pytest.approx(expected)
    for layer, fans in [
        (vit.blocks[0].attn.qkv, 384 + 384),
        (vit.blocks[0].mlp.fc1, 384 + 1536),
        (vit.patch_embed.proj, 3 * 16 * 16 + 384),
    ]:
        assert layer.weight.abs().max().item() == pytest.approx(math.sqrt(6 / fans), rel=1e-3)
        assert not layer.bias.any()
    assert vit.cls_token.std().item() == pytest.approx(1e-6, rel=0.2)


@pytest.mark.parametrize(
    ("arch", "width", "rate"),
    [("swin_tiny", 768, 0.1), ("swin_small", 768, 0.2), ("swin_large", 1536, 0.2)],
)
def test_swin_has_its_drop_path_at_any_crop_size(arch, width, rate):
    with torch.device("meta"):
        encoder = build_encoder(arch, 160)
    assert (encoder.width, encoder.transformer) == (width, True)
    assert encoder.module.layers[-1].blocks[-1].drop_path1.drop_prob == pytest.approx(rate)


@pytest.mark.parametrize(("stride", "dilate"), [(16, [0, 0, 1]), (8, [0, 1, 1])])
def test_a_dilated_resnet_is_torchvisions(stride, dilate):
    ours = build_encoder("resnet26", 64, output_stride=stride, style="seed").module.eval()
    blocks = torchvision.models.resnet.Bottleneck
    theirs = torchvision.models.ResNet(blocks, [2] * 4, replace_stride_with_dilation=dilate)
    theirs.fc = nn.Identity()
    theirs.eval().load_state_dict(ours.state_dict())
    with torch.no_grad():
        assert ours.forward_features(images(64, 1)).shape[-1] == 64 // stride
        torch.testing.assert_close(ours(images(64, 1)), theirs(images(64, 1)))


@pytest.mark.parametrize("arch", ["resnet18", "torchvision:resnet18"])
@pytest.mark.parametrize(("style", "weight"), [("moco", 0), ("seed", 1)])
def test_only_moco_starts_residual_branches_at_zero(arch, style, weight):
    block = build_encoder(arch, 32, style=style).module.layer3[1]
    assert (block.bn2.weight == weight).all() and (block.bn1.weight == 1).all()


@pytest.mark.parametrize("arch", ["mobilenetv3_large", "efficientnet_b0", "efficientnet_b1"])
def test_seed_students_drop_a_fifth_of_their_features(arch):
    torch.manual_seed(0)
    module = build_encoder(arch, 32, style="seed").module
    features = module(images(32, 8))
    assert features.shape == (8, 1280)
    assert (features == 0).float().mean().item() == pytest.approx(0.2, abs=0.02)
    if arch.startswith("efficientnet"):
        norms = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]
        assert {(m.eps, m.momentum) for m in norms} == {(1e-3, 0.01)}
        assert module.blocks[-2][-1].drop_path.drop_prob == pytest.approx(0.18, abs=0.02)


@pytest.mark.parametrize("arch", ["test_vit", "swin_tiny"])
def test_extra_sizes_leave_the_crop_size_unchanged(arch):
    flexible = build_encoder(arch, 128, extra_sizes=[40]).module.eval()
    strict = build_encoder(arch, 128).module.eval()
    strict.load_state_dict(flexible.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(flexible(images(128, 1)), strict(images(128, 1)))
        assert flexible(images(40)).isfinite().all()


@pytest.mark.parametrize(
    ("arch", "names"),
    [
        ("resnet18", {"conv1.weight"}),
        ("shufflenet_v2_x0_5", {"conv1.0.weight"}),
        ("test_vit", {"patch_embed.proj.weight", "patch_embed.proj.bias"}),
    ],
)
def test_freezing_the_stem_freezes_nothing_else(arch, names):
    encoder = build_encoder(arch, 32)
    freeze_stem(encoder)
    assert frozen(encoder) == names


@pytest.mark.parametrize(
    "arch", ["test_resnet", "test_vit", "shufflenet_v2_x0_5", "hrnet_w18_small"]
)
def test_activation_checkpointing_keeps_the_gradients_and_stores_less(arch):
    size = 96
    plain = build_encoder(arch, size, style="seed")
    freeze_stem(plain)  # the reentrant form would then give the blocks no gradient at all
    recomputed = copy.deepcopy(plain)
    checkpoint_blocks(Network(recomputed))

    def run(module):
        sizes = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t, lambda t: t
        ):
            loss = module(images(size)).square().sum()
        loss.backward()
        return sum(sizes), {k: p.grad for k, p in module.named_parameters() if p.requires_grad}

    stored, gradients = run(plain.module)
    stored_less, same_gradients = run(copy.deepcopy(recomputed.module))
    torch.testing.assert_close(same_gradients, gradients)
    # HRNet is here for its blocks, which change the list that they are given. They are half of it.
    assert stored_less < (0.7 if "hrnet" in arch else 0.6) * stored
